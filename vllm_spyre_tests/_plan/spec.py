"""`EngineSpec` has all that is needed to start one engine, to choose its tests, and to judge it.

An engine's shapes are its sizes: slots (`max_num_seqs`), context (`max_model_len`), chunk
(`max_num_batched_tokens`), pool (KV cache blocks) and volume (a limit on batch times length). A
bare engine is started without them. Its mode is its way of batching, such as chunked prefill.

A backend that `fits_itself` lets the platform change the sizes. Its `swapped` dtypes and modes are
those that the platform accepts and silently replaces.
"""

import functools
import math
import os
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeVar, cast

from vllm_spyre_tests._backends.core import SIZE_ARGUMENTS, EngineSetup
from vllm_spyre_tests._base.options import EngineOptions
from vllm_spyre_tests._base.packages import installed_version
from vllm_spyre_tests._base.terms import (
    MODE_CAPABILITIES,
    Capability,
    Dtype,
    Executor,
    Mode,
    Precision,
    Reading,
)
from vllm_spyre_tests._config.models import ModelOrigin
from vllm_spyre_tests._config.schema import ModelEntry
from vllm_spyre_tests._models import by_type, hub, layouts, locate, resaved
from vllm_spyre_tests._plan.targets import Target
from vllm_spyre_tests._records.expected import TOP
from vllm_spyre_tests._records.known_failures import KnownFailure
from vllm_spyre_tests._records.support import State, Support
from vllm_spyre_tests._records.transcripts import EngineFacts

T = TypeVar("T")
_MODE_MARKS = {
    Mode.STATIC: "sb",
    Mode.CONTINUOUS: "cb",
    Mode.CHUNKED: "chunked_prefill",
    Mode.PREFIX: "prefix_caching",
}
_NOT_GIVEN_TO_A_BARE_ENGINE = {
    *SIZE_ARGUMENTS.values(),
    *("num_gpu_blocks_override", "dtype", "enable_chunked_prefill", "enable_prefix_caching"),
}
_MAX_LOGPROBS = 300
"""A 16-bit engine can then report a tiny model's whole vocabulary, to judge its sampler by."""
_CAPABILITY_BY_MODEL_KIND = {
    "embedding": Capability.POOLING,
    "scoring": Capability.POOLING,
    "encoder_decoder": Capability.ENCODER_DECODER,
}


@dataclass(frozen=True, kw_only=True)
class Choice:
    """A value of one of the covering array's factors, and how one engine would get that value."""

    factor: str
    value: str
    plain: str = "off"
    """An engine whose options are not changed has this value of the factor."""
    options: Mapping[str, Any]
    """These are fields of `EngineOptions`."""
    label: str = ""
    """An engine with only this value has this at the end of its id, if not its options' label."""
    mark: str = ""
    """Each test on an engine with this value gets this marker."""
    devices: int = 1
    """The value multiplies the number of devices that the engine needs by this."""
    why_not: str | None = None
    """If the engine cannot have the value, this says why."""
    excludes: Mapping[str, str] = field(default_factory=dict)
    """With this value, these other factors must stay plain. Each maps to the reason."""


class EngineHooks:
    """What a feature, such as LoRA, can add to an engine. `_features/base.py` has the overview."""

    def capability_in_use(self, spec: "EngineSpec") -> Capability | None:
        """Return the feature's capability if this engine is asked to have the feature."""
        return None

    def choices(self, spec: "EngineSpec") -> Iterable[Choice]:
        """Yield the values that the feature adds to the covering array for this planned engine."""
        return ()

    def engine_arguments(self, spec: "EngineSpec") -> dict[str, Any]:
        """Return more arguments for `vllm.LLM`. The user's own `engine_args` override them."""
        return {}

    def engine_variables(self, spec: "EngineSpec") -> dict[str, str]:
        """Return more environment variables for the engine's process."""
        return {}

    def rank_multiplier(self, spec: "EngineSpec") -> int:
        """Return the factor by which the feature multiplies the number of an engine's workers."""
        return 1

    def engine_count(self, spec: "EngineSpec") -> int:
        """Return how many engines must run side by side."""
        return 1


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """What the plan has read in the model's files."""

    architecture: str = ""
    """This is the `model_type`. It is empty if the plan did not need the files."""
    quantized: bool = False
    rounds_to: Precision | None = None
    """With "float8" or "int8", the engine is compared with the model's own weights, dequantised."""
    experts: bool = False
    """True if the model routes each token to some of several experts."""
    float32: bool = False
    """True if the weights are stored in float32."""


