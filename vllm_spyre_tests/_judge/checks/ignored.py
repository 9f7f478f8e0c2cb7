"""A request for what the backend does not declare is refused or served. If not, that is said."""

from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._judge.registry import check


@check()
def ignored(evidence: Evidence) -> Result | None:
    for answer in evidence.answers:
        asked = evidence.transcript.requests[answer.output.request]
        if asked.adapter and not answer.request.adapter:
            reason = "the engine ignored a LoRA adapter, and gave the base model's answer"
            return Result(reason=reason, ignored=(Capability.LORA,))
        if asked.adapter and Capability.LORA not in evidence.claims.capabilities:
            return Result(reason="the engine took an adapter: declare LORA to have that judged")
        if asked.prompt_logprobs is not None and answer.output.prompt_logprobs is None:
            reason = "the engine ignored prompt_logprobs"
            return Result(reason=reason, ignored=(Capability.PROMPT_LOGPROBS,))
    return None
