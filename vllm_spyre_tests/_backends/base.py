"""`Backend`, and its optional parts. `core.py` has the members that every backend needs."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, get_args

from vllm_spyre_tests._backends.core import SIZE_ARGUMENTS, Core, EngineSetup
from vllm_spyre_tests._base.terms import (
    Capability,
    Dtype,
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
    """A model and sizes that the vendor lists as supported."""

    name: str
    files: Mapping[str, Any]
    """By name, the JSON files of a folder that stands for the model. It needs no weights."""
    engine_args: Mapping[str, Any]
    environment: Mapping[str, str] = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The `context` and `slots` that the engine must then have."""


class DevicesBusy(Exception):
    """The wait for devices ran out. The message names who holds them."""


class Guarantees(Core):
    """Override these to say what the vendor promises, and what it is known to lack."""

    description: str = ""
    """What it found on this machine, for `doctor`."""
    configuration: Path | None = None
    """A configuration file with this backend's own default models and known failures."""
    claims: Support = Support()
    """What the vendor says of features and architectures. A run that contradicts that fails."""
    may_refuse: Collection[str] | None = None
    """The features, layouts, flags and switches that it may refuse. Any other refusal fails. None
    allows each refusal that is deliberate and names what a test asked for.
    """
    unreadable: Collection[Reading] = ()
    """What the kit cannot read in its engines, such as `"metrics"`. If anything else cannot be
    read, the run exits with 5.
    """
    min_p_last = False
    """Min-p cuts after top-k and top-p, as in vLLM's V0 engine."""

    def precision(self, setup: EngineSetup) -> Precision:
        """The format that the arithmetic really rounds to."""
        return setup.dtype

    def tolerance(self, setup: EngineSetup, quantized: bool) -> Tolerance | None:
        """The vendor's own limits, which hold beside the kit's and never in their place.

        `probability` is on the token that a greedy request picks. `noise` raises the cap on noise.
        """
        return None

    def promises(self) -> Sequence[Promise]:
        """What the plugin lists as supported. Each must pass vLLM's checks of a configuration."""
        return ()

    def notices(self) -> Sequence[str]:
        """What every summary and report must say about a run on this backend."""
        return ()


class ModelSupport(Core):
    """Override these if the modes, the dtypes or the features depend on the model."""

    def architectures(self, setup: EngineSetup) -> Collection[str] | None:
        """The values of `model_type` that the plugin claims, or None for all that vLLM has.

        Any other is still tried, and its tests skip if the engine does not start.
        """
        return None

    def modes_for(self, kind: Kind) -> Sequence[Mode]:
        """Where the modes depend on the kind of model."""
        return self.modes if kind == "decoder" else self.modes[:1]

    def dtypes_for(self, kind: Kind, float32_weights: bool) -> Sequence[Dtype]:
        """Where the dtypes depend on the model."""
        return self.dtypes

    def modes_of(self, architecture: str) -> Collection[Mode] | None:
        """The same, of the modes."""
        return None

    def dtypes_of(self, architecture: str) -> Collection[Dtype] | None:
        """If the kernels for this `model_type` take only some of the dtypes."""
        return None

    def runs_in(self, feature: Capability, dtype: Dtype) -> bool:
        """Whether an engine in this dtype can have `LORA`, `QUANTIZED` or `SPECULATION`."""
        return True

    def missing_package(self, error: str) -> str | None:
        """The optional package for want of which a start ended with this error. Its tests skip."""
        return None


class SchedulerLimits(Core):
    """Override these if the plugin's scheduler has other limits than vLLM's own."""

    caps_max_tokens = True
    """A `max_tokens` beyond the room is cut down. Otherwise the request is refused."""
    whole_blocks = True
    """Its context and its chunks are multiples of the block, even off the grid."""
    volume_variable: str | None = None
    """The variable that holds the platform's limit on batch times length, if it has one. The kit
    sets it from the shapes, and holds an offline engine to the value that it then has.
    """

    def room(self, setup: EngineSetup, prompt_length: int) -> int:
        """The most tokens that can follow a prompt of this length. Below 1, it does not fit."""
        return setup.shapes.context - prompt_length

    def shape_problem(self, setup: EngineSetup) -> str | None:
        """Why an engine of these shapes must not be started, if there is a reason."""
        return None

    def registered_shapes(
        self, setup: EngineSetup, model: str, config: Mapping[str, Any]
    ) -> Shapes | None:
        """The shapes that the vendor ships for a model, in this mode and tensor-parallel size.

        `model` is its id, and `config` its `config.json`. None means that there are none.
        """
        return None

    def tight_shapes(self, setup: EngineSetup) -> Mapping[str, Shapes]:
        """Under "pool" and "volume", small shapes in which a full batch exceeds that limit."""
        return {}

    def pads_by_blocks(self, setup: EngineSetup) -> bool:
        """Whole blocks go before each sequence of a decode batch, until all end in the same one.

        The limit on batch times length then counts them.
        """
        return False


