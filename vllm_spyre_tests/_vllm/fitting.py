"""Finds the engines that a platform accepts, by trying. What it lists is often more than that."""

import contextlib
import functools
import inspect
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vllm_spyre_tests._backends.core import SIZE_ARGUMENTS, EngineSetup
from vllm_spyre_tests._backends.native import Native, shapes_for
from vllm_spyre_tests._backends.platform import FEATURE_TRIALS, FeatureTrial, Platform
from vllm_spyre_tests._base.terms import Capability, Dtype, Mode, Shapes
from vllm_spyre_tests._models import locate
from vllm_spyre_tests._records.support import State
from vllm_spyre_tests._records.transcripts import EngineFacts
from vllm_spyre_tests._vllm import trials, vllm_api

_BLOCKS = (16, 32, 64, 128, 256)
_OTHER_SIZES = {
    "slots": (4, 3, 2, 1, 8, 16, 32),
    "context": (512, 384, 256, 128, 1024, 2048, 4096),
    "chunk": (64, 128, 256, 512, 32, 16, 1024, 2048),
}
"""What the kit tries, in this order, if the platform refuses its usual sizes."""
_MOST_TRIALS = 400
_SWITCHES = {t.switch: t.config for t in FEATURE_TRIALS.values() if t.switch and t.config}


@dataclass(frozen=True)
class _Reading:
    """What came of a configuration that was not refused."""

    facts: EngineFacts
    has_attention: bool
    """An attention kernel says that it takes such blocks."""
    refused: tuple[Capability, ...]
    """The platform refuses a request that asks for one of these."""
    switched_on: frozenset[str]
    """Of the switches in `FEATURE_TRIALS`, these have taken effect."""


class _Fitting:
    """Tries engines as `Native` would ask for them."""

    def __init__(self, described: Platform) -> None:
        self.backend = Native(described)
        self.refusal = ""
        """The first."""
        self._obstacles: dict[EngineSetup, object] = {}
        """For each engine that was refused, the statement that did it."""
        self._broken: list[tuple[EngineSetup, str, dict[str, Any]]] = []
        os.environ.update(self.backend.import_environment())
        trials.prepare()
        self._read = functools.cache(self._try)

    def read(self, setup: EngineSetup, model: str = "tiny-llama", **more: Any) -> _Reading | None:
        return self._read(setup, model, **more)

    def _try(self, setup: EngineSetup, model: str, **more: Any) -> _Reading | None:
        folder = locate.fetch(model, None, None, weights=False)
        given = {**self.backend.engine_args(setup), **more}
        arguments = {name: value for name, value in given.items() if value is not None}
        try:
            return trials.in_a_fork(lambda: _reading(folder, arguments))
        except trials.Refused as refusal:
            self.refusal = self.refusal or str(refusal)
            self._obstacles.setdefault(setup, refusal.refusal and refusal.refusal.place)
            if isinstance(refusal, trials.Broken):
                self._broken.append((setup, model, more))
            return None

    def accepts(self, setup: EngineSetup, model: str = "tiny-llama", **more: Any) -> bool:
        """With the mode and the dtype that were asked for. It may change a size."""
        if not (reading := self.read(setup, model, **more)):
            return False
        facts = reading.facts
        has_the_features = reading.switched_on == more.keys() & _SWITCHES.keys()
        mode = self.backend.mode_that_ran(facts)
        return has_the_features and (facts.dtype, mode) == (setup.dtype, setup.mode)

    def keeps(self, setup: EngineSetup, model: str = "tiny-llama", **more: Any) -> bool:
        """An engine whose trial met a bug is planned too, so that its tests fail."""
        return self.accepts(setup, model, **more) or (setup, model, more) in self._broken

    def has(self, trial: FeatureTrial, setup: EngineSetup) -> bool:
        """Say whether an engine with this setup is planned with that feature."""
        return self.keeps(setup, trial.model, **({trial.switch: True} if trial.switch else {}))

    def declined(self, by_mode: dict[Mode, EngineSetup]) -> Iterator[tuple[str, State]]:
        """Prefix mode has chunks too, so it tells of its cache only if they are not refused."""
        for mode, row in ((Mode.CHUNKED, "chunked_prefill"), (Mode.PREFIX, "prefix_caching")):
            if mode not in by_mode or self.keeps(by_mode[mode]):
                continue
            if not (reading := self.read(by_mode[mode])):
                yield row, "refused"
                return
            if not getattr(reading.facts, row):
                yield row, "ignored"

    def preferred_first(self, listed: tuple[Dtype, ...], setup: EngineSetup) -> list[Dtype]:
        """It prefers what it picks by itself, and then what it lists first."""
        reading = self.read(setup, dtype="auto")
        return sorted(listed, key=lambda dtype: not (reading and reading.facts.dtype == dtype))

    def first_accepted(self, dtypes: tuple[Dtype, ...]) -> EngineSetup | None:
        """Changes one thing at a time, and goes on from each engine that meets a new obstacle."""
        usual = EngineSetup(
            mode=self.backend.modes[-1], shapes=shapes_for(_BLOCKS[0]), dtype=dtypes[0]
        )
        waiting, met, tried = deque([usual]), set[object](), set[EngineSetup]()
        while waiting and len(tried) < _MOST_TRIALS:
            for setup in self._neighbours(waiting.popleft(), dtypes):
                tried.add(setup)
                if self.accepts(setup):
                    return setup
                if (obstacle := self._obstacle(setup)) not in met:
                    met.add(obstacle)
                    waiting.append(setup)
        return None

    def _neighbours(self, setup: EngineSetup, dtypes: tuple[Dtype, ...]) -> Iterator[EngineSetup]:
        shapes = setup.shapes
        yield from (replace(setup, dtype=dtype) for dtype in (setup.dtype, *dtypes))
        yield from (replace(setup, shapes=_with_block(shapes, block)) for block in _BLOCKS)
        for name, sizes in _OTHER_SIZES.items():
            yield from (replace(setup, shapes=shapes.but(**{name: size})) for size in sizes)
        for slots in _OTHER_SIZES["slots"][1:4]:  # One check may refuse both in the same words.
            for context in _OTHER_SIZES["context"][1:4]:
                yield replace(setup, shapes=shapes.but(slots=slots, context=context))
        yield from (replace(setup, mode=mode) for mode in self.backend.modes[::-1])

    def _obstacle(self, setup: EngineSetup) -> object:
        if not (reading := self.read(setup)):
            return self._obstacles[setup]
        mode = self.backend.mode_that_ran(reading.facts)
        return reading.facts.dtype == setup.dtype, mode == setup.mode

    def limited_sizes(self, setup: EngineSetup) -> list[str]:
        """The sizes whose default the platform refuses, if it is left to vLLM to choose them."""
        refused = (
            name
            for name in _OTHER_SIZES
            if not self.read(setup, "tiny-llama", **{SIZE_ARGUMENTS[name]: None})
        )
        return list(refused)

    def sized(self, setup: EngineSetup) -> tuple[EngineSetup, _Reading]:
        """With the smallest block that it takes, and the sizes that it then chooses."""
        blocks = [replace(setup, shapes=_with_block(setup.shapes, block)) for block in _BLOCKS]
        readings = filter(None, (self.read(s) for s in blocks if self.accepts(s)))
        reading = next((r for r in readings if r.has_attention), None) or self.read(setup)
        assert reading
        if self.accepts(
            larger := replace(setup, shapes=_with_block(setup.shapes, reading.facts.block))
        ):
            setup, reading = larger, self.read(larger) or reading
        chosen = self.backend.sizes_that_ran(setup, reading.facts)
        return replace(setup, shapes=setup.shapes.but(**chosen)), reading


