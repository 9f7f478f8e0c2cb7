"""If a request needs a capability that the backend does not declare, the engine may refuse it or
serve it.

If the engine ignores a LoRA adapter or `prompt_logprobs`, the check says so, and its answer is
"cannot tell".
"""

from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Evidence, Result, undeclared_weights
from vllm_spyre_tests._records.requests import CAPABILITY_OF


@check()
def ignored(evidence: Evidence) -> Result | None:
    for answer in evidence.answers:
        asked = evidence.transcript.requests[answer.output.request]
        for name in undeclared_weights(asked, evidence.claims):
            capability = CAPABILITY_OF[name]
            # `answer.request` has lost the field if the output matches the base model's.
            if getattr(answer.request, name):
                reason = (
                    f"the engine took the {name}: declare {capability.name} to have that judged"
                )
                return Result(reason=reason)
            reason = f"the engine ignored the {name}, and gave the base model's answer"
            return Result(reason=reason, ignored=(capability,))
        if asked.prompt_logprobs is not None and answer.output.prompt_logprobs is None:
            reason = "the engine ignored prompt_logprobs"
            return Result(reason=reason, ignored=(Capability.PROMPT_LOGPROBS,))
    return None
