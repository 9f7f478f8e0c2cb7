"""Some reasons to skip a test are known only once its model's files are on this machine."""

import math
import os
import shutil

from vllm_spyre_tests._base.terms import Mode
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._models import contents, locate, miniature
from vllm_spyre_tests._plan.selection import Test
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._processes import machine

_VLLM_DEFAULT_SLOTS = 256
"""vLLM uses this `max_num_seqs` for an engine that sets none."""


def why_unusable(spec: EngineSpec) -> str | None:
    """Generate the model if need be. Return why the kit could not, or None."""
    locate.make([(spec.planned.model.id, spec.planned.model.revision)], spec.settings.model_dir)
    cause = spec.why_model_is_unusable
    return cause and f"the kit could not make this model: {cause}"


def why_skip(test: Test, spec: EngineSpec, judged: bool) -> str | None:
    """Say why the test does not suit the model. `judged` is false under `--record-only`."""
    if judged and "multimodal" in test.marks and not contents.processor_files(spec.folder):
        return "the reference needs Hugging Face's processor for images, and the model has none"
    for feature in FEATURES if judged else ():
        if reason := feature.why_unjudgeable(spec):
            return reason
    compiler = os.environ.get("CXX", "g++")
    if spec.options.no_speedups and spec.backend.hardware == "cpu" and not shutil.which(compiler):
        return f"torch needs a C++ compiler to compile for the CPU, and {compiler} is not installed"
    config, ranks = contents.text_config(spec.folder), spec.setup.tensor_parallel
    if (heads := config.get("num_attention_heads", ranks)) % ranks:
        return f"the model's {heads} attention heads do not divide among {ranks} workers"
    needs_experts = spec.options.parallel == "expert" or "vllm_experts" in test.marks
    if needs_experts and not miniature.has_experts(config):
        return "the model has no experts"
    # `label` is empty unless the test varies the planned engine. A bare engine is started without
    # `max_model_len` and the other sizes, unless `engine_args` has them.
    context_limit = contents.context_limit(spec.folder) if spec.options.label else None
    if spec.setup.bare and spec.engine_args.get("max_model_len", 0) <= (context_limit or math.inf):
        return _why_too_large(spec, context_limit or 0)
    return (
        f"the model takes only {context_limit} tokens"
        if context_limit and (spec.setup.bare or spec.longest_prompt() > context_limit)
        else None
    )


def _why_too_large(spec: EngineSpec, context: int) -> str | None:
    """Say why a bare start might not fit in this machine's memory, or return None.

    On CPU, a plugin that keeps a whole context for each slot could take the machine down. So could
    a plugin without chunked prefill, whose attention holds the scores of a whole context at once.
    """
    if spec.backend.hardware != "cpu" or spec.setup.kind != "decoder":
        return None
    context = spec.engine_args.get("max_model_len", context)
    slots = spec.engine_args.get("max_num_seqs", _VLLM_DEFAULT_SLOTS)
    needs = {"its cache": contents.float32_cache_size(spec.folder, context * slots)}
    # `fits_itself` means that the platform may change the sizes, as on the backend `native`.
    if spec.setup.mode is Mode.CONTINUOUS and not spec.backend.fits_itself:
        heads = contents.text_config(spec.folder).get("num_attention_heads", 1)
        needs["one prefill"] = 4 * context**2 * (2 * heads + 1)  # float32 scores, softmax and mask
    what, need = max(needs.items(), key=lambda pair: pair[1])
    if need < machine.free_memory():
        return None
    return f"with no sizes, {what} may take {need / 1e9:.0f} GB, which is more than is free"