def tried(described: Platform) -> Platform:
    """Raises `Refused` if the platform takes no engine at all."""
    fitting = _Fitting(described)
    if not (first := fitting.first_accepted(described.dtypes)):
        cause = fitting.refusal or "it changes the dtype or the mode of each"
        raise trials.Refused(f"{described.name} accepts no engine for a tiny Llama: {cause}")
    listed = fitting.preferred_first(described.dtypes, first)
    preferred = replace(first, dtype=listed[0])
    setup, reading = fitting.sized(preferred if fitting.accepts(preferred) else first)

    by_dtype = {dtype: replace(setup, dtype=dtype) for dtype in listed}
    by_mode = {mode: replace(setup, mode=mode) for mode in fitting.backend.modes}
    dtypes = {dtype: own for dtype, own in by_dtype.items() if fitting.keeps(own)}
    others = [*by_dtype.items(), *by_mode.items()]
    return described.but(
        dtypes=list(dtypes),
        modes=[mode for mode, own in by_mode.items() if fitting.keeps(own)],
        swapped=[name for name, own in others if fitting.read(own) and not fitting.accepts(own)],
        shapes=setup.shapes,
        limited_sizes=fitting.limited_sizes(setup),
        facts=reading.facts,
        declined=dict(fitting.declined(by_mode)) | dict.fromkeys(reading.refused, "refused"),
        feature_dtypes={
            feature: [dtype for dtype, own in dtypes.items() if fitting.has(trial, own)]
            for feature, trial in FEATURE_TRIALS.items()
        },
    )


def _with_block(shapes: Shapes, block: int) -> Shapes:
    """The sizes that are still the usual ones for their block follow the new one."""
    before, after = shapes_for(shapes.block), shapes_for(block)
    return after.but(**{name: size for name, size in shapes if size != getattr(before, name)})


def _reading(folder: Path, arguments: dict[str, Any]) -> _Reading:
    config = trials.configuration(folder, arguments)
    return _Reading(
        facts=vllm_api.facts(config),
        has_attention=_has_attention(config),
        refused=tuple(_refused_in_requests()),
        switched_on=frozenset(name for name, part in _SWITCHES.items() if getattr(config, part)),
    )


def _has_attention(config: Any) -> bool:
    with contextlib.suppress(Exception):
        from vllm.config import set_current_vllm_config
        from vllm.v1.attention.selector import get_attn_backend

        with set_current_vllm_config(config):
            dtype = config.model_config.dtype
            attention = get_attn_backend(head_size=64, dtype=dtype, kv_cache_dtype=None)
            return bool(attention.supports_block_size(config.cache_config.block_size))
    return False


def _refused_in_requests() -> Iterator[Capability]:
    from vllm import sampling_params as vllm

    asking: dict[Capability, dict[str, Any]] = {
        Capability.SEEDS: {"seed": 1},
        Capability.PROMPT_LOGPROBS: {"prompt_logprobs": 1},
    }
    if hasattr(vllm, "StructuredOutputsParams"):
        choice = vllm.StructuredOutputsParams(choice=["a", "b"])
        asking[Capability.STRUCTURED_OUTPUT] = {"structured_outputs": choice}
    if not _refuses(vllm.SamplingParams()):
        yield from (name for name, own in asking.items() if _refuses(vllm.SamplingParams(**own)))


def _refuses(params: Any) -> bool:
    """Any other exception is a bug, and is left for a test to find."""
    from vllm.platforms import current_platform

    validate, prompt = current_platform.validate_request, {"type": "token", "prompt_token_ids": [1]}
    names = inspect.signature(validate).parameters  # their number and order differ by version
    try:
        validate(*(params if "param" in name else prompt for name in names))
    except Exception as error:
        return isinstance(error, vllm_api.refusals())
    return False
