"""`Backend` tells the kit how to run one plugin on one kind of device. Its optional parts are here.

`core.py` has the members that every backend needs. A mode is a way of batching, and shapes are an
engine's sizes, such as context (`max_model_len`) and chunk (`max_num_batched_tokens`).
"""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from vllm_spyre_tests._backends.core import SIZE_ARGUMENTS, Core, EngineSetup
from vllm_spyre_tests._base.terms import (
    Capability,
    Counted,
    Dtype,
    Figure,
    Kind,
    Mode,
    Precision,
    Reading,
    Shapes,
    Tolerance,
)
from vllm_spyre_tests._records.support import State, Support
from vllm_spyre_tests._records.transcripts import EngineFacts


@dataclass(frozen=True, kw_only=True)
class Promise:
    """A configuration that the plugin must accept, or must refuse. `Backend.promises` returns
    these.

    The kit passes each through vLLM's checks of a configuration, and starts no engine for it.
    """

    name: str
    """The name by which a failure refers to this configuration."""
    files: Mapping[str, Any]
    """The JSON files, by name, of a folder that stands for the model. It needs no weights."""
    engine_args: Mapping[str, Any]
    """The arguments of `vllm.LLM` to check."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """These environment variables are set while the configuration is checked."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The `context` (`max_model_len`) and `slots` (`max_num_seqs`) that the checks must end with.
    """
    sets: Mapping[str, str] = field(default_factory=dict)
    """The environment variables that the plugin must have set afterwards, such as its compiler's.
    """
    host: Mapping[str, Any] = field(default_factory=dict)
    """The machine that the plugin is made to see. The keys are `processor`, the numbers of
    `logical` and `physical` cores, and `quota`, which is the text of the container's `cpu.max`.
    Without `quota`, that file is missing.
    """
    then: str | None = None
    """This names a function of the plugin, as `module:name`, that an engine would call later in its
    start. It is called before the rest is checked, with the `VllmConfig` if it takes an argument.
    """
    refused: str | None = None
    """If this is given, the plugin must refuse the configuration, with these words in its error."""


class DevicesBusy(Exception):
    """`Backend.claim_devices` raises this if its wait runs out. Name the holder in the message."""


class Guarantees(Core):
    """Override these to say what the vendor promises, and what it is known to lack."""

    description: str = ""
    """`doctor` prints this to say what the backend found on this machine."""
    configuration: Path | None = None
    """A configuration file with this backend's own default models and known failures."""
    claims: Support = Support()
    """What the vendor says of features and architectures. A run that contradicts that fails."""
    may_refuse: Collection[str] | None = None
    """The features, checkpoint layouts, flags and variables that an engine may refuse.

    Any other refusal fails its test. With None, the kit accepts every deliberate error whose
    message names what the test asked for.
    """
    unreadable: Collection[Reading] = ()
    """The kit cannot read these parts of the backend's engines, such as `"metrics"`.

    If anything else cannot be read, the run exits with code 5.
    """
    own_metrics: Mapping[str, Counted] = {}
    """What each of the plugin's own Prometheus metrics counts, by its name. The kit checks them
    against the scheduler's steps.
    """
    own_figures: Mapping[str, Figure] = {}
    """The meaning of each figure that the plugin returns with a request in `kv_transfer_params`, by
    its key. The kit checks them against the request's steps.
    """
    variables_for_figures: Mapping[str, str] = {}
    """The environment variables that make the plugin return its `own_figures`. The kit sets them on
    engines that log statistics.
    """
    batch_invariant = False
    """True if a greedy answer never depends on the other requests. `qualify` fails one that does."""
    min_p_last = False
    """True if min-p cuts after top-k and top-p, as in vLLM's V0 engine."""

    def precision(self, setup: EngineSetup) -> Precision:
        """Return the format that the arithmetic really rounds to."""
        return setup.dtype

    def tolerance(self, setup: EngineSetup, quantized: bool) -> Tolerance | None:
        """Return the vendor's own limits. An engine must meet both these and the kit's.

        `probability` limits the error in a greedy token's probability, and `noise` raises the cap
        on rounding error.
        """
        return None

    def promises(self) -> Sequence[Promise]:
        """Return what the plugin lists as supported. Each must pass vLLM's configuration checks."""
        return ()

    def notices(self) -> Sequence[str]:
        """Return what every summary and report must say about a run on this backend."""
        return ()


