"""A backend tells the kit how to run one plugin on one kind of device. Each needs these members."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm_spyre_tests._base.packages import installed_version
from vllm_spyre_tests._base.terms import Capability, Dtype, Kind, Mode, Shapes


@dataclass(frozen=True, kw_only=True)
class EngineSetup:
    """The engine that a backend is asked to configure."""

    mode: Mode
    """How the engine must batch requests."""
    shapes: Shapes
    """The engine's sizes, such as `max_num_seqs` and `max_model_len`."""
    dtype: Dtype
    """The dtype to start the engine with, which is one of the backend's `dtypes`."""
    kind: Kind = "decoder"
    """The kind of model that the engine runs."""
    tensor_parallel: int = 1
    """vLLM's `tensor_parallel_size`."""
    multimodal: bool = False
    """True if the model takes images."""
    recurrent: bool = False
    """True if the model has layers that keep a recurrent state, as Mamba's do."""
    bare: bool = False
    """True if the engine must choose its own sizes, in place of `shapes`.

    The kit then passes no argument for a size, and the backend must set no variable for one.
    """

    @property
    def chunks_prefill(self) -> bool:
        """True in chunked mode, and in prefix mode, which builds on it."""
        return self.mode in (Mode.CHUNKED, Mode.PREFIX)


SIZE_ARGUMENTS = {
    "slots": "max_num_seqs",
    "context": "max_model_len",
    "block": "block_size",
    "chunk": "max_num_batched_tokens",
}
"""This maps each of the shapes (an engine's sizes) to the argument of `vllm.LLM` that sets it."""


def ranks_on_cpu() -> int:
    return max(2, len(os.sched_getaffinity(0)))  # two ranks can share a core


class Core:
    """Every backend needs these members, and many need no others."""

    name: str = ""
    """The kit sets this to the name of the backend's entry point."""
    plugin: str = "vllm"
    """The distribution under test, which known failures refer to."""
    hardware: str = "cpu"
    """The `[hardware.NAME]` section of the configuration that applies."""
    modes: Sequence[Mode] = (Mode.CONTINUOUS, Mode.CHUNKED, Mode.PREFIX)
    """The ways in which the backend's engines batch requests."""
    dtypes: Sequence[Dtype] = ("float32",)
    """The dtypes that the backend computes in. Each is tested, with its own tolerances."""
    capabilities: Collection[Capability] = (Capability.RAW_LOGPROBS, Capability.SEEDS)
    """What the backend's engines can do. A test that requires anything else skips."""
    shapes: Shapes = Shapes(block=16, chunk=64)
    """The default sizes of the backend's engines."""

    def unavailable(self) -> str | None:
        """Say why the backend cannot run on this machine, or return None if it can."""
        missing = [name for name in ("vllm", self.plugin) if not installed_version(name)]
        return f"{missing[0]} is not installed" if missing else None

    def environment(self, setup: EngineSetup) -> Mapping[str, str]:
        """Return variables for the engine's process, on top of the inherited ones."""
        return {}

    def engine_args(self, setup: EngineSetup) -> Mapping[str, Any]:
        """Return keyword arguments for `vllm.LLM`. The server gets them as flags."""
        chunked = setup.chunks_prefill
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
