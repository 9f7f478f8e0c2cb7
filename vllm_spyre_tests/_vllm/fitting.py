"""Find the engine setups that a vLLM platform accepts, which are often fewer than it lists.

A trial builds one `VllmConfig` in a fork, and starts no engine. A setup has a dtype, a mode
(continuous batching, chunked prefill or prefix caching) and `Shapes`, which are the sizes: slots
(`max_num_seqs`), context (`max_model_len`), chunk (`max_num_batched_tokens`) and block
(`block_size`).
"""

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

_BLOCK_SIZES = (16, 32, 64, 128, 256)
_OTHER_SIZES = {
    "slots": (4, 3, 2, 1, 8, 16, 32),
    "context": (512, 384, 256, 128, 1024, 2048, 4096),
    "chunk": (64, 128, 256, 512, 32, 16, 1024, 2048),
}
"""The kit tries these sizes, in this order, if the platform refuses the usual ones."""
_MAX_TRIALS = 400
_SWITCHES = {t.switch: t.config for t in FEATURE_TRIALS.values() if t.switch and t.config}
"""This maps an engine argument that enables a feature to the `VllmConfig` field that shows it."""


@dataclass(frozen=True)
class _TrialResult:
    """The result of a trial that the platform did not refuse."""

    facts: EngineFacts
    """These values were read from the resulting `VllmConfig`."""
    has_attention: bool
    """True if the attention backend says that it supports the block size."""
    refused: tuple[Capability, ...]
    """The platform refuses a request that asks for one of these."""
    switched_on: frozenset[str]
    """These switches (engine arguments such as `enable_lora`) have taken effect."""


class _Fitting:
    """Runs trials with the arguments of the `Native` backend, and caches the results."""

    def __init__(self, described: Platform) -> None:
        self.backend = Native(described)
        self.refusal = ""
        """This is the message of the first trial that was refused."""
        self._obstacles: dict[EngineSetup, object] = {}
        """This maps each refused setup to the file and the line that refused it."""
        self._crashed: list[tuple[EngineSetup, bool, dict[str, Any]]] = []
        os.environ.update(self.backend.import_environment())
        trials.prepare()
        self._read = functools.cache(self._try)

    def read(
        self, setup: EngineSetup, quantized: bool = False, **extra_args: Any
    ) -> _TrialResult | None:
        """Return the result of a trial, or None if it was refused or crashed."""
        return self._read(setup, quantized, **extra_args)

    def _try(self, setup: EngineSetup, quantized: bool, **extra_args: Any) -> _TrialResult | None:
        folder = locate.fetch(locate.simplest_decoder(quantized), None, None, weights=False)
        given = {**self.backend.engine_args(setup), **extra_args}
        given |= {t.switch: t.value for t in FEATURE_TRIALS.values() if t.switch in extra_args}
        arguments = {name: value for name, value in given.items() if value is not None}
        try:
            return trials.in_a_fork(lambda: _run_trial(folder, arguments))
        except trials.Refused as refusal:
            self.refusal = self.refusal or str(refusal)
            self._obstacles.setdefault(setup, refusal.refusal and refusal.refusal.place)
            if isinstance(refusal, trials.Crashed):
                self._crashed.append((setup, quantized, extra_args))
            return None

    def accepts(self, setup: EngineSetup, quantized: bool = False, **extra_args: Any) -> bool:
        """Say whether the platform keeps the mode, dtype and features. It may change a size."""
        if not (result := self.read(setup, quantized, **extra_args)):
            return False
        facts = result.facts
        has_the_features = result.switched_on == extra_args.keys() & _SWITCHES.keys()
        mode = self.backend.mode_that_ran(facts)
        return has_the_features and (facts.dtype, mode) == (setup.dtype, setup.mode)

    def should_plan(self, setup: EngineSetup, quantized: bool = False, **extra_args: Any) -> bool:
        """Say whether to test this setup. One whose trial crashed is tested, to show the crash."""
        return (
            self.accepts(setup, quantized, **extra_args)
            or (setup, quantized, extra_args) in self._crashed
        )

    def should_plan_feature(self, trial: FeatureTrial, setup: EngineSetup) -> bool:
        """Say whether to test this setup with that feature."""
        return self.should_plan(
            setup, trial.quantized, **({trial.switch: True} if trial.switch else {})
        )

    def declined(self, by_mode: dict[Mode, EngineSetup]) -> Iterator[tuple[str, State]]:
        """Yield, for the report's table of features, each mode that is refused or ignored.

        Prefix mode also uses chunked prefill, so it tells about prefix caching only if chunked
        prefill is not refused.
        """
        for mode, row in ((Mode.CHUNKED, "chunked_prefill"), (Mode.PREFIX, "prefix_caching")):
            if mode not in by_mode or self.should_plan(by_mode[mode]):
                continue
            if not (result := self.read(by_mode[mode])):
                yield row, "refused"
                return
            if not getattr(result.facts, row):
                yield row, "ignored"

    def preferred_first(self, listed: tuple[Dtype, ...], setup: EngineSetup) -> list[Dtype]:
        """Sort the dtypes: first the one that `dtype="auto"` gives, then the rest as listed."""
        result = self.read(setup, dtype="auto")
        return sorted(listed, key=lambda dtype: not (result and result.facts.dtype == dtype))

    def first_accepted(self, dtypes: tuple[Dtype, ...]) -> EngineSetup | None:
        """Search breadth first for a setup that the platform accepts.

        The search changes one thing at a time, and goes on from each setup that meets a new
        obstacle, which is a reason for not being accepted.
        """
        usual = EngineSetup(
            mode=self.backend.modes[-1], shapes=shapes_for(_BLOCK_SIZES[0]), dtype=dtypes[0]
        )
        waiting, met, tried = deque([usual]), set[object](), set[EngineSetup]()
        while waiting and len(tried) < _MAX_TRIALS:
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
        yield from (replace(setup, shapes=_with_block(shapes, block)) for block in _BLOCK_SIZES)
        for name, sizes in _OTHER_SIZES.items():
            yield from (replace(setup, shapes=shapes.but(**{name: size})) for size in sizes)
        # One line of the platform may refuse both sizes, and changing either alone then meets no
        # new obstacle. So the three values just below the usual ones are tried in pairs.
        for slots in _OTHER_SIZES["slots"][1:4]:
            for context in _OTHER_SIZES["context"][1:4]:
                yield replace(setup, shapes=shapes.but(slots=slots, context=context))
        yield from (replace(setup, mode=mode) for mode in self.backend.modes[::-1])

    def _obstacle(self, setup: EngineSetup) -> object:
        """Return a value that tells apart the reasons for which setups are not accepted."""
        if not (result := self.read(setup)):
            return self._obstacles[setup]
        mode = self.backend.mode_that_ran(result.facts)
        return result.facts.dtype == setup.dtype, mode == setup.mode

    def limited_sizes(self, setup: EngineSetup) -> list[str]:
        """Name the sizes for which the platform refuses vLLM's default."""
        refused = (
            name
            for name in _OTHER_SIZES
            if not self.read(setup, False, **{SIZE_ARGUMENTS[name]: None})
        )
        return list(refused)

    def with_accepted_sizes(self, setup: EngineSetup) -> tuple[EngineSetup, _TrialResult]:
        """Return the setup with the smallest block size that the platform and its attention backend
        accept, and with any size that the platform then changed.
        """
        blocks = [replace(setup, shapes=_with_block(setup.shapes, block)) for block in _BLOCK_SIZES]
        results = filter(None, (self.read(s) for s in blocks if self.accepts(s)))
        result = next((r for r in results if r.has_attention), None) or self.read(setup)
        assert result
        with_block = replace(setup, shapes=_with_block(setup.shapes, result.facts.block))
        if self.accepts(with_block):
            setup, result = with_block, self.read(with_block) or result
        chosen = self.backend.sizes_that_ran(setup, result.facts)
        return replace(setup, shapes=setup.shapes.but(**chosen)), result


