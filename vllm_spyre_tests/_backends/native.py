"""`native` tests the platform that vLLM picks: its CPU or GPU backend, or another team's plugin.

A platform often lists more than it runs. So the kit first passes the configurations of tiny engines
through the platform's checks, and plans only what comes back as it was asked for. `doctor` shows
the result, which is cached until a package, the plugin, one of its variables or a device changes.

- The dtype that the platform prefers runs in every mode, and the other dtypes only in the last
  mode. On vLLM's own CPU platform, float32 counts as preferred.
- LoRA and quantised weights run in the dtypes that support them. On a GPU that is never float32.
- A vendor's platform is tried with data parallelism, and with speculation, KV transfer and pipeline
  parallelism unless its checks refuse them.
- Seeds, prompt logprobs and structured output are left out if `validate_request` refuses them.
- If the platform refuses one of the kit's sizes, the kit tries others. If it changes one, the tests
  use the size that it chose.
- If the platform refuses a model, a feature or a size by name, those tests skip. Any error that is
  not a deliberate `raise` or `assert` fails them.

The kit is this lenient only about what it chose itself. If you name a dtype, a mode or a size and
the engine silently runs another, its tests fail. So do the tests of a model that you named or
configured, if the platform refuses it.

vLLM passes over a plugin that raises, that finds no device, or that `VLLM_PLUGINS` leaves out. The
kit then gives the cause and exits with 5. If you do want vLLM's own platform, set `VLLM_PLUGINS` to
the empty string.

On CPU, engines run with `enforce_eager` and 1 GiB of KV cache. On vLLM's own CPU platform, all but
one also run vLLM's helper functions uncompiled. On an accelerator engines run one at a
time, with the platform's graphs and without TF32, and hold their devices under file locks. An
accelerator's section of the configuration is `[hardware.gpu]`, or has the platform's name for its
device.
"""

# An engine on an accelerator gets 1.25 times the memory for its weights and a full KV cache, plus 4.5 GiB.

# Sizes start from the smallest block that the platform takes. Some tests start the user's model
# with vLLM's default sizes, or with their own. The platform may then refuse a size only if the
# child process saw it refuse vLLM's default for it. Engines on CPU are forked. Devices are selected
# by the platform's variable, or by both of ROCm's.
# Under async scheduling vLLM returns a token a step late, and the kit's transcript gives it the
# number of the step that scheduled it. The kit checks that `async_scheduling` in `engine_args` took
# effect, and leaves it out of engines with n-gram speculation, because vLLM refuses the two
# together.

import contextlib
import importlib.util
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from packaging.version import Version

from vllm_spyre_tests._backends import locks, platform, plugins
from vllm_spyre_tests._backends.base import Backend
from vllm_spyre_tests._backends.core import EngineSetup, ranks_on_cpu
from vllm_spyre_tests._backends.spyre import spyre_plugin
from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.packages import installed_version
from vllm_spyre_tests._base.terms import Capability, Dtype, Kind, Mode, Shapes
from vllm_spyre_tests._models import by_type

