"""A prompt's logprobs are the model's, by the same measures as an answer's."""

from dataclasses import replace

from vllm_spyre_tests._judge.checks import arithmetic, top
from vllm_spyre_tests._judge.evidence import Evidence, Result


def check(evidence: Evidence) -> Result | None:
    as_answers = replace(evidence, answers=evidence.prompts, of_prompts=True)
    result = arithmetic.check(as_answers)
    if result and not result.findings:
        result.findings = (top.check(as_answers) or Result()).findings
    return result
