"""Some reasons to skip a test are known only once its model's files are on this machine."""

import math

from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._models import contents, locate, miniature
from vllm_spyre_tests._plan import starts
from vllm_spyre_tests._plan.selection import Test
from vllm_spyre_tests._plan.spec import EngineSpec


def why_unusable(spec: EngineSpec) -> str | None:
    """Generate the model if need be. Return why the kit could not, or None."""
    locate.make([spec.model.id], spec.settings.model_dir)
    cause = spec.why_model_is_unusable
    return cause and f"the kit could not make this model: {cause}"


def why_skip(test: Test, spec: EngineSpec, judged: bool) -> str | None:
    """Say why the test does not suit the model. `judged` is false under `--record-only`."""
    if judged and "multimodal" in test.marks and not contents.processor_files(spec.folder):
        return "the reference needs Hugging Face's processor for images, and the model has none"
    for feature in FEATURES if judged else ():
        if reason := feature.why_unjudgeable(spec):
            return reason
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
        return starts.why_too_large(spec, context_limit or 0)
    return (
        f"the model takes only {context_limit} tokens"
        if context_limit and (spec.setup.bare or spec.longest_prompt() > context_limit)
        else None
    )
