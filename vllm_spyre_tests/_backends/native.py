"""vLLM's platform as installed: its own CPU or GPU backend, or another team's plugin."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from packaging.version import Version

from vllm_spyre_tests import Backend, Capability, EngineSetup, Mode, Shapes, installed_version
from vllm_spyre_tests._backends.spyre import spyre_plugin


class Native(Backend):
    """Whatever platform vLLM picks, with vLLM's own scheduler."""

    dtypes = ("float32", "bfloat16")
    optional_dtypes = ("float16",)

    def __init__(self) -> None:
        version = Version(installed_version("vllm") or "0")
        self._gpus = 0 if version.local == "cpu" else _count_gpus()
        self.hardware = "gpu" if self._gpus else "cpu"
        self.forks_engines = not self._gpus
        # On CPU, 0.9 has BART only in its V0 engine, which needs Intel's extension for chunks.
        self._v0 = not self._gpus and Version("0.1") < version < Version("0.10")
        if self._v0:
            self.modes = (Mode.CONTINUOUS,)
            self.min_p_last = True
            self.capabilities = (
                Capability.SEEDED_REPLAY,
                Capability.ENCODER_DECODER,
                Capability.POOLING,
            )
        else:
            self.capabilities = (
                Capability.RAW_LOGPROBS,
                Capability.STRUCTURED_OUTPUT,
                Capability.POOLING,
                Capability.QUANTIZED,
            )

    def unavailable(self) -> str | None:
        if plugin := spyre_plugin():
            return f"{plugin} replaces vLLM's own platform here"
        return super().unavailable()

    def device_count(self) -> int:
        return self._gpus or max(2, len(os.sched_getaffinity(0)))

    def environment(self, setup: EngineSetup) -> Mapping[str, str]:
        return self.import_environment()

    def engine_args(self, setup: EngineSetup) -> Mapping[str, Any]:
        arguments = dict(super().engine_args(setup))
        if not self._gpus:
            arguments["enforce_eager"] = True
        if self._v0:
            arguments["swap_space"] = 0
        return arguments

    def tight_shapes(self, setup: EngineSetup) -> Mapping[str, Shapes]:
        """Room for one whole context, and hardly more."""
        block = setup.shapes.block
        return {"pool": self.shapes.but(block=block, pool=self.shapes.context // block + 2)}

    def import_environment(self) -> Mapping[str, str]:
        variables = {"VLLM_USE_V1": "0"} if self._v0 else {}
        if not self._gpus:
            variables["VLLM_CPU_KVCACHE_SPACE"] = os.environ.get("VLLM_CPU_KVCACHE_SPACE", "1")
        return variables


def _count_gpus() -> int:
    count = len(list(Path("/dev").glob("nvidia[0-9]*")))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return count if visible is None else min(count, len(visible.replace(",", " ").split()))
