"""A prompt's logprobs are the model's, by the same measures as an answer's."""

from dataclasses import replace

from vllm_spyre_tests._data.verdicts import Finding
from vllm_spyre_tests._judge.checks import arithmetic, top
from vllm_spyre_tests._judge.evidence import Evidence, Result


def check(evidence: Evidence) -> Result | None:
    as_answers = replace(evidence, answers=evidence.prompts)
    result = arithmetic.check(as_answers)
    if result:
        findings = result.findings or (top.check(as_answers) or Result()).findings
        result.findings = [_about_the_prompt(finding) for finding in findings]
    return result


def _about_the_prompt(finding: Finding) -> Finding:
    text = finding.message.partition("\n")[0]
    if finding.position is None:
        return finding.but(message=f"in the prompts' logprobs, {text}")
    where = f"request {finding.request}, prompt token {finding.position + 1}"
    return finding.but(message=f"{where}: {text.partition(': ')[2]}", position=None)
