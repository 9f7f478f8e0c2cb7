"""The kit checks that each `tiny-TYPE` is sensitive enough to tell a right engine from a wrong one.

A `tiny-TYPE` is a small generated model of one `model_type`.

The model's logits must be finite and varied, and must not move with later tokens or with other rows
of the batch. An earlier token, the order of the tokens, each layer's weights and an image must each
move a logprob by 0.02 or more. Otherwise the model is unusable, and a run that names it gives the
cause and exits with 4.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

LENGTH = 80
MIN_EFFECT = 0.02
"""A change must move a logprob this far, which is twenty times the difference allowed in float32."""
_MAX_NOISE = 2.5e-4
"""Padding and batching may move a logprob this far, a quarter of what float32 is allowed."""
_MIN_DISTINCT_TOKENS = 12


def tokens() -> torch.Tensor:
    """Return the fixed prompt with which models are measured, as a batch of one.

    The formula only scatters the ids below 251, with no random generator.
    """
    return (torch.arange(LENGTH) ** 2 * 7 + torch.arange(LENGTH) * 3 + 11).remainder(251)[None]


def logprobs(model: Any, input_ids: torch.Tensor, **more: Any) -> torch.Tensor:
    inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), **more}
    with torch.no_grad():
        rows: torch.Tensor = model(**inputs, use_cache=False).logits[0]
    return rows.float().log_softmax(-1)


def flaws(model: Any, image_inputs: Callable[[int], dict[str, Any]] | None) -> Iterator[str]:
    """Yield each reason why the model is unusable.

    For a model that takes images, `image_inputs` maps a seed to inputs with a random image.
    """
    ids = tokens()
    plain = logprobs(model, ids)
    if not plain.isfinite().all():
        yield "its logits are not finite"
    greedy = plain.argmax(1)
    if len(set(greedy.tolist())) < _MIN_DISTINCT_TOKENS or (greedy == ids[0]).float().mean() > 0.5:
        yield "it gives nearly the same token everywhere, or repeats its input"

    # The kit runs Hugging Face on whole answers, batched and padded on the right.
    start = ids[:, : LENGTH * 2 // 3]
    if (
        error := _difference(logprobs(model, torch.cat([start, start.flip(1)])), plain)
    ) > _MAX_NOISE:
        yield f"a logprob moves by {error:.2g} with later tokens, or with another row"

    changed, swapped = ids.clone(), ids.clone()
    # Both changes leave the last two tokens alone, and the logprobs are compared at those.
    changed[0, -12] += 1
    swapped[0, [-3, -9]] = ids[0, [-9, -3]]
    for what, other in (("an earlier token", changed), ("the order of the tokens", swapped)):
        if _difference(logprobs(model, other)[-2:], plain[-2:]) < MIN_EFFECT:
            yield f"{what} hardly changes its answer"
    for number, layer in enumerate(_layers(model)):
        if (
            _difference(_with_other_weights(layer, lambda: logprobs(model, ids)), plain)
            < MIN_EFFECT
        ):
            yield f"layer {number} hardly changes its answer"
    if image_inputs:
        one, other = (logprobs(model, **image_inputs(seed))[-1:] for seed in (0, 1))
        if not _difference(one, other) >= MIN_EFFECT:
            yield "the image hardly changes its answer"


def _difference(rows: torch.Tensor, plain: torch.Tensor) -> float:
    """Return the largest difference among the top logprobs, which are all that an engine reports."""
    top = plain[: len(rows)].topk(5)
    return float((rows.gather(1, top.indices) - top.values).abs().max())


def _layers(model: Any) -> Any:
    decoder = model.get_decoder() if hasattr(model.config, "vision_config") else model
    lists = (part for part in decoder.modules() if isinstance(part, torch.nn.ModuleList))
    if not (layers := next((own for own in lists if len(own) > 1), None)):
        raise ValueError("the kit finds no layers in it")
    return layers


def _with_other_weights(layer: Any, run: Callable[[], torch.Tensor]) -> torch.Tensor:
    """Call `run` while each matrix of the layer has 5% of its upside-down copy added."""
    matrices = [matrix.data for matrix in layer.parameters() if matrix.dim() > 1]
    exact = [matrix.clone() for matrix in matrices]
    for matrix in matrices:
        matrix += 0.05 * matrix.flip(0)
    result = run()
    for matrix, values in zip(matrices, exact, strict=True):
        matrix.copy_(values)
    return result
