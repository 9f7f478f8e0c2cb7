"""The engines that the default run keeps on an accelerator, where each start may take minutes.

There are at most 15, and the rest is slow. Eight are of `tiny-llama`: the three modes, the server,
the widest tensor parallelism, float32, LoRA and a scarce pool. The others are SmolLM2, FP8,
experts, images, an embedding model, a cross-encoder and a bare server.
"""

from vllm_spyre_tests._plan.spec import EngineSpec

_OF_THE_MAIN_MODEL = {
    *("", "continuous", "chunked", "server", "widest"),
    *("float32", "lora8", "tight_pool"),
}
_WITH_KERNELS_OF_THEIR_OWN = ("tiny-mixtral", "tiny-mistral3")
"""For experts and for images. Quantised weights have theirs too."""


def is_kept(spec: EngineSpec) -> bool:
    """With the default models, 15 are at most."""
    model, difference = spec.model, _difference(spec)
    if spec.setup.kind != "decoder":
        return model.tests == "all" and not difference
    if difference == "server bare":
        return model.bare_starts and not spec.setup.multimodal
    if model.tests == "all":
        return difference in _OF_THE_MAIN_MODEL
    special = spec.checkpoint.quantized or model.id in _WITH_KERNELS_OF_THEIR_OWN
    return not difference and (model.tests == "basic" or special)


def _difference(spec: EngineSpec) -> str:
    """From its model's offline engine, on one device, in the last mode and the first dtype."""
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
