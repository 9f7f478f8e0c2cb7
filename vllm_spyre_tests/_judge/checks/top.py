"""The tokens that the engine lists as its likeliest are Hugging Face's too, near-ties aside."""

import math

from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Answer, Evidence, Result, TokenStep
from vllm_spyre_tests._records.expected import TOP
from vllm_spyre_tests._records.verdicts import Limits

_MIN_LISTED = 4
"""`_are_mostly_far_from_top` needs this many listed tokens, besides the generated ones."""


@check(codes=["logprob.top"], area="model arithmetic", noisy=True)
def top(evidence: Evidence) -> Result | None:
    result = Result(of_prompts=evidence.of_prompts)
    for answer in evidence.answers:
        if answer.request.constraint or not answer.top_count:
            continue
        steps = [step for step in answer.steps if step.reported]
        result.tokens += len(steps)
        wrong = next(
            (s for s in steps if _lacks_a_top_token(s, answer.top_count, evidence.limits)), None
        )
        if not wrong and not evidence.limits.logprob and _are_mostly_far_from_top(answer, steps):
            wrong = steps[0]
        if wrong:
            right = wrong.expected.top(5)
            listed = sorted(wrong.reported, key=wrong.reported.__getitem__, reverse=True)
            text = (
                f"the engine's top {answer.request.logprobs} lack one of the reference's. "
                f"Its ids start {listed[:5]}, and the reference's {right}"
            )
            text += evidence.explain(answer, wrong, right[0])
            result.fail(answer.output, "logprob.top", text, wrong.position)
    return result if result.tokens else None


def _lacks_a_top_token(step: TokenStep, count: int, limits: Limits) -> bool:
    """Compare the two top lists rank by rank, both by Hugging Face's logprobs.

    Two tokens may swap if they are within twice the limit, since each may be off by it.
    """
    right = step.expected.logprobs
    listed = sorted((right[token] for token in step.reported), reverse=True)
    for token, got in zip(step.expected.top(count), listed, strict=False):
        if right[token] - got > 2 * step.worst_logprob_bound:
            return True
        if limits.probability and math.exp(right[token]) - math.exp(got) > 2 * limits.probability:
            return True
    return False


def _are_mostly_far_from_top(answer: Answer, steps: list[TokenStep]) -> bool:
    """Return whether most of the engine's top tokens are outside Hugging Face's top 20.

    This is for a run with no limit on logprobs. One on probabilities misses wrong rare tokens.
    """
    near, count = [], answer.top_count
    for step in steps:
        top = step.expected.top(TOP)
        listed = sorted(step.reported, key=lambda token: -step.reported[token])[: min(count, 5)]
        near += [token in top for token in listed if token != step.token]
    return len(near) >= _MIN_LISTED and 2 * sum(near) < len(near)
