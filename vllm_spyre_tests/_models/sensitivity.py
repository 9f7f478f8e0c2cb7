"""Shows that a generated model can tell a right engine from a wrong one.

Its logits are finite and varied, and do not move with later tokens or other rows. An earlier token,
the order of the tokens, each layer's weights and an image each move a logprob by 0.02 or more.
Otherwise the model is unusable, and a run that names it ends with the cause and status 4.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

LENGTH = 80
_LOUD, _QUIET = 0.02, 2.5e-4
"""On a logprob: twenty times the limit in float32, and a quarter of it."""
_FEWEST_WINNERS = 12


def tokens() -> torch.Tensor:
    return (torch.arange(LENGTH) ** 2 * 7 + torch.arange(LENGTH) * 3 + 11).remainder(251)[None]


def logprobs(model: Any, input_ids: torch.Tensor, **more: Any) -> torch.Tensor:
    inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), **more}
    with torch.no_grad():
        rows: torch.Tensor = model(**inputs, use_cache=False).logits[0]
    return rows.float().log_softmax(-1)


def flaws(model: Any, shown: Callable[[int], dict[str, Any]] | None) -> Iterator[str]:
    """`shown` gives the inputs with one of several images."""
    ids = tokens()
    plain = logprobs(model, ids)
    if not plain.isfinite().all():
        yield "its logits are not finite"
    winners = plain.argmax(1)
    if len(set(winners.tolist())) < _FEWEST_WINNERS or (winners == ids[0]).float().mean() > 0.5:
        yield "it gives nearly the same token everywhere, or repeats its input"

    # The reference reads a whole answer at once, padded on the right, beside others.
    start = ids[:, : LENGTH * 2 // 3]
    if (error := _gap(logprobs(model, torch.cat([start, start.flip(1)])), plain)) > _QUIET:
        yield f"a logprob moves by {error:.2g} with later tokens, or with another row"

    changed, swapped = ids.clone(), ids.clone()
    changed[0, -12] += 1
    swapped[0, [-3, -9]] = ids[0, [-9, -3]]
    for what, other in (("an earlier token", changed), ("the order of the tokens", swapped)):
        if _gap(logprobs(model, other)[-2:], plain[-2:]) < _LOUD:
            yield f"{what} hardly changes its answer"
    for number, layer in enumerate(_layers(model)):
        if _gap(_with_other_weights(layer, lambda: logprobs(model, ids)), plain) < _LOUD:
            yield f"layer {number} hardly changes its answer"
    if shown:
        one, other = (logprobs(model, **shown(seed))[-1:] for seed in (0, 1))
        if not _gap(one, other) >= _LOUD:
            yield "the image hardly changes its answer"


def _gap(rows: torch.Tensor, plain: torch.Tensor) -> float:
    """Over the likeliest tokens, which are all that an engine reports."""
    top = plain[: len(rows)].topk(5)
    return float((rows.gather(1, top.indices) - top.values).abs().max())


def _layers(model: Any) -> Any:
    decoder = model.get_decoder() if hasattr(model.config, "vision_config") else model
    lists = (part for part in decoder.modules() if isinstance(part, torch.nn.ModuleList))
    if not (layers := next((own for own in lists if len(own) > 1), None)):
        raise ValueError("the kit finds no layers in it")
    return layers


def _with_other_weights(layer: Any, run: Callable[[], torch.Tensor]) -> torch.Tensor:
    tables = [table.data for table in layer.parameters() if table.dim() > 1]
    exact = [table.clone() for table in tables]
    for table in tables:
        table += 0.05 * table.flip(0)
    result = run()
    for table, values in zip(tables, exact, strict=True):
        table.copy_(values)
    return result
