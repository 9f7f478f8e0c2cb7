"""What the kit needs to know about a way of running vLLM."""

import contextlib
import functools
import importlib.metadata
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm_spyre_tests._data.terms import Capability, Dtype, Kind, Mode, Shapes
from vllm_spyre_tests._data.transcripts import EngineFacts


@dataclass(frozen=True, kw_only=True)
class EngineSetup:
    """The engine that a backend is asked to configure."""

    mode: Mode
    shapes: Shapes
    dtype: Dtype
    kind: Kind = "decoder"
    tensor_parallel: int = 1


@functools.cache
def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


class Backend:
    """Subclass this, and register the subclass under the entry point `vllm_spyre_tests.backends`.

    The defaults describe vLLM's own scheduler. A backend lives in the pytest process, so it must
    import neither vLLM nor a device library.
    """

    name: str = ""
    """Set by the kit, from the entry point."""
    hardware: str = "cpu"
    """The `[hardware.NAME]` section of the configuration that applies."""
    plugin: str = "vllm"
    """The distribution under test, which known failures refer to."""
    modes: Sequence[Mode] = (Mode.CONTINUOUS, Mode.CHUNKED, Mode.PREFIX)
    dtypes: Sequence[Dtype] = ("float32",)
    """What it computes in. Each is tested, and the limits follow from it."""
    capabilities: Collection[Capability] = (Capability.RAW_LOGPROBS,)
    shapes: Shapes = Shapes(block=16, chunk=64)

    def unavailable(self) -> str | None:
        """Why it cannot run on this machine, or None if it can."""
        missing = [name for name in ("vllm", self.plugin) if not installed_version(name)]
        return f"{missing[0]} is not installed" if missing else None

    def device_count(self) -> int:
        """The largest tensor-parallel size that this machine can run."""
        return 1

    def environment(self, setup: EngineSetup) -> Mapping[str, str]:
        """Variables for the engine's process, on top of the inherited ones."""
        return {}

    def engine_args(self, setup: EngineSetup) -> Mapping[str, Any]:
        """Keyword arguments for `vllm.LLM`. The server gets them as flags."""
        chunked = setup.mode in (Mode.CHUNKED, Mode.PREFIX)
        shapes = setup.shapes
        return {
            "dtype": setup.dtype,
            "max_model_len": shapes.context,
            "max_num_seqs": shapes.slots,
            "block_size": shapes.block,
            "max_num_batched_tokens": shapes.chunk if chunked else shapes.context * shapes.slots,
            "enable_chunked_prefill": chunked,
            "enable_prefix_caching": setup.mode is Mode.PREFIX,
        }

    def room(self, setup: EngineSetup, prompt_length: int) -> int:
        """The most tokens that can follow a prompt of this length. Below 1, it does not fit."""
        return setup.shapes.context - prompt_length

    # The rest serves the built-in backends, and may change.

    _runs_by_default = True
    _forks_engines = False
    """Engines may be forked from a process that has imported vLLM with `_import_environment`."""
    _preload: Sequence[str] = ()
    _env_rendezvous = False
    """Workers meet at `MASTER_ADDR` and `MASTER_PORT`."""
    _caps_max_tokens = True
    """A `max_tokens` beyond the room is cut down. Otherwise the request is refused."""
    _min_p_last = False
    _start_timeout = 900.0
    _step_timeout = 180.0

    def _import_environment(self) -> Mapping[str, str]:
        return {}

    def _modes_for(self, kind: Kind) -> Sequence[Mode]:
        return self.modes if kind == "decoder" else self.modes[:1]

    def _mode_that_ran(self, facts: EngineFacts) -> Mode | None:
        if not facts.chunked_prefill:
            return None if facts.prefix_caching else Mode.CONTINUOUS
        return Mode.PREFIX if facts.prefix_caching else Mode.CHUNKED

    def _dtypes_for(self, kind: Kind, float32_weights: bool) -> Sequence[Dtype]:
        return self.dtypes

    def _shape_problem(self, setup: EngineSetup) -> str | None:
        return None

    def _probability_limit(self, quantized: bool) -> float | None:
        return None

    def _notices(self) -> Sequence[str]:
        return ()

    def _claim_devices(
        self, count: int, timeout: float, say: Callable[[str], None]
    ) -> contextlib.AbstractContextManager[Mapping[str, str]]:
        """Hold devices for one engine. Gives the variables that select them."""
        return contextlib.nullcontext({})
