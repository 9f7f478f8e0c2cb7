"""`prompt_logprobs`: the logprobs of a prompt's own tokens."""

from dataclasses import replace
from typing import Any

from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._features.base import Feature, RandomRequest
from vllm_spyre_tests._judge.checks.arithmetic import arithmetic
from vllm_spyre_tests._judge.checks.top import top
from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Evidence, Result


@check(codes=["logprob.prompt"], area="model arithmetic", noisy=True)
def prompt_logprobs(evidence: Evidence) -> Result | None:
    """A prompt's logprobs are the model's, by the same measures as an answer's."""
    # Treat each prompt as an answer, and reuse the checks of logprob values and of the top tokens.
    as_answers = replace(evidence, answers=evidence.prompts, of_prompts=True)
    result = arithmetic(as_answers)
    if result and not result.findings:
        result.findings = (top(as_answers) or Result()).findings
    return result


class PromptLogprobs(Feature):
    """A request may ask for the top logprobs at each token of its prompt."""

    checks = (prompt_logprobs,)

    def random_fields(self, request: RandomRequest) -> dict[str, Any]:
        """Give a tenth of the fuzzer's requests `prompt_logprobs`, of 0 or the usual number."""
        spec, random = request.spec, request.random
        if Capability.PROMPT_LOGPROBS in spec.capabilities and random.random() < 0.1:
            return {"prompt_logprobs": random.choice([0, spec.logprobs])}
        return {}
