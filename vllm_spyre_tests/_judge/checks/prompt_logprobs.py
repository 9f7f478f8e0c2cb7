"""A prompt's logprobs are the model's, by the same measures as an answer's."""

from dataclasses import replace

from vllm_spyre_tests._judge.checks.arithmetic import arithmetic
from vllm_spyre_tests._judge.checks.top import top
from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._judge.registry import check


@check(codes=["logprob.prompt"], area="model arithmetic", noisy=True)
def prompt_logprobs(evidence: Evidence) -> Result | None:
    as_answers = replace(evidence, answers=evidence.prompts, of_prompts=True)
    result = arithmetic(as_answers)
    if result and not result.findings:
        result.findings = (top(as_answers) or Result()).findings
    return result
