"""One engine: all that is needed to start it, to choose its tests, and to judge it."""

import functools
import math
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from vllm_spyre_tests._backends.base import SIZE_ARGUMENTS, Backend, EngineSetup, installed_version
from vllm_spyre_tests._base.options import EngineOptions
from vllm_spyre_tests._base.terms import (
    MODE_CAPABILITIES,
    Capability,
    Dtype,
    Executor,
    Mode,
    Precision,
    Reading,
)
from vllm_spyre_tests._config.schema import ModelEntry, Timeouts
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._features.parallelism import Parallelism
from vllm_spyre_tests._models import by_type, hub, locate
from vllm_spyre_tests._records.expected import TOP
from vllm_spyre_tests._records.known_failures import KnownFailure
from vllm_spyre_tests._records.support import Support
from vllm_spyre_tests._records.transcripts import EngineFacts

_MODE_MARKS = {
    Mode.STATIC: "sb",
    Mode.CONTINUOUS: "cb",
    Mode.CHUNKED: "chunked_prefill",
    Mode.PREFIX: "prefix_caching",
}
_LEFT_TO_A_BARE_ENGINE = {
    *SIZE_ARGUMENTS.values(),
    *("num_gpu_blocks_override", "dtype", "enable_chunked_prefill", "enable_prefix_caching"),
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


@dataclass(frozen=True, kw_only=True)
class EngineSpec:
    """A backend, a model and the way that it is set up. Equal specs are one engine."""

    backend: Backend
    model: ModelEntry
    short_name: str
    setup: EngineSetup
    executor: Executor | None = None
    server: bool = False
    url: str | None = None
    """Of a server that is already running."""

    # From the model's files.
    quantized: bool = False
    fp8: bool = False
    """It is judged against its own weights, dequantised."""
    float32_weights: bool = False
    architecture: str = ""
    """Its `model_type`. Empty if the plan did not need its files."""

    # From the settings.
    model_dir: Path | None
    timeouts: Timeouts
    sweeps: bool = False
    job_limit: float | None
    """On a token's probability, from the environment."""
    known_failures: tuple[KnownFailure, ...]
    """None for a running server, whose plugin need not be the one installed here."""
    failures_of_other_versions: tuple[KnownFailure, ...] = ()
    support: Support = field(default_factory=Support)
    """What the backend and the configuration claim."""

    # Its place in the plan, by which `selection.py` chooses its tests.
    tensor_parallel_sizes: tuple[int, ...]
    """All that are planned for its model in its mode."""
    smallest: bool
    """It has the first executor and the smallest of those sizes, so the whole suite runs on it."""
    last_mode: bool
    """Its mode builds on all the others that are planned."""
    modes_named: bool
    extra_dtype: bool
    """Its dtype is not the backend's first, and nobody has named it."""
    by_default: bool = False
    """It is the kit that chose its model and its mode, and not the user."""
    as_shipped: bool = False
    """Nor has the user given that model any setting."""
    serves: Literal["all", "suite", "prompts"] = "all"
    """If the user's prompts outgrow the shapes, they get an engine of their own."""
    rehearses: bool = False
    """Nobody has chosen its backend. It is there for the code that only a device would run."""

    # What a test has changed, in `variations.py`. `model` and `setup` have taken it in.
    parent: "EngineSpec | None" = field(default=None, repr=False)
    options: EngineOptions = field(default_factory=EngineOptions)
    unfit: str | None = None
    """Why those options cannot be had."""
    patched: str = ""
    """A digest of the variables that a running test has changed."""
    of_the_suite: bool = field(default=False, compare=False)
    """It is one of the kit's tests that gave the options, and not the user."""
    tests_its_edges: bool = True
    """Its tests derive lengths from the shapes, so the engine must really have those."""

    def __hash__(self) -> int:
        return hash(self.id)

    @property
    def planned(self) -> "EngineSpec":
        """The engine of the plan that it is, or that it is a variation of."""
        return self.parent or self

    @functools.cached_property
    def folder(self) -> Path:
        """The model's files, which the first use may download."""
        folder = locate.fetch(self.model.id, self.model.revision, self.model_dir)
        if self.model.trust_remote_code:
            hub.fetch_borrowed_code(folder)
        return folder

    @property
    def starts(self) -> bool:
        """Its tests have the kit start an engine."""
        return not (self.url or self.skip_reason)

    @property
    def why_unusable(self) -> str | None:
        """Of a model that the kit chose, once it has tried to make it."""
        chosen = self.by_default or self.model.tests == "sweep"
        made = chosen and locate.type_of(self.model.id, self.model_dir)
        return by_type.why_unusable(made) if made else None

    @property
    def subject(self) -> str:
        """What a report lists it by."""
        return self.model.id

    @property
    def selectors(self) -> dict[str, str]:
        """The options of `check` that plan it."""
        model = self.planned.model
        return {
            "model": model.id if model.tests == "sweep" else model.name or model.id,
            "backend": self.backend.name,
            "mode": self.setup.mode,
        }

    @property
    def mode_name(self) -> str:
        return "external" if self.url else self.setup.mode.value

    @property
    def variant(self) -> str:
        backend, dtype = self.backend, self.setup.dtype
        parts: list[str] = [dtype] if len(backend.dtypes) > 1 or dtype in backend.swapped else []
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
        return declared | {Capability.SEEDS} if Capability.SEEDED_REPLAY in declared else declared

    @property
    def features(self) -> set[Capability]:
        """What it is started with that a backend may lack."""
        return {asked for feature in FEATURES if (asked := feature.started_with(self))}

    @property
    def dtypes(self) -> list[Dtype]:
        """Those of its backend in which its weights and its features run."""
        backend = self.backend
        needs = self.features | ({Capability.QUANTIZED} if self.quantized else set())
        offered = backend.dtypes_for(self.setup.kind, self.float32_weights)
        return [dtype for dtype in offered if all(backend.runs_in(need, dtype) for need in needs)]

    def setup_that_ran(self, facts: EngineFacts) -> EngineSetup:
        """With what its engine was free to choose. That is never a size which the user gave."""
        backend, setup = self.backend, self.setup
        if setup.bare:
            return backend.setup_that_ran(setup, facts)
        if not backend.fits_itself or self.url:
            return setup
        given = {name for name, flag in SIZE_ARGUMENTS.items() if flag in self.model.engine_args}
        given |= self.model.shapes.model_fields_set
        given |= set() if self.of_the_suite else self.options.shapes.keys()
        chosen = {k: n for k, n in backend.sizes_that_ran(setup, facts).items() if k not in given}
        return replace(setup, shapes=setup.shapes.but(**chosen))

    @property
    def takes_any_mode(self) -> bool:
        """vLLM has no chunks or no prefix cache for some architectures. A sweep needs neither."""
        return self.model.tests == "sweep" and self.backend.fits_itself and not self.modes_named

    @property
    def is_the_kits_choice_for_a_vendor(self) -> bool:
        """Nobody but the kit has asked a vendor's platform for it. A bare start is as users make it."""
        by_the_kit = self.by_default and self.as_shipped and (self.of_the_suite or not self.parent)
        of_a_vendor = self.backend.fits_itself and self.backend.plugin != "vllm"
        return by_the_kit and of_a_vendor and not self.setup.bare

    @property
    def may_refuse(self) -> frozenset[str] | None:
        """All that the backend and the user list as refusals. None allows any that is deliberate."""
        if self.backend.may_refuse is None or self.url:
            return None
        claimed = (name for name, state in self.support.features.items() if state == "refused")
        return frozenset([*self.backend.may_refuse, *self.model.may_refuse, *claimed])

    @property
    def unreadable(self) -> frozenset[Reading]:
        """What the kit is known not to read here. Several workers keep their state to themselves."""
        of_workers: tuple[Reading, ...] = ("containers", "usage") if self.ranks > 1 else ()
        return frozenset([*self.backend.unreadable, *self.model.unreadable, *of_workers])

    def sets(self, name: str) -> bool:
        """Whether the model's settings have a variable or an argument of this name."""
        return name in self.model.env or name in self.model.engine_args

    @property
    def uses_ray(self) -> bool:
        given = self.model.engine_args
        executor = given.get("distributed_executor_backend", self.executor)
        return "ray" in (executor, given.get("data_parallel_backend"))

    @property
    def ranks(self) -> int:
        """Its workers, each of which takes a device."""
        return self.setup.tensor_parallel * math.prod(Parallelism.sizes(self).values())

    @property
    def imports_anew(self) -> bool:
        """A user's variable may be one that is read on import, as Ray's are."""
        return bool(self.model.env or self.patched or self.uses_ray)

    @property
    def forks(self) -> bool:
        return self.backend.forks_engines and not self.imports_anew

    @property
    def environment(self) -> dict[str, str]:
        backend, setup = self.backend, self.setup
        variables = dict(backend.environment(setup))
        if setup.shapes.volume and not setup.bare and backend.volume_variable:
            variables[backend.volume_variable] = str(setup.shapes.volume)
        if self.options.switch:
            variables |= backend.switches(setup)[self.options.switch]
        for feature in FEATURES:
            variables |= feature.engine_variables(self)
        return variables | self.model.env

    @property
    def engine_args(self) -> dict[str, Any]:
        arguments = dict(self.backend.engine_args(self.setup))
        if self.precision != "float32" and self.setup.kind == "decoder" and not self.server:
            arguments.setdefault("max_logprobs", _MOST_LOGPROBS)
        if self.setup.shapes.pool:
            arguments["num_gpu_blocks_override"] = self.setup.shapes.pool
        if self.setup.bare:
            arguments = {k: v for k, v in arguments.items() if k not in _LEFT_TO_A_BARE_ENGINE}
        return arguments | self.model.engine_args

    @property
    def precision(self) -> Precision:
        return self.model.precision or (
            "float8" if self.fp8 else self.backend.precision(self.setup)
        )

    @property
    def logprobs(self) -> int:
        """How many a plain request should ask for. In 16 bits, more make the verdict sharper."""
        return 5 if self.precision == "float32" else TOP

    @property
    def start_timeout(self) -> float:
        return self.timeouts.start or self.backend.start_timeout

    @property
    def step_timeout(self) -> float:
        return self.timeouts.step or self.backend.step_timeout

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
            "ray": self.uses_ray,
            "quantized": self.quantized,
        }
        return ["e2e", kind, *self.model.marks, *(mark for mark, on in optional.items() if on)]

    @functools.cached_property
    def skip_reason(self) -> str | None:
        """Why this engine cannot be had here."""
        backend, setup = self.backend, self.setup
        if self.url:
            as_it_is = self.server and not self.options.label
            return None if as_it_is else "it needs control of the engine, and --base-url gives none"
        if reason := backend.unavailable():
            return f"{backend.name} is not available: {reason}"
        if setup.mode not in (*backend.modes_for(setup.kind), *backend.swapped):
            return (
                f"{backend.name} has no {setup.mode} mode for {setup.kind} models in this version"
            )
        if setup.dtype not in (*self.dtypes, *backend.swapped):
            if setup.dtype in backend.dtypes_for(setup.kind, self.float32_weights):
                what = " and ".join(sorted(self.features)) or "quantised weights"
                return f"{backend.name} does not run {what} in {setup.dtype}"
            return f"{backend.name} does not compute in {setup.dtype}"
        if setup.dtype not in (backend.dtypes_of(self.architecture) or [setup.dtype]):
            return f"{backend.name} does not run {self.architecture} in {setup.dtype}"
        needs = [*self.model.requires, _KIND_NEEDS.get(setup.kind)]
        for need in filter(None, [*needs, Capability.QUANTIZED if self.quantized else None]):
            if need not in self.capabilities:
                return f"{backend.name} lacks the capability {need}"
        if setup.tensor_parallel > (devices := backend.device_count()):
            return f"tensor parallelism {setup.tensor_parallel} needs more than {devices} device(s)"
        if (needed := self.ranks * (2 if self.options.kv_transfer == "decode" else 1)) > devices:
            return f"this deployment needs {needed} devices, and there are {devices}"
        if self.uses_ray and not installed_version("ray"):
            return "Ray is not installed"
        return self.unfit


class PluginSpec(EngineSpec):
    """For the tests that read a backend's plugin. No engine starts, and its model plays no part."""

    starts, mode_name, variant = False, "plugin", ""

    @classmethod
    def like(cls, spec: EngineSpec) -> "PluginSpec":
        return cls(**{declared.name: getattr(spec, declared.name) for declared in fields(spec)})

    @property
    def subject(self) -> str:
        return self.backend.plugin

    @property
    def selectors(self) -> dict[str, str]:
        return {"backend": self.backend.name}

    @functools.cached_property
    def marks(self) -> list[str]:
        return sorted({self.backend.hardware} & {"cpu", "spyre"})

    @functools.cached_property
    def skip_reason(self) -> str | None:
        reason = self.backend.unavailable()
        return reason and f"{self.backend.name} is not available: {reason}"