def tried(described: Platform) -> Platform:
    """Add what the trials show to what the platform says of itself (`described`).

    Raise `Refused` if it accepts no engine.
    """
    fitting = _Fitting(described)
    if not (first := fitting.first_accepted(described.dtypes)):
        cause = fitting.refusal or "it changes the dtype or the mode of each"
        raise trials.Refused(f"{described.name} accepts no engine for a tiny Llama: {cause}")
    listed = fitting.preferred_first(described.dtypes, first)
    preferred = replace(first, dtype=listed[0])
    setup, result = fitting.with_accepted_sizes(preferred if fitting.accepts(preferred) else first)

    by_dtype = {dtype: replace(setup, dtype=dtype) for dtype in listed}
    by_mode = {mode: replace(setup, mode=mode) for mode in fitting.backend.modes}
    dtypes = {dtype: variant for dtype, variant in by_dtype.items() if fitting.should_plan(variant)}
    others = [*by_dtype.items(), *by_mode.items()]
    return described.but(
        dtypes=list(dtypes),
        modes=[mode for mode, variant in by_mode.items() if fitting.should_plan(variant)],
        swapped=[  # the platform takes these, and silently runs another dtype or mode
            name
            for name, variant in others
            if fitting.read(variant) and not fitting.accepts(variant)
        ],
        shapes=setup.shapes,
        limited_sizes=fitting.limited_sizes(setup),
        facts=result.facts,
        declined=dict(fitting.declined(by_mode)) | dict.fromkeys(result.refused, "refused"),
        feature_dtypes={
            feature: [
                dtype
                for dtype, variant in dtypes.items()
                if fitting.should_plan_feature(trial, variant)
            ]
            for feature, trial in FEATURE_TRIALS.items()
            if described.distribution != "vllm" or not trial.only_for_vendors
        },
    )


def _with_block(shapes: Shapes, block: int) -> Shapes:
    """Change the block size, and with it each size that was the usual one for the old block."""
    before, after = shapes_for(shapes.block), shapes_for(block)
    return after.but(**{name: size for name, size in shapes if size != getattr(before, name)})


def _run_trial(folder: Path, arguments: dict[str, Any]) -> _TrialResult:
    config = trials.configuration(folder, arguments)
    return _TrialResult(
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
        yield from (
            name for name, variant in asking.items() if _refuses(vllm.SamplingParams(**variant))
        )


def _refuses(params: Any) -> bool:
    """Say whether the platform refuses these params. A crash does not count as a refusal."""
    from vllm.platforms import current_platform

    validate, prompt = current_platform.validate_request, {"type": "token", "prompt_token_ids": [1]}
    names = inspect.signature(validate).parameters  # their number and order differ by version
    try:
        validate(*(params if "param" in name else prompt for name in names))
    except Exception as error:
        return isinstance(error, vllm_api.refusals())
    return False