class ModelSupport(Core):
    """Override these if the modes, the dtypes or the features depend on the model."""

    possible_capabilities: Collection[Capability] = ()
    """Features that the backend does not claim, and that the kit should try all the same. An engine
    that refuses one skips its tests.
    """

    def architectures(self, setup: EngineSetup) -> Collection[str] | None:
        """Return each `model_type` that the plugin claims, or None for all that vLLM has.

        Any other is still tried, and its tests skip if the engine does not start.
        """
        return None

    def modes_for(self, kind: Kind) -> Sequence[Mode]:
        """Return the modes in which this kind of model runs."""
        return self.modes if kind == "decoder" else self.modes[:1]

    def dtypes_for(self, kind: Kind, float32_weights: bool) -> Sequence[Dtype]:
        """Return the dtypes in which a model of this kind, and with such weights, runs."""
        return self.dtypes

    def modes_of(self, architecture: str) -> Collection[Mode] | None:
        """Return the modes in which this `model_type` runs, or None if it runs in all."""
        return None

    def dtypes_of(self, architecture: str) -> Collection[Dtype] | None:
        """Return the dtypes that the kernels for this `model_type` take, or None for all."""
        return None

    def runs_in(self, feature: Capability, dtype: Dtype) -> bool:
        """Say whether an engine in this dtype can have `LORA`, `QUANTIZED` or `SPECULATION`."""
        return True

    def missing_package(self, error: str) -> str | None:
        """Name the optional package whose absence ended a start with this error.

        The tests then skip.
        """
        return None


class SchedulerLimits(Core):
    """Override these if the plugin's scheduler has other limits than vLLM's own."""

    caps_max_tokens = True
    """True if a `max_tokens` beyond `room` is cut down, and False if the request is refused."""
    whole_blocks = True
    """True if the context and the chunk must be whole KV cache blocks, in every test."""
    max_slots: int | None = None
    """The plugin's cap on `max_num_seqs`, if it has one. The kit then also tries a larger value."""
    volume_variable: str | None = None
    """The variable for the platform's limit on batch size times length (the volume), if any.

    The kit sets it from the shapes. An offline engine must keep to the value that the variable has
    once the engine has started.
    """

    def room(self, setup: EngineSetup, prompt_length: int) -> int:
        """Return the most tokens that can follow a prompt of this length.

        A result below 1 means that the prompt does not fit.
        """
        return setup.shapes.context - prompt_length

    def shape_problem(self, setup: EngineSetup) -> str | None:
        """Say why an engine of these shapes must not be started, or return None."""
        return None

    def registered_shapes(
        self, setup: EngineSetup, model: str, config: Mapping[str, Any]
    ) -> Shapes | None:
        """Return the shapes that the vendor ships for a model, in this mode and parallel size.

        `model` is its id, and `config` its `config.json`. None means that there are none.
        """
        return None

    def tight_shapes(self, setup: EngineSetup) -> Mapping[str, Shapes]:
        """Return small shapes in which a full batch exceeds a limit.

        The key "pool" is for the blocks of the KV cache, and "volume" for batch times length.
        """
        return {}

    def fits_tight_shapes(self, architecture: str) -> bool:
        """Say whether a model of this `model_type` can start with the `tight_shapes`."""
        return True

    def pads_by_blocks(self, setup: EngineSetup) -> bool:
        """Say whether the sequences of a decode batch are padded in front with whole blocks.

        The padding makes them all end in the same block, and the limit on batch times length counts
        it.
        """
        return False


class Devices(Core):
    """Override these to run on several devices, or to share a machine with other runs."""

    env_rendezvous = False
    """True if workers meet at `MASTER_ADDR` and `MASTER_PORT`, which the kit hosts on loopback."""
    kv_connector: Mapping[str, Any] = {}
    """vLLM's `kv_transfer_config` for the vendor's connector, without `kv_role`."""

    def device_count(self) -> int:
        """Return the largest tensor-parallel size that this machine can run."""
        return 1

    def memory_args(self, need: int) -> Mapping[str, Any]:
        """Return more arguments, which hold an engine to about `need` bytes on each device."""
        return {}

    def claim_devices(
        self, count: int, timeout: float, say: Callable[[str], None]
    ) -> contextlib.AbstractContextManager[Mapping[str, str]]:
        """Hold devices while one engine runs, and give the variables that select them.

        Raise `DevicesBusy` after `timeout` seconds. `say` tells the user about a wait.
        """
        return contextlib.nullcontext({})

    def met_busy_device(self, log: str) -> bool:
        """Say whether this log of a failed start shows a device in use.

        The start is then retried.
        """
        return False


class StartUp(Core):
    """Override these if an engine starts much faster or slower than usual."""

    runs_by_default = True
    """If this is False, the backend runs only when it is named."""
    rehearsed_by: str | None = None
    """The name of a backend that runs the device's code path on CPU.

    A default run on CPU adds engines of that backend to the covering array.
    """
    forks_engines = False
    """True if engines may be forked from a process that imported vLLM with `import_environment`."""
    preload: Sequence[str] = ()
    """The process that forks engines also imports these modules.

    They must not compute, or open a device.
    """
    costly_starts = False
    """True if starting an engine takes long, as when it compiles for a device.

    The kit then starts few engines: it keeps to `max_starts`, does not restart after a known
    failure, and does not vary the engine in `fuzz`.
    """
    compiles_each_length = False
    """True if the plugin compiles for each new length of a step, and warms up only one.

    A compilation then fails a test only on the engine that has no `speedups`.
    """
    speedups: Collection[str] = ()
    """The backend sets these variables and engine arguments only to save time. One engine of a
    default run goes without them.
    """
    compile_caches: Collection[str] = (
        "TORCHINDUCTOR_CACHE_DIR",
        "TRITON_CACHE_DIR",
        "VLLM_CACHE_ROOT",
    )
    """These variables name the folders in which an engine keeps what it has compiled."""
    start_timeout = 900.0
    """An engine gets this many seconds to start."""
    step_timeout = 180.0
    """An engine gets this many seconds for a step."""
    stop_timeout = 4.0
    """An engine that was not forked gets this many seconds to shut down, before it is killed."""

    @property
    def max_starts(self) -> int | None:
        """The budget of starts for the engines that run the whole suite and for the covering array.

        The default is 15 with `costly_starts`, and otherwise None for no limit.
        """
        return 15 if self.costly_starts else None

    def import_environment(self) -> Mapping[str, str]:
        """Return the variables to set before vLLM is imported. All engines share them."""
        return {}