class Devices(Core):
    """Override these to run on several devices, or to share a machine with other runs."""

    env_rendezvous = False
    """Workers meet at `MASTER_ADDR` and `MASTER_PORT`, which the kit then hosts on loopback."""
    kv_connector: Mapping[str, Any] = {}
    """vLLM's `kv_transfer_config` for the vendor's connector, without `kv_role`."""

    def device_count(self) -> int:
        """The largest tensor-parallel size that this machine can run."""
        return 1

    def memory_args(self, need: int) -> Mapping[str, Any]:
        """More arguments, which hold an engine to about `need` bytes on each of its devices."""
        return {}

    def claim_devices(
        self, count: int, timeout: float, say: Callable[[str], None]
    ) -> contextlib.AbstractContextManager[Mapping[str, str]]:
        """Hold devices while one engine runs, and give the variables that select them.

        Raise `DevicesBusy` after `timeout` seconds. `say` tells the user about a wait.
        """
        return contextlib.nullcontext({})

    def met_busy_device(self, log: str) -> bool:
        """Whether a failed start, with this log, met a device still in use. It is tried again."""
        return False


class StartUp(Core):
    """Override these if an engine starts much faster or slower than usual."""

    runs_by_default = True
    """Otherwise it runs only when it is named."""
    rehearsed_by: str | None = None
    """A backend that runs the device's code path here. A default run gives it a few bare starts."""
    forks_engines = False
    """Engines may be forked from a process that has imported vLLM with `import_environment`."""
    preload: Sequence[str] = ()
    """More modules for that process to import. They must not compute, or open a device."""
    costly_starts = False
    """An engine compiles as it starts. A known failure then costs no restart, most sharded engines
    and the suite's tests with an engine of their own are slow, and `fuzz` draws no engines.
    """
    start_timeout = 900.0
    """In seconds."""
    step_timeout = 180.0
    """In seconds."""
    stop_timeout = 4.0
    """Seconds that an engine which was not forked gets to shut down, before it is killed."""

    def import_environment(self) -> Mapping[str, str]:
        """Variables that must be set before vLLM is imported, the same for every engine."""
        return {}


class Switches(Core):
    """Override these to have the plugin's own environment variables tested."""

    def switches(self, setup: EngineSetup) -> Mapping[str, Mapping[str, str]]:
        """By name, the variables of each other way of scheduling that is worth a test."""
        return {}

    def variable_values(
        self, setup: EngineSetup
    ) -> Mapping[str, Sequence[str | Mapping[str, str]]]:
        """The values to try for some of the plugin's variables, in place of those that are inferred.

        A mapping sets several variables together. With no values, the variable is left alone.
        """
        return {}


class ReadBack(Core):
    """Override these if the kit cannot tell from vLLM's configuration what really runs."""

    fits_itself = False
    """Its platform may change a size that the kit chose, and tests then go by the one that ran."""
    swapped: Collection[Dtype | Mode] = ()
    """It takes these, and runs another. Only a user can ask for one, and those tests fail."""
    declined: Mapping[str, State] = {}
    """The features that it was seen to refuse or ignore with no engine, for the support matrix."""
    limited_sizes: Collection[str] = ()
    """The shapes whose usual values its platform refuses, so that a bare start may be refused."""

    def mode_that_ran(self, facts: EngineFacts) -> Mode | None:
        """Read the mode back. A test fails if it is not the one asked for."""
        if not facts.chunked_prefill:
            return None if facts.prefix_caching else Mode.CONTINUOUS
        return Mode.PREFIX if facts.prefix_caching else Mode.CHUNKED

    def sizes_that_ran(self, setup: EngineSetup, facts: EngineFacts) -> Mapping[str, int]:
        """By the names of `Shapes`. The default reads back those that `engine_args` sets."""
        ran = {"slots": facts.slots, "context": facts.context, "block": facts.block}
        if setup.mode in (Mode.CHUNKED, Mode.PREFIX):
            ran["chunk"] = facts.step_budget
        asked = self.engine_args(setup)
        return {
            name: size
            for name, size in ran.items()
            if asked.get(SIZE_ARGUMENTS[name]) == getattr(setup.shapes, name)
        }

    def setup_that_ran(self, setup: EngineSetup, facts: EngineFacts) -> EngineSetup:
        """What an engine has chosen for itself, after a bare start."""
        sizes = {"slots": facts.slots, "context": facts.context, "block": facts.block}
        shapes = Shapes(chunk=facts.step_budget, **{name: n for name, n in sizes.items() if n})
        ran = next((name for name in get_args(Dtype) if name == facts.dtype), setup.dtype)
        dtype = ran if len(self.dtypes) > 1 else setup.dtype
        mode = self.mode_that_ran(facts) or setup.mode
        return replace(setup, mode=mode, shapes=shapes, dtype=dtype)

    def start_problem(self, log: str) -> str | None:
        """What the log of a start shows to be other than was asked for, such as a fallback."""
        return None

    def compilations(self, log: str) -> Sequence[str]:
        """The cause of each compilation after warm-up, from what one scenario added to the log."""
        return ()


class Backend(Guarantees, ModelSupport, SchedulerLimits, Devices, StartUp, Switches, ReadBack):
    """Subclass this, and register the subclass under the entry point `vllm_spyre_tests.backends`.

    Begin with the core members. All the others are optional, and their defaults describe vLLM's own
    scheduler on one device. A backend lives in the pytest process, so it must import neither vLLM
    nor a device library.
    """