@dataclass(frozen=True, kw_only=True)
class Axes:
    """The values that the plan combines for one model. An engine is one combination of them."""

    modes: tuple[Mode, ...]
    extra_dtypes: tuple[Dtype, ...]
    """These are the backend's dtypes after its first, unless the user has named the dtypes."""
    tensor_parallel_sizes: tuple[int, ...]
    executors: tuple[Executor, ...]


@dataclass(frozen=True, kw_only=True)
class EngineSpec(Target):
    """A backend, a model and the way that it is set up. Tests with equal specs share an engine."""

    is_external: ClassVar[bool] = False
    """True for a server that someone else started."""

    features: Sequence[EngineHooks] = field(repr=False)
    model: ModelEntry
    model_origin: ModelOrigin = "user"
    short_name: str
    checkpoint: Checkpoint
    axes: Axes
    setup: EngineSetup
    executor: Executor | None = None
    server: bool = False

    # A test may vary a planned engine (`variations.py`). `model` and `setup` include the changes.
    parent: "EngineSpec | None" = field(default=None, repr=False)
    options: EngineOptions = field(default_factory=EngineOptions)
    options_from: Literal["user", "suite"] = field(default="user", compare=False)
    why_options_fail: str | None = None
    """This says why the backend or the model cannot give an engine with those options."""
    variables_digest: str = ""
    """This is a hash of the environment variables that a running test has changed."""

    over_budget: bool = field(default=False, compare=False)
    """True for an engine of the covering array that the budget of starts leaves out."""

    def __hash__(self) -> int:
        return hash(self.id)

    # Names and markers

    @functools.cached_property
    def id(self) -> str:
        parts = [self.backend.name, self.mode_name, self.short_name, self.variant]
        return "-".join(filter(None, parts))

    @property
    def mode_name(self) -> str:
        return self.setup.mode.value

    @property
    def variant(self) -> str:
        """This ends the id, and tells apart the engines of one model in one mode."""
        backend, dtype = self.backend, self.setup.dtype
        parts: list[str] = [dtype] if len(backend.dtypes) > 1 or dtype in backend.swapped else []
        if self.executor:
            parts += [f"tp{self.setup.tensor_parallel}", self.executor]
        if self.server:
            parts.append("server")
        if self.purpose == "long prompts":
            parts.append("long")
        return "-".join(filter(None, [*parts, self.options.label]))

    @functools.cached_property
    def marks(self) -> list[str]:
        kind = self.setup.kind
        optional = {
            _MODE_MARKS[self.setup.mode]: kind == "decoder" and not self.is_external,
            "multi": self.setup.tensor_parallel > 1,
            "ray": self.uses_ray,
            "quantized": self.checkpoint.quantized,
        }
        applicable = [mark for mark, applies in optional.items() if applies]
        return ["e2e", kind, *self.model.marks, *super().marks, *applicable]

    @property
    def check_options(self) -> dict[str, str]:
        model = self.planned.model
        name = model.id if model.tests == "sweep" else model.name or model.id
        return {"model": name, **super().check_options, "mode": self.setup.mode}

    # The engine's place in the plan

    @property
    def planned(self) -> Self:
        return cast(Self, self.parent or self)

    @property
    def is_default(self) -> bool:
        """True if the kit chose the model and the mode, and the user named neither."""
        return self.model_origin != "user" and not self.settings.modes

    @property
    def uses_default_settings(self) -> bool:
        return self.model_origin == "default"

    @property
    def in_last_mode(self) -> bool:
        """True for the last planned mode, which builds on the others, as prefix does on chunked."""
        return self.setup.mode is self.axes.modes[-1]

    @property
    def in_extra_dtype(self) -> bool:
        return self.setup.dtype in self.axes.extra_dtypes

    @property
    def is_least_parallel(self) -> bool:
        """True for the smallest tensor-parallel size on the first executor, which gets all tests."""
        is_smallest = self.setup.tensor_parallel == min(self.axes.tensor_parallel_sizes)
        return is_smallest and self.executor in (None, self.axes.executors[0])

    @property
    def is_plain(self) -> bool:
        """True for an offline engine on the fewest workers, whose options no test has changed."""
        return self.is_least_parallel and not (self.parent or self.server)

    @property
    def is_main(self) -> bool:
        """True for the planned engines that a default run starts on any hardware.

        A model that gets every test has one for each mode. A decoder also has a server and its widest
        tensor parallelism, both in the last mode. A model with `tests = "basic"` has a single one.
        """
        if self.parent or self.is_rehearsal or self.in_extra_dtype:
            return False
        if self.model.tests not in ("all", "basic") or {"slow", "full_model"} & {*self.model.marks}:
            return False
        if self.model.tests == "basic":
            return self.is_plain and self.in_last_mode
        if self.is_plain or not self.in_last_mode or self.setup.kind != "decoder":
            return self.is_plain
        return self.is_least_parallel if self.server else self.is_most_parallel

    @property
    def is_most_parallel(self) -> bool:
        """True for the largest tensor-parallel size that this machine has the devices for."""
        sizes = [n for n in self.axes.tensor_parallel_sizes if n <= self.backend.device_count()]
        is_largest = self.setup.tensor_parallel == max(sizes, default=0)
        return is_largest and self.executor in (None, self.axes.executors[0])

    @property
    def has_a_distinct_bare_start(self) -> bool:
        """False for a mode that differs from the last only in arguments, which a bare start lacks."""
        backend, setup = self.backend, replace(self.setup, bare=True)
        last = replace(setup, mode=backend.modes_for(setup.kind)[-1])
        return self.in_last_mode or backend.environment(setup) != backend.environment(last)

    @property
    def takes_any_mode(self) -> bool:
        """True if the engine may run in another mode than the planned one.

        The sweep, which is one short test of each architecture, needs that, since vLLM has no
        chunked prefill or no prefix cache for some architectures.
        """
        return self.model.tests == "sweep" and self.backend.fits_itself and not self.settings.modes

    @property
    def is_optional_for_the_vendor(self) -> bool:
        """True if a vendor's platform may refuse this engine, since the user did not ask for it.

        A bare start is not optional, since that is how users start an engine.
        """
        options_from_the_suite = self.options_from == "suite" or not self.parent
        chosen_by_the_kit = (
            self.is_default and self.uses_default_settings and options_from_the_suite
        )
        is_vendor_platform = self.backend.fits_itself and self.backend.plugin != "vllm"
        return chosen_by_the_kit and is_vendor_platform and not self.setup.bare

    @property
    def _setup_and_model(self) -> tuple[EngineSetup, str]:
        """A known failure's `where` is matched against these. In a generated `tiny-TYPE` model's
        name, `_` and `-` are the same.
        """
        name = self.planned.model.id
        is_made_by_type = locate.type_of(name, self.settings.model_dir)
        return self.planned.setup, name.replace("_", "-") if is_made_by_type else name

    @property
    def failures_to_avoid(self) -> Sequence[KnownFailure]:
        """A random workload must not run into any of these known failures."""
        return [known for known in self.known_failures if known.where.has_engine(self.id)]

    # The model

    @functools.cached_property
    def folder(self) -> Path:
        """This is the model's folder. The first use may download it."""
        folder = locate.fetch(self.model.id, self.model.revision, self.settings.model_dir)
        if self.model.trust_remote_code:
            hub.fetch_borrowed_code(folder)
        return folder

    @property
    def is_generated(self) -> bool:
        """True for a built-in model and for a `tiny-TYPE`, which are small and need no download."""
        name = self.model.id
        return name in locate.BUILT_IN or bool(locate.type_of(name, self.settings.model_dir))

    @property
    def claims_its_architecture(self) -> bool:
        """False if the backend lists the architectures that it runs, and the model's is not one."""
        claimed = self.backend.architectures(self.setup)
        return claimed is None or self.checkpoint.architecture in ("", *claimed)

    @property
    def hub_cache(self) -> Path | None:
        """If the engine is given a Hub id in place of a folder, it finds the model in this cache."""
        if self.options.saved_as == "hub":
            return resaved.hub_cache(self.folder)
        return layouts.hub_cache(self.options.layout) if self.options.layout else None

    @property
    def why_model_is_unusable(self) -> str | None:
        """This says why the kit has failed to generate a model that it chose itself, or is None."""
        chosen_by_the_kit = self.is_default or self.model.tests == "sweep"
        name = self.planned.model.id
        model_type = chosen_by_the_kit and locate.type_of(name, self.settings.model_dir)
        return by_type.why_unusable(model_type) if model_type else None

    # What the engine can do

    @property
    def capabilities(self) -> frozenset[Capability]:
        declared = MODE_CAPABILITIES[self.setup.mode] | super().capabilities
        declared |= {*self.backend.switch_capabilities.get(self.options.switch or "", ())}
        return declared | {Capability.SEEDS} if Capability.SEEDED_REPLAY in declared else declared

    @property
    def capabilities_in_use(self) -> set[Capability]:
        """The engine is started with these features, which its backend may lack."""
        return {asked for feature in self.features if (asked := feature.capability_in_use(self))}

    def why_no(self, capability: Capability) -> str | None:
        """Say why the covering array must not ask this engine for a feature, or return None."""
        backend = self.backend
        if self.setup.kind != "decoder":
            return f"only a decoder is tested with {capability}"
        if capability not in {*self.capabilities, *backend.possible_capabilities}:
            return f"{backend.name} lacks the capability {capability}"
        if not backend.runs_in(capability, self.setup.dtype):
            return f"{backend.name} does not run {capability} in {self.setup.dtype}"
        return "your configuration turns it on" if capability in self.capabilities_in_use else None

    @property
    def dtypes(self) -> list[Dtype]:
        """The engine's weights and features can run in these of the backend's dtypes."""
        backend, quantized = self.backend, self.checkpoint.quantized
        needs = self.capabilities_in_use | ({Capability.QUANTIZED} if quantized else set())
        offered = backend.dtypes_for(self.setup.kind, self.checkpoint.float32)
        return [dtype for dtype in offered if all(backend.runs_in(need, dtype) for need in needs)]

    @property
    def support(self) -> Support:
        """The features and architectures that the backend and the user claim to support."""
        return self.settings.claims(self.backend)

    @property
    def declined(self) -> Mapping[str, State]:
        """The platform has refused or ignored these features before any engine started."""
        return self.backend.declined

    @property
    def may_refuse(self) -> frozenset[str] | None:
        """The backend and the user allow these refusals. None allows any that is deliberate."""
        if self.backend.may_refuse is None:
            return None
        claimed = (name for name, state in self.support.features.items() if state == "refused")
        return frozenset([*self.backend.may_refuse, *self.model.may_refuse, *claimed])

    @property
    def unreadable(self) -> frozenset[Reading]:
        """The kit need not read these in the engine.

        With several workers, that includes their Python dicts and lists ("containers") and their
        memory and time ("usage"), since the workers are in other processes.
        """
        inside_workers: tuple[Reading, ...] = ("containers", "usage") if self.ranks > 1 else ()
        return super().unreadable | {*self.model.unreadable, *inside_workers}

    @property
    def precision(self) -> Precision:
        return (
            self.model.precision or self.checkpoint.rounds_to or self.backend.precision(self.setup)
        )

    @property
    def logprobs(self) -> int:
        """A plain request asks for this many. In 16 bits, more logprobs reveal smaller faults."""
        return 5 if self.precision == "float32" else TOP

    @property
    def slots(self) -> int:
        """At most this many requests run at once, as with vLLM's `max_num_seqs`."""
        if self.setup.mode is Mode.STATIC:
            return max(batch for _, _, batch in self.setup.shapes.warmup)
        return self.setup.shapes.slots

    def room(self, prompt_length: int) -> int:
        """Return the most tokens that can follow a prompt of this length."""
        return self.backend.room(self.setup, prompt_length)

    def longest_prompt(self, max_tokens: int = 1) -> int:
        shapes = self.setup.shapes
        limit = max(shapes.context, *(length for length, _, _ in shapes.warmup))
        return next((n for n in range(limit, 0, -1) if self.room(n) >= max_tokens), 0)

    # How the engine starts

    @property
    def starts(self) -> bool:
        return not self.skip_reason

    def _why_unavailable(self) -> str | None:
        backend, setup, checkpoint = self.backend, self.setup, self.checkpoint
        if reason := super()._why_unavailable():
            return reason
        if setup.mode not in (*backend.modes_for(setup.kind), *backend.swapped):
            return (
                f"{backend.name} has no {setup.mode} mode for {setup.kind} models in this version"
            )
        if setup.dtype not in (*self.dtypes, *backend.swapped):
            if setup.dtype in backend.dtypes_for(setup.kind, checkpoint.float32):
                what = " and ".join(sorted(self.capabilities_in_use)) or "quantised weights"
                return f"{backend.name} does not run {what} in {setup.dtype}"
            return f"{backend.name} does not compute in {setup.dtype}"
        if setup.dtype not in (backend.dtypes_of(checkpoint.architecture) or [setup.dtype]):
            return f"{backend.name} does not run {checkpoint.architecture} in {setup.dtype}"
        needs = [*self.model.requires, _CAPABILITY_BY_MODEL_KIND.get(setup.kind)]
        for need in filter(None, [*needs, Capability.QUANTIZED if checkpoint.quantized else None]):
            if need not in self.capabilities:
                return f"{backend.name} lacks the capability {need}"
        if setup.tensor_parallel > (devices := backend.device_count()):
            return f"tensor parallelism {setup.tensor_parallel} needs more than {devices} device(s)"
        engines = math.prod(feature.engine_count(self) for feature in self.features)
        if (needed := self.ranks * engines) > devices:
            return f"this deployment needs {needed} devices, and there are {devices}"
        if self.uses_ray and not installed_version("ray"):
            return "Ray is not installed"
        return self.why_options_fail

    @property
    def environment(self) -> dict[str, str]:
        backend, setup = self.backend, self.setup
        variables = self.without_speedups(backend.environment(setup), keeping=os.environ)
        if setup.shapes.volume and not setup.bare and backend.volume_variable:
            variables[backend.volume_variable] = str(setup.shapes.volume)
        if self.options.switch:
            variables |= backend.switches(setup)[self.options.switch]
        for feature in self.features:
            variables |= feature.engine_variables(self)
        return variables | self.model.env

    @property
    def engine_args(self) -> dict[str, Any]:
        """These arguments come from the backend and the user.

        `_vllm/arguments.py` adds the rest.
        """
        arguments = self.without_speedups(self.backend.engine_args(self.setup))
        if self.precision != "float32" and self.setup.kind == "decoder" and not self.server:
            arguments.setdefault("max_logprobs", _MAX_LOGPROBS)
        if self.setup.shapes.pool:
            arguments["num_gpu_blocks_override"] = self.setup.shapes.pool
        if self.setup.bare:
            arguments = {k: v for k, v in arguments.items() if k not in _NOT_GIVEN_TO_A_BARE_ENGINE}
        return arguments | self.model.engine_args

    def without_speedups(
        self, settings: Mapping[str, T], keeping: Container[str] = ()
    ) -> dict[str, T]:
        """Return the backend's variables or arguments, less its `speedups` if the engine has none."""
        dropped = self.backend.speedups if self.options.no_speedups else ()
        return {k: value for k, value in settings.items() if k not in dropped or k in keeping}

    def sets(self, name: str) -> bool:
        """Say whether the model's settings have a variable, an argument or a dotted key of one."""
        *tables, key = name.split(".")
        table: Any = self.model.engine_args
        for part in tables:
            table = table.get(part) if isinstance(table, dict) else None
        return name in self.model.env or (isinstance(table, dict) and key in table)

    @property
    def uses_ray(self) -> bool:
        given = self.model.engine_args
        executor = given.get("distributed_executor_backend", self.executor)
        return "ray" in (executor, given.get("data_parallel_backend"))

    @property
    def ranks(self) -> int:
        """The engine has this many workers, each of which takes a device."""
        multipliers = (feature.rank_multiplier(self) for feature in self.features)
        return self.setup.tensor_parallel * math.prod(multipliers)

    @property
    def needs_a_fresh_import(self) -> bool:
        """True if the engine has variables that vLLM may read on import, as it does Ray's.

        The switches of the covering array do not count, since the kit sees whether they are read.
        """
        variables = self.planned.model.env if self.combination else self.model.env
        return bool(variables or self.variables_digest or self.uses_ray or self.options.no_speedups)

    @property
    def forks(self) -> bool:
        """True if the engine is forked from a process that has imported vLLM, to start quickly."""
        return self.backend.forks_engines and not self.needs_a_fresh_import

    @property
    def step_timeout(self) -> float:
        return self.settings.timeouts.step or self.backend.step_timeout

    def setup_that_ran(self, facts: EngineFacts) -> EngineSetup:
        """Return the setup with the sizes that the engine chose, except those the user gave."""
        backend, setup = self.backend, self.setup
        if setup.bare:
            return backend.setup_that_ran(setup, facts)
        if not backend.fits_itself:
            return setup
        user_sizes = {
            name for name, flag in SIZE_ARGUMENTS.items() if flag in self.model.engine_args
        }
        user_sizes |= self.model.shapes.model_fields_set
        user_sizes |= self.options.shapes.keys() if self.options_from == "user" else set()
        chosen = {
            k: n for k, n in backend.sizes_that_ran(setup, facts).items() if k not in user_sizes
        }
        return replace(setup, shapes=setup.shapes.but(**chosen))
