"""The kit compares the engine's model with the reference part by part, to find the first wrong one.

The reference is Hugging Face's model. Each of its parts is given the hidden state that the engine's
part got, so an error does not pile up. A part is named only if its output is off by more than five
times what rounding alone does to it in the reference.

`attention`, `mlp` and `norm` are children of a layer, and experts are an `mlp`. `mixer` is a
recurrent layer, and `residual` is the code between two parts. `embedding` is anything before the
first layer, and `head` anything after the final norm, such as the choice of the row to sample from.
Layers and positions count from 0, and a position counts the prompt and then the answer.

In 16 bits a small fault can show in many tokens' logprobs, and in no single part. In 16 bits an
`mlp` with experts is also not named for a few wrong positions, because rounding may choose either
of two experts that nearly tie.

In float16 a failure is called an overflow only if both models show it. At the first wrong part, the
engine gives NaN, inf or 65,504, and at the same positions the reference has a value over 65,504
inside that part. Or a norm gives zeros, and the squares of its input add up to more than 65,504.
Where the kit cannot look inside the engine, a result that is NaN or infinite is called a likely
overflow if a module of the reference gives such a value for the same request.

The two models' parts are paired by the order of their calls. That works for IBM's Foundation Model
Stack (FMS), which is the Spyre plugins' model code, and for the kit's built-in decoders in vLLM,
also with tensor parallelism. It does not work for a compiled model, nor for images, pooling models,
encoder-decoders, pipeline parallelism and transferred KV caches. In those cases, and for a small
fault, the kit matches the errors with [directions](#directions): how the logits would move if one
part were scaled. That names a part, but no position.
"""

import math

from vllm_spyre_tests._judge.overflow import describe_overflow
from vllm_spyre_tests._records.locations import Comparison, ErrorMap, Location, Triage

_COLUMNS = 64
"""The most columns that the report's map of errors has. Each covers adjacent positions."""


def located(comparison: Comparison) -> Triage:
    """Return the location that the comparison shows, with its evidence and a map of the errors."""
    if comparison.obstacle:
        return Triage(evidence=(f"not located: {comparison.obstacle}",))
    location, because = _first_wrong(comparison)
    attention = [stage for stage in comparison.stages if stage.part == "attention"]
    in_every_layer = len(attention) > 1 and all(s.first_wrong is not None for s in attention)
    if comparison.overflow:
        stage = next(stage for stage in comparison.stages if stage.first_wrong is not None)
        location = Location(
            layer=stage.layer, part=stage.part, position=comparison.overflow.position
        )
        because, in_every_layer = describe_overflow(comparison.overflow), False
    return Triage(
        area="model arithmetic" if location else None,
        location=location,
        in_every_layer=bool(location and location.part == "attention" and in_every_layer),
        evidence=(because,),
        errors=_error_map(comparison),
    )


def _first_wrong(comparison: Comparison) -> tuple[Location | None, str]:
    """Return the first wrong part, or None if there is none or its inputs may be at fault.

    The second value gives the reason. A stage is one part, and its `shares` are its error at each
    position, divided by its limit.
    """
    stage = next((stage for stage in comparison.stages if stage.first_wrong is not None), None)
    position = stage.first_wrong if stage else None
    unseen = [at for at in comparison.unseen if position is None or at < position]
    missing = unseen and (
        f"the model did not compute {len(unseen)} of the request's tokens, from position "
        f"{unseen[0]} on, so look at its inputs: the cache, or the ids"
    )
    if not stage or position is None:
        return (
            None,
            f"not located: {missing or 'no part by itself is off by more than its rounding'}",
        )
    location = Location(layer=stage.layer, part=stage.part, position=position)
    if comparison.given_position:  # The engine gave its model a wrong position id.
        right, given = comparison.given_position
        return None, (
            "attention is right for the positions that it got, so the fault is in its inputs: "
            f"position {right} was given as {given}"
        )
    if stage.part == "attention" and position in comparison.masked:
        return None, (
            f"it first differs at {location}, and the fault is in its inputs: the mask lets that "
            f"position see {comparison.masked[position]} token(s), and not {position + 1}"
        )
    if missing and stage.part in ("attention", "mixer"):
        return None, f"it first differs at {location}, but {missing}"
    return location, (
        f"the model is right up to the part named below, whose error is "
        f"{stage.shares[position]:,.1f} times what rounding allows"
    )


def _error_map(comparison: Comparison) -> ErrorMap:
    length = len(comparison.stages[0].shares)
    width = math.ceil(length / _COLUMNS)  # positions per column
    rows: dict[str, list[float]] = {}
    for index, stage in enumerate(comparison.stages):
        # The first two stages are the embedding and the code that follows it.
        outside = "embedding" if index < 2 else "head"
        name = outside if stage.layer is None else f"layer {stage.layer}"
        worst = [max(stage.shares[start : start + width]) for start in range(0, length, width)]
        rows[name] = [*map(max, worst, rows.get(name, worst))]
    return ErrorMap(rows={k: tuple(round(v, 2) for v in row) for k, row in rows.items()}, run=width)
