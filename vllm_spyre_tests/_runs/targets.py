"""One engine configuration: its id, its markers, and whether it can run here."""

import functools
from dataclasses import dataclass, field
from typing import Any, Literal

from vllm_spyre_tests._backends.base import Backend, EngineSetup, installed_version
from vllm_spyre_tests._config.schema import ModelEntry
from vllm_spyre_tests._data.options import EngineOptions
from vllm_spyre_tests._data.terms import (
    MODE_CAPABILITIES,
    Capability,
    Executor,
    Mode,
    Precision,
)

_MODE_MARKS = {
    Mode.STATIC: "sb",
    Mode.CONTINUOUS: "cb",
    Mode.CHUNKED: "chunked_prefill",
    Mode.PREFIX: "prefix_caching",
}
_MOST_LOGPROBS = 300
"""Enough to judge a 16-bit engine's sampler by its own numbers: all of a tiny model's."""
_OF_THIS_PLATFORM = {Capability.PROMPT_LOGPROBS, Capability.LORA, Capability.SPECULATION}
"""A running server need not have these, whatever is installed here."""
_KIND_NEEDS = {
    "embedding": Capability.POOLING,
    "scoring": Capability.POOLING,
    "encoder_decoder": Capability.ENCODER_DECODER,
}


@dataclass(frozen=True, kw_only=True, eq=False)
class Target:
    """A backend, a model and the way that its engine is set up."""

    backend: Backend
    model: ModelEntry
    short_name: str
    setup: EngineSetup
    executor: Executor | None = None
    server: bool = False
    url: str | None = None
    """Of a server that is already running."""
    quantized: bool = False
    fp8: bool = False
    """It is judged against its own weights, dequantised."""
    float32_weights: bool = False
    smallest: bool = True
    """No smaller tensor-parallel size is configured, so the whole suite runs at this one."""
    last_mode: bool = True
    """Its mode builds on all the others that are planned."""
    by_default: bool = False
    """It is the kit that chose its model and its mode, and not the user."""
    tests_its_edges: bool = True
    """Its tests derive lengths from the shapes, so the engine must really have those."""
    serves: Literal["all", "suite", "prompts"] = "all"
    """If the user's prompts outgrow the shapes, they get an engine of their own."""
    options: EngineOptions = field(default_factory=EngineOptions)
    """What a test asked for. `model` and `setup` have already taken it in."""
    unfit: str | None = None
    """Why it cannot be had."""
    patched: str = ""
    """A digest of the variables that a running test has changed."""

    @property
    def mode_name(self) -> str:
        return "external" if self.url else self.setup.mode.value

    @property
    def variant(self) -> str:
        parts: list[str] = (
            [self.setup.dtype]
            if len({*self.backend.dtypes, *self.backend.optional_dtypes}) > 1
            else []
        )
        if self.executor:
            parts += [f"tp{self.setup.tensor_parallel}", self.executor]
        if self.server:
            parts.append("server")
        if self.serves == "prompts":
            parts.append("long")
        return "-".join(filter(None, [*parts, self.options.label]))

    @functools.cached_property
    def id(self) -> str:
        return "-".join(
            filter(None, [self.backend.name, self.mode_name, self.short_name, self.variant])
        )

    @property
    def capabilities(self) -> frozenset[Capability]:
        of_mode = frozenset() if self.url else MODE_CAPABILITIES[self.setup.mode]
        declared = of_mode | frozenset(self.backend.capabilities)
        if self.url:
            declared -= _OF_THIS_PLATFORM
        if self.backend.accepts_seeds:
            return declared | {Capability.SEEDS}
        return declared - {Capability.SEEDS, Capability.SEEDED_REPLAY}

    @property
    def features(self) -> set[Capability]:
        """What its engine is started with that a backend may lack."""
        given = self.model.engine_args
        asked = {
            Capability.LORA: given.get("enable_lora"),
            Capability.SPECULATION: self.options.speculation or given.get("speculative_config"),
        }
        return {feature for feature, value in asked.items() if value}

    @property
    def serves_adapters(self) -> bool:
        return Capability.LORA in self.features & self.capabilities

    @property
    def forks(self) -> bool:
        """A user's variable may be one that is read on import, so it needs a new process."""
        return self.backend.forks_engines and not (self.model.env or self.patched)

    @property
    def environment(self) -> dict[str, str]:
        backend, setup = self.backend, self.setup
        variables = dict(backend.environment(setup))
        if setup.shapes.volume and backend.volume_variable:
            variables[backend.volume_variable] = str(setup.shapes.volume)
        if self.options.switch:
            variables |= backend.switches(setup)[self.options.switch]
        return variables | self.model.env

    @property
    def engine_args(self) -> dict[str, Any]:
        arguments = dict(self.backend.engine_args(self.setup))
        if self.precision != "float32" and self.setup.kind == "decoder" and not self.server:
            arguments.setdefault("max_logprobs", _MOST_LOGPROBS)
        if self.setup.shapes.pool:
            arguments["num_gpu_blocks_override"] = self.setup.shapes.pool
        return arguments | self.model.engine_args

    @property
    def precision(self) -> Precision:
        return self.model.precision or (
            "float8" if self.fp8 else self.backend.precision(self.setup)
        )

    @property
    def slots(self) -> int:
        """The most requests that run at once."""
        if self.setup.mode is Mode.STATIC:
            return max(batch for _, _, batch in self.setup.shapes.warmup)
        return self.setup.shapes.slots

    def room(self, prompt_length: int) -> int:
        return self.backend.room(self.setup, prompt_length)

    def longest_prompt(self, max_tokens: int = 1) -> int:
        shapes = self.setup.shapes
        limit = max(shapes.context, *(length for length, _, _ in shapes.warmup))
        return next((n for n in range(limit, 0, -1) if self.room(n) >= max_tokens), 0)

    @functools.cached_property
    def marks(self) -> list[str]:
        kind, hardware = self.setup.kind, self.backend.hardware
        optional = {
            _MODE_MARKS[self.setup.mode]: kind == "decoder" and not self.url,
            hardware: hardware in ("cpu", "spyre"),
            "multi": self.setup.tensor_parallel > 1,
            "quantized": self.quantized,
            "slow": self.executor == "ray" and bool(installed_version("ray")),
        }
        return ["e2e", kind, *self.model.marks, *(mark for mark, on in optional.items() if on)]

    @functools.cached_property
    def skip_reason(self) -> str | None:
        backend, setup = self.backend, self.setup
        if self.url:
            as_it_is = self.server and not self.options.label
            return None if as_it_is else "it needs control of the engine, and --base-url gives none"
        if reason := backend.unavailable():
            return f"{backend.name} is not available: {reason}"
        if setup.mode not in backend.modes_for(setup.kind):
            return (
                f"{backend.name} has no {setup.mode} mode for {setup.kind} models in this version"
            )
        usual = backend.dtypes_for(setup.kind, self.float32_weights)
        if setup.dtype not in (*usual, *backend.optional_dtypes):
            return f"{backend.name} does not compute in {setup.dtype}"
        needs = [*self.model.requires, _KIND_NEEDS.get(setup.kind)]
        for need in filter(None, [*needs, Capability.QUANTIZED if self.quantized else None]):
            if need not in self.capabilities:
                return f"{backend.name} lacks the capability {need}"
        if setup.tensor_parallel > (devices := backend.device_count()):
            return f"tensor parallelism {setup.tensor_parallel} needs more than {devices} device(s)"
        if self.executor == "ray" and not installed_version("ray"):
            return "Ray is not installed"
        return self.unfit