class Switches(Core):
    """Override these to have the plugin's own environment variables tested."""

    switch_capabilities: Mapping[str, Collection[Capability]] = {}
    """The capabilities that an engine gains under each of the `switches`, by the switch's name."""

    def switches(self, setup: EngineSetup) -> Mapping[str, Mapping[str, str]]:
        """Return the plugin's optional ways of scheduling, each as a name and its variables.

        For a tensor-parallel model that takes images, return the plugin's ways of encoding them.
        """
        return {}

    def own_flags(self, setup: EngineSetup) -> Mapping[str, Any]:
        """Return arguments of `vllm.LLM` under which the plugin runs other code for the same answers."""
        return {}

    def variable_values(
        self, setup: EngineSetup
    ) -> Mapping[str, Sequence[str | Mapping[str, str]]]:
        """Return values to try for some of the plugin's variables, in place of those that the kit
        infers from its source.

        A mapping sets several variables together. With no values, the variable is left alone.
        """
        return {}


class ReadBack(Core):
    """Override these if the kit cannot tell from vLLM's configuration what really runs."""

    fits_itself = False
    """True if the platform may change a size that the kit chose.

    Tests then use the size that the engine reports.
    """
    swapped: Collection[Dtype | Mode] = ()
    """The platform accepts these dtypes and modes, and silently runs another.

    The kit plans none of them. If a user names one, its tests fail.
    """
    declined: Mapping[str, State] = {}
    """The platform refused or ignored these features in its checks, before any engine started.

    The report's table of features (the support matrix) shows them.
    """
    limited_sizes: Collection[str] = ()
    """The platform refuses the usual values of these fields of `Shapes`, so it may refuse a start
    that is given no sizes.
    """

    def mode_that_ran(self, facts: EngineFacts) -> Mode | None:
        """Return the mode that the engine reports. A test fails if it is not the one asked for."""
        if not facts.chunked_prefill:
            return None if facts.prefix_caching else Mode.CONTINUOUS
        return Mode.PREFIX if facts.prefix_caching else Mode.CHUNKED

    def sizes_that_ran(self, setup: EngineSetup, facts: EngineFacts) -> Mapping[str, int]:
        """Return the sizes that the engine reports, by the names of `Shapes`.

        The default reads back those that `engine_args` sets.
        """
        ran = {"slots": facts.slots, "context": facts.context, "block": facts.block}
        if setup.chunks_prefill:
            ran["chunk"] = facts.step_budget
        asked = self.engine_args(setup)
        return {
            name: size
            for name, size in ran.items()
            if asked.get(SIZE_ARGUMENTS[name]) == getattr(setup.shapes, name)
        }

    def setup_that_ran(self, setup: EngineSetup, facts: EngineFacts) -> EngineSetup:
        """Return the setup that an engine chose for itself, after a start with no sizes."""
        sizes = {"slots": facts.slots, "context": facts.context, "block": facts.block}
        shapes = Shapes(chunk=facts.step_budget, **{name: n for name, n in sizes.items() if n})
        ran = next((name for name in get_args(Dtype) if name == facts.dtype), setup.dtype)
        dtype = ran if len(self.dtypes) > 1 else setup.dtype
        mode = self.mode_that_ran(facts) or setup.mode
        return replace(setup, mode=mode, shapes=shapes, dtype=dtype)

    def start_problem(self, log: str) -> str | None:
        """Read the log of a start, and say if the engine is not as asked, as after a fallback."""
        return None

    def compilations(self, log: str) -> Sequence[str]:
        """Return the cause of each compilation after warm-up, from the log of some requests."""
        return ()

    def encodings(self, log: str) -> int | None:
        """Count the requests whose images this log shows to be encoded in the background.

        None means that the plugin encodes an image only when it prefills its prompt.
        """
        return None


class Backend(Guarantees, ModelSupport, SchedulerLimits, Devices, StartUp, Switches, ReadBack):
    """A backend tells the kit how to run one plugin on one kind of device.

    Subclass this, and register the subclass under the entry point `vllm_spyre_tests.backends`.
    Begin with the members of `Core`. All the others are optional, and their defaults describe
    vLLM's own scheduler on one device. A backend lives in the pytest process, so it must import
    neither vLLM nor a device library.
    """
