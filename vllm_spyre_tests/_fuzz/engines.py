"""The engines that one search covers, and each one's share of the time."""

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from vllm_spyre_tests._backends.base import installed_version
from vllm_spyre_tests._data.options import EngineOptions
from vllm_spyre_tests._data.terms import Capability, Mode
from vllm_spyre_tests._engines.base import StartFailed
from vllm_spyre_tests._runs.host import EngineHost
from vllm_spyre_tests._runs.targets import Target

_DRAWN = 3


def engines_to_search(host: EngineHost, planned: Target, seed: int) -> list[tuple[Target, float]]:
    """The configured one first. Where a start is cheap, drawn ones get half of the time."""
    if planned.url:
        return [(_within_its_context(host, planned), 1.0)]
    if planned.backend.costly_starts or planned.server or planned.setup.mode is Mode.STATIC:
        return [(planned, 1.0)]
    draw = random.Random(f"{seed} {planned.id}")
    tight = [*planned.backend.tight_shapes(planned.setup), None, None, None][:_DRAWN]
    wishes = [*(_options(planned, kind, draw) for kind in tight), *_with_features(planned, draw)]
    drawn = (host.own_engines.with_options(planned, wish) for wish in wishes)
    others = [target for target in dict.fromkeys(drawn) if not target.skip_reason]
    return [(planned, 0.5 if others else 1.0), *((target, 0.5 / len(others)) for target in others)]


def _options(planned: Target, tight: str | None, draw: random.Random) -> EngineOptions:
    block = planned.setup.shapes.block
    shapes: dict[str, Any] = {} if tight else {"slots": draw.choice([2, 3, 8, 16])}
    if planned.setup.mode in (Mode.CHUNKED, Mode.PREFIX):
        shapes["chunk"] = block * draw.choice([1, 2, 3, 4])
    switch = draw.choice([None, *planned.backend.switches(planned.setup)])
    name = "_".join(f"{key}{size}" for key, size in shapes.items()) or None
    return EngineOptions.model_validate(
        {"name": name, "tight": tight, "switch": switch, "shapes": shapes}
    )


def _with_features(planned: Target, draw: random.Random) -> Iterator[EngineOptions]:
    if Capability.LORA in planned.capabilities and installed_version("peft"):
        slots = draw.choice([1, 2, 8])
        arguments = {"enable_lora": True, "max_loras": slots}
        yield EngineOptions(name=f"lora{slots}", engine_args=arguments)
    if Capability.SPECULATION in planned.capabilities:
        yield EngineOptions(speculation="ngram")
        yield EngineOptions(speculation="draft_model")


def _within_its_context(host: EngineHost, target: Target) -> Target:
    """A running server tells its context, and no other size."""
    try:
        context, shapes = host.start(target).facts.context, target.setup.shapes
    except StartFailed:
        return target  # the search reports it
    fitted = shapes.but(context=min(context or shapes.context, shapes.context))
    return replace(target, setup=replace(target.setup, shapes=fitted))
