"""The engines that one search covers, and each one's share of the time."""

import random
from dataclasses import replace
from typing import Any

from vllm_spyre_tests._base.options import EngineOptions
from vllm_spyre_tests._base.terms import Mode
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._plan.variations import with_options
from vllm_spyre_tests._session.engines import Engines
from vllm_spyre_tests._vllm.base import StartFailed

_DRAWN = 3


def engines_to_search(
    engines: Engines, planned: EngineSpec, seed: int
) -> list[tuple[EngineSpec, float]]:
    """The configured one first. Where a start is cheap, drawn ones get half of the time."""
    if planned.url:
        return [(_within_its_context(engines, planned), 1.0)]
    if planned.backend.costly_starts or planned.server or planned.setup.mode is Mode.STATIC:
        return [(planned, 1.0)]
    draw = random.Random(f"{seed} {planned.id}")
    tight = [*planned.backend.tight_shapes(planned.setup), None, None, None][:_DRAWN]
    wishes = [_options(planned, kind, draw) for kind in tight]
    wishes += [wish for feature in FEATURES for wish in feature.engines_to_fuzz(planned, draw)]
    drawn = (with_options(planned, wish) for wish in wishes)
    others = [spec for spec in dict.fromkeys(drawn) if not spec.skip_reason]
    return [(planned, 0.5 if others else 1.0), *((spec, 0.5 / len(others)) for spec in others)]


def _options(planned: EngineSpec, tight: str | None, draw: random.Random) -> EngineOptions:
    block = planned.setup.shapes.block
    shapes: dict[str, Any] = {} if tight else {"slots": draw.choice([2, 3, 8, 16])}
    if planned.setup.mode in (Mode.CHUNKED, Mode.PREFIX):
        shapes["chunk"] = block * draw.choice([1, 2, 3, 4])
    switch = draw.choice([None, *planned.backend.switches(planned.setup)])
    name = "_".join(f"{key}{size}" for key, size in shapes.items()) or None
    return EngineOptions.model_validate(
        {"name": name, "tight": tight, "switch": switch, "shapes": shapes}
    )


def _within_its_context(engines: Engines, spec: EngineSpec) -> EngineSpec:
    """A running server tells its context, and no other size."""
    try:
        engines.start(spec)
    except StartFailed:
        return spec  # the search reports it
    context, shapes = engines.facts[spec].context, spec.setup.shapes
    fitted = shapes.but(context=min(context or shapes.context, shapes.context))
    return replace(spec, setup=replace(spec.setup, shapes=fitted))