_SMALL_KV_CACHE = {"VLLM_CPU_KVCACHE_SPACE": "1"}
_NO_CORE_BINDING = {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
"""Without this, engines that run side by side all bind to the same cores."""
_TRUE_FLOAT32 = {"TRITON_F32_DEFAULT": "ieee", "NVIDIA_TF32_OVERRIDE": "0"}
"""These turn off TF32, in which a GPU's products keep only 10 fraction bits."""
_CPU_WORKER_MODULES = (
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.cpu_model_runner",
    "vllm.v1.attention.backends.cpu_attn",
    "vllm.model_executor.models.llama",
    "vllm.model_executor.layers.quantization.online.base",
    "vllm.model_executor.layers.quantization.fp_quant",
)
_PLAIN_CPU = "vllm.platforms.cpu.CpuPlatform"
_MAX_GPU_SHARE = 0.9
_GATED_DELTA_NETS = ("qwen3_next", "qwen3_5")
_IPEX = "intel_extension_for_pytorch"
_V1_MAX_IMAGES = 999
"""V1 takes this many images in a prompt by default. V0 takes one unless it is told otherwise."""
_V0_CAPABILITIES = (Capability.SEEDED_REPLAY, Capability.ENCODER_DECODER)
_V1_CAPABILITIES = (Capability.RAW_LOGPROBS, Capability.STRUCTURED_OUTPUT, Capability.QUANTIZED)
_UNANNOUNCED_CAPABILITIES = (
    *(Capability.SPECULATION, Capability.KV_TRANSFER),
    *(Capability.PIPELINE, Capability.DATA_PARALLEL, Capability.EXPERT_PARALLEL),
)
"""vLLM's own platforms have these features. Another platform has no way to say that it has them."""
_MAX_STARTS_ON_CPU = 40


def shapes_for(block: int) -> Shapes:
    return Shapes(block=block, chunk=max(2 * block, 64), context=max(8 * block, 512))


class Native(Backend):
    """The backend for whatever platform vLLM picks, with vLLM's own scheduler."""

    dtypes: Sequence[Dtype] = ("float32", "bfloat16", "float16")
    capabilities: Collection[Capability] = (Capability.POOLING, Capability.SEEDS, *_V1_CAPABILITIES)
    """If there is no platform here, the server of `--base-url` is taken to have these."""

    whole_blocks = False
    speedups = ("enforce_eager",)
    fits_itself = True  # the platform may change the sizes that the kit chose

    def __init__(self, found: platform.Platform | None = None) -> None:
        self._why_not: str | None = None
        self._v0 = False
        self._feature_dtypes: dict[Capability, Collection[Dtype]] = {}
        if found:
            self._fit(found)
        elif plugin := spyre_plugin():
            self._why_not = f"{plugin} replaces vLLM's own platform here"
        elif not importlib.util.find_spec("vllm"):
            self._why_not = "vllm is not installed"
        else:
            try:
                self._fit(platform.active())
            except UsageError as error:
                self._why_not = str(error)

    def _fit(self, found: platform.Platform) -> None:
        """Set this backend's members from what the child process found out about the platform."""
        self._platform, on_cpu = found, found.hardware == "cpu"
        self.description = str(found)
        self.hardware, self.plugin = found.hardware, found.distribution
        self.forks_engines, self.costly_starts = on_cpu, not on_cpu
        # Swapped dtypes and modes are silently replaced. Declined features are refused or ignored.
        self.modes, self.swapped, self.declined = found.modes, found.swapped, found.declined
        self.shapes, self.limited_sizes = found.shapes or self.shapes, found.limited_sizes
        # vLLM's own CPU kernels are at their fastest in float32, which is also judged most sharply.
        is_vllm_cpu = on_cpu and found.distribution == "vllm"
        self.dtypes = sorted(found.dtypes, key=lambda dtype: is_vllm_cpu and dtype != "float32")
        # A GPU's kernels for adapters and quantised weights refuse float32 only as they run.
        refused_late = {"float32"} if found.hardware == "gpu" else set()
        for feature, dtypes in found.feature_dtypes.items():
            self._feature_dtypes[feature] = set(dtypes) - refused_late

        # On CPU, vLLM 0.9 has BART only in its V0 engine, so the kit runs V0, and in continuous
        # mode, since V0's chunked prefill needs Intel's extension.
        version = Version(installed_version("vllm") or "0")
        self._v0 = on_cpu and Version("0.1") < version < Version("0.10")
        if self._v0:
            self.modes, self.min_p_last = (Mode.CONTINUOUS,), True
        elif on_cpu:
            self.preload = _CPU_WORKER_MODULES
        self.capabilities = [c for c in self._likely_capabilities() if c not in found.declined]
        if self.plugin != "vllm" and not self._v0:
            self.possible_capabilities = [
                c for c in _UNANNOUNCED_CAPABILITIES if self._feature_dtypes.get(c, True)
            ]

        # vLLM fell back to its own platform, so a pass would say nothing of the installed plugins.
        if found.unloaded_plugins and found.distribution == "vllm":
            causes = "; ".join(plugins.not_loaded(found.unloaded_plugins))
            self._why_not = f"{causes}. To test vLLM's own platform, set VLLM_PLUGINS to nothing"

    def _likely_capabilities(self) -> Iterator[Capability]:
        yield from (Capability.POOLING, Capability.PREEMPTION, Capability.SEEDS)
        if self._v0:
            yield from _V0_CAPABILITIES
            return
        yield from (*_V1_CAPABILITIES, Capability.PROMPT_LOGPROBS)
        # An offer is a feature, such as LoRA, whose method the platform has. It needs a dtype too.
        yield from (
            offer for offer in self._platform.offers if self._feature_dtypes.get(offer, True)
        )
        if self.plugin == "vllm":
            yield from _UNANNOUNCED_CAPABILITIES

    @property
    def max_starts(self) -> int | None:
        return super().max_starts or _MAX_STARTS_ON_CPU

    def unavailable(self) -> str | None:
        return self._why_not

    def device_count(self) -> int:
        return ranks_on_cpu() if self.hardware == "cpu" else self._platform.devices

    def modes_for(self, kind: Kind) -> Sequence[Mode]:
        return self.modes if kind == "decoder" else (Mode.CONTINUOUS,)

    def dtypes_of(self, architecture: str) -> Collection[Dtype] | None:
        if self.hardware == "cpu" and architecture.startswith(_GATED_DELTA_NETS):
            return ["bfloat16"]
        return ["float32", "bfloat16"] if architecture in by_type.not_in_float16() else None

    def modes_of(self, architecture: str) -> Collection[Mode] | None:
        """Without AMX, vLLM on CPU turns chunks and prefix caching off for latent attention."""
        latent = self.hardware == "cpu" and by_type.has_latent_attention(architecture)
        return [Mode.CONTINUOUS] if latent else None

    def runs_in(self, feature: Capability, dtype: Dtype) -> bool:
        """A feature that runs in no dtype is started all the same, to record its refusal."""
        return dtype in (self._feature_dtypes.get(feature) or [dtype])

    def notices(self) -> Sequence[str]:
        if (
            not self._why_not
            and installed_version("zentorch")
            and self._platform.name == _PLAIN_CPU
        ):
            return ["zentorch is installed, and its platform did not load, so it is not tested"]
        return ()

    def import_environment(self) -> Mapping[str, str]:
        variables = _TRUE_FLOAT32
        if self.hardware == "cpu":
            variables = _SMALL_KV_CACHE | ({"VLLM_USE_V1": "0"} if self._v0 else _NO_CORE_BINDING)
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
                arguments["limit_mm_per_prompt"] = {"image": _V1_MAX_IMAGES}
        return arguments

    def memory_args(self, need: int) -> Mapping[str, Any]:
        if self.hardware == "cpu" or not self._platform.memory:
            return {}
        return {
            "gpu_memory_utilization": round(min(need / self._platform.memory, _MAX_GPU_SHARE), 3)
        }

    def missing_package(self, error: str) -> str | None:
        """On CPU, V0 leaves a model's experts to Intel's extension, and V1 some layers to Triton."""
        if "module 'triton' has no" in error and not installed_version("triton"):
            return "triton"
        lacking = self._v0 and f"No module named '{_IPEX}'" in error
        return _IPEX if lacking and not installed_version(_IPEX) else None

    def tight_shapes(self, setup: EngineSetup) -> Mapping[str, Shapes]:
        """Return shapes whose KV cache holds one whole context, and hardly more."""
        block = setup.shapes.block
        shapes = self.shapes.but(chunk=setup.shapes.chunk) if setup.recurrent else self.shapes
        return {"pool": shapes.but(block=block, pool=self.shapes.context // block + 2)}

    def fits_tight_shapes(self, architecture: str) -> bool:
        """Each kind of layer takes blocks of its own, and latent attention has another block size."""
        return not (
            by_type.may_mix_kinds_of_attention(architecture)
            or by_type.has_latent_attention(architecture)
        )

    def claim_devices(
        self, count: int, timeout: float, say: Callable[[str], None]
    ) -> contextlib.AbstractContextManager[Mapping[str, str]]:
        if self.hardware == "cpu":
            return contextlib.nullcontext({})
        return self._claim(count, timeout, say)

    @contextlib.contextmanager
    def _claim(
        self, count: int, timeout: float, say: Callable[[str], None]
    ) -> Iterator[Mapping[str, str]]:
        """Lock devices.

        If the platform has no variable to select them, an engine takes the first `count`.
        """
        variables = self._platform.device_variables
        visible = next(filter(None, map(os.environ.get, variables)), "").replace(",", " ").split()
        indices = visible or [str(index) for index in range(self._platform.devices)]
        devices = [locks.Device(index, index.replace("/", "-")) for index in indices]
        offered = devices if variables else devices[:count]
        with locks.claim(self.hardware, offered, count, timeout, say) as chosen:
            yield dict.fromkeys(variables, chosen)
