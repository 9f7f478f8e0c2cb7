"""vLLM's platform as installed: its own CPU or GPU backend, or another team's plugin."""

import contextlib
import importlib.util
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from packaging.version import Version

from vllm_spyre_tests import (
    Backend,
    Capability,
    Dtype,
    EngineSetup,
    Mode,
    Shapes,
    UsageError,
    installed_version,
)
from vllm_spyre_tests._backends import locks, platform
from vllm_spyre_tests._backends.spyre import spyre_plugin

_LITTLE_MEMORY = {"VLLM_CPU_KVCACHE_SPACE": "1"}
_ANY_CORE = {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
"""Otherwise engines that run side by side all bind to the same cores."""
_TRUE_FLOAT32 = {"TRITON_F32_DEFAULT": "ieee", "NVIDIA_TF32_OVERRIDE": "0"}
"""Otherwise a GPU's products keep 10 fraction bits."""
_CPU_WORKER = (
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.cpu_model_runner",
    "vllm.v1.attention.backends.cpu_attn",
    "vllm.model_executor.models.llama",
)
_MOST_MEMORY = 0.9
_IPEX = "intel_extension_for_pytorch"
_IMAGES_IN_V1 = 999
"""The most in one prompt, by default. V0 takes only one unless it is told otherwise."""
_OF_V0 = (Capability.SEEDED_REPLAY, Capability.ENCODER_DECODER)
_OF_V1 = (Capability.RAW_LOGPROBS, Capability.STRUCTURED_OUTPUT, Capability.QUANTIZED)


class Native(Backend):
    """Whatever platform vLLM picks, with vLLM's own scheduler."""

    dtypes: Sequence[Dtype] = ("float32", "bfloat16", "float16")
    capabilities: Collection[Capability] = (Capability.POOLING, Capability.SEEDS, *_OF_V1)
    """Without a platform here, what the server of `--base-url` is taken to have."""

    whole_blocks = False

    def __init__(self) -> None:
        self._why_not: str | None = None
        self._v0 = False
        if plugin := spyre_plugin():
            self._why_not = f"{plugin} replaces vLLM's own platform here"
        elif not importlib.util.find_spec("vllm"):
            self._why_not = "vllm is not installed"
        else:
            try:
                self._fit(platform.active())
            except UsageError as error:
                self._why_not = str(error)

    def _fit(self, found: platform.Platform) -> None:
        self._platform, on_cpu = found, found.hardware == "cpu"
        self.description = str(found)
        self.hardware, self.plugin, self.dtypes = found.hardware, found.distribution, found.dtypes
        self.forks_engines, self.costly_starts = on_cpu, not on_cpu
        block = min(found.blocks, default=self.shapes.block)
        self.shapes = Shapes(block=block, chunk=max(2 * block, 64), context=max(8 * block, 512))

        # On CPU, 0.9 has BART only in its V0 engine, which needs Intel's extension for chunks.
        version = Version(installed_version("vllm") or "0")
        self._v0 = on_cpu and Version("0.1") < version < Version("0.10")
        capabilities = [
            Capability.POOLING,
            Capability.PREEMPTION,
            *(_OF_V0 if self._v0 else _OF_V1),
        ]
        if found.hardware != "tpu":
            capabilities.append(Capability.SEEDS)
        if self._v0:
            self.modes, self.min_p_last = (Mode.CONTINUOUS,), True
        else:
            self.preload = _CPU_WORKER if on_cpu else ()
            capabilities.append(Capability.PROMPT_LOGPROBS)
            if found.has_lora:
                capabilities.append(Capability.LORA)
            if found.distribution == "vllm":  # a platform has no way to say that it speculates
                capabilities.append(Capability.SPECULATION)
        self.capabilities = capabilities

    def unavailable(self) -> str | None:
        return self._why_not

    def device_count(self) -> int:
        if self.hardware == "cpu":
            return max(2, len(os.sched_getaffinity(0)))  # two ranks can share a core
        return self._platform.devices

    def import_environment(self) -> Mapping[str, str]:
        variables = _TRUE_FLOAT32
        if self.hardware == "cpu":
            variables = _LITTLE_MEMORY | ({"VLLM_USE_V1": "0"} if self._v0 else _ANY_CORE)
        return {name: os.environ.get(name, value) for name, value in variables.items()}

    def environment(self, setup: EngineSetup) -> Mapping[str, str]:
        return self.import_environment()

    def engine_args(self, setup: EngineSetup) -> Mapping[str, Any]:
        arguments = dict(super().engine_args(setup))
        if self.hardware == "cpu":
            arguments["enforce_eager"] = True
        if self._v0:
            arguments["swap_space"] = 0
            if setup.multimodal:
                arguments["limit_mm_per_prompt"] = {"image": _IMAGES_IN_V1}
        return arguments

    def memory_args(self, need: int) -> Mapping[str, Any]:
        if self.hardware == "cpu" or not self._platform.memory:
            return {}
        return {"gpu_memory_utilization": round(min(need / self._platform.memory, _MOST_MEMORY), 3)}

    def missing_package(self, error: str) -> str | None:
        """On CPU, V0 leaves a model's experts to Intel's extension."""
        lacking = self._v0 and f"No module named '{_IPEX}'" in error
        return _IPEX if lacking and not installed_version(_IPEX) else None

    def tight_shapes(self, setup: EngineSetup) -> Mapping[str, Shapes]:
        """Room for one whole context, and hardly more."""
        block = setup.shapes.block
        return {"pool": self.shapes.but(block=block, pool=self.shapes.context // block + 2)}

    @contextlib.contextmanager
    def claim_devices(
        self, count: int, timeout: float, say: Callable[[str], None]
    ) -> Iterator[Mapping[str, str]]:
        if self.hardware == "cpu":
            yield {}
            return
        variable = self._platform.device_variable
        visible = os.environ.get(variable, "").replace(",", " ").split()
        indices = visible or [str(index) for index in range(self._platform.devices)]
        devices = [locks.Device(index, index.replace("/", "-")) for index in indices]
        with locks.claim(self.hardware, devices, count, timeout, say) as chosen:
            yield {variable: chosen}
