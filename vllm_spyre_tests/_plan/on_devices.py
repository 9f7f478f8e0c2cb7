"""The default run keeps only a few engines on an accelerator, where each start may take minutes.

It keeps at most 15, and the tests of the rest are marked `slow`. Eight run `tiny-llama`: the three
modes of batching, the server, the widest tensor parallelism, float32, LoRA and a small KV cache.
The others are SmolLM2, FP8, experts, images, an embedding model, a cross-encoder and a server that
is given no sizes.
"""

from vllm_spyre_tests._plan.spec import EngineSpec

_KEPT_VARIANTS_OF_THE_MAIN_MODEL = {
    *("", "continuous", "chunked", "server", "widest"),
    *("float32", "lora8", "tight_pool"),
}
_MODELS_WITH_SPECIAL_KERNELS = ("tiny-mixtral", "tiny-mistral3")
"""These models reach the kernels for experts and for images.

Quantised weights have their own too.
"""


def is_kept(spec: EngineSpec) -> bool:
    """Say whether the default run starts this engine on an accelerator.

    `model.tests` names the tests that a model gets: "all" for the main model of each kind, and
    "basic" for SmolLM2. `model.bare_starts` says that it is also started with no sizes.
    """
    model, difference = spec.model, _variant_label(spec)
    if spec.setup.kind != "decoder":
        return model.tests == "all" and not difference
    if difference == "server bare":
        return model.bare_starts and not spec.setup.multimodal
    if model.tests == "all":
        return difference in _KEPT_VARIANTS_OF_THE_MAIN_MODEL
    special = spec.checkpoint.quantized or model.id in _MODELS_WITH_SPECIAL_KERNELS
    return not difference and (model.tests == "basic" or special)


def _variant_label(spec: EngineSpec) -> str:
    """Name what sets this engine apart from its model's plainest one.

    The plainest engine is offline, on one device, in the backend's first dtype, and in the fullest
    mode (usually prefix caching). `options.label` names what a test changed: "bare" is a start with
    no sizes, and "tight_pool" a small KV cache.
    """
    setup, devices = spec.setup, spec.backend.device_count()
    largest = max((size for size in spec.axes.tensor_parallel_sizes if size <= devices), default=0)
    parts = [
        not spec.in_last_mode and setup.mode,
        spec.in_extra_dtype and setup.dtype not in spec.dtypes[:1] and setup.dtype,
        not spec.is_least_parallel
        and ("widest" if setup.tensor_parallel == largest else "parallel"),
        spec.server and "server",
        spec.options.label,
    ]
    return " ".join(part for part in parts if part)
