"""Prompt logprobs: what the judge makes of them, and of a backend that lacks them."""

import pytest

from tests import honest
from vllm_spyre_tests import Capability, Request
from vllm_spyre_tests._records import Query

DECLARED = honest.FLOAT32.but(capabilities=[Capability.RAW_LOGPROBS, Capability.PROMPT_LOGPROBS])


@pytest.fixture
def right(tiny):
    """An answer whose prompt has its two likeliest logprobs, and its own."""
    plain = honest.transcript(tiny)
    prompt = plain.requests[0].prompt
    (expected,) = tiny.expect([Query(request=Request(prompt[:1]), tokens=prompt[1:])])
    steps = [
        {listed: step.logprobs[listed] for listed in (token, *step.top(2))}
        for token, step in zip(prompt[1:], expected.tokens, strict=True)
    ]
    return honest.spoiled(honest.asking(plain, prompt_logprobs=2), prompt_logprobs=[{}, *steps])


def test_a_prompts_logprobs_are_judged_token_by_token(tiny, right):
    verdict = honest.verdict(tiny, right, claims=DECLARED)
    assert (verdict.outcome, verdict.tokens_checked) == ("passed", 8 + 14)
    steps = list(right[0].prompt_logprobs)
    steps[5] = {token: value + 0.01 for token, value in steps[5].items()}
    verdict = honest.verdict(tiny, honest.spoiled(right, prompt_logprobs=steps), claims=DECLARED)
    assert "request 0, prompt token 5: the logprob" in verdict.message
    assert [c.name for c in verdict.checks if c.answer == "fails"] == ["prompt_logprobs"]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda steps: None, "missing"),
        (lambda steps: steps[1:], "do not start with an empty entry"),
        (lambda steps: steps[:-1], "logprobs for 13 of 14 tokens"),
        (lambda steps: [{}, *steps[2:], steps[1]], "missing from its own logprobs"),
    ],
)
def test_a_prompts_logprobs_must_be_whole(tiny, right, spoil, cause):
    wrong = honest.spoiled(right, prompt_logprobs=spoil(right[0].prompt_logprobs))
    verdict = honest.verdict(tiny, wrong, claims=DECLARED)
    assert verdict.outcome == "failed"
    assert cause in verdict.message


def test_a_prompts_logprobs_must_be_asked_for(tiny, right):
    assert "unasked" in honest.verdict(tiny, honest.asking(right, prompt_logprobs=None)).message


def test_an_undeclared_request_for_them_may_be_refused_and_is_not_ignored_in_silence(tiny):
    plain, feature = honest.transcript(tiny), {"prompt_logprobs": 2}
    ignoring = honest.verdict(tiny, honest.asking(plain, **feature))
    assert ignoring.inconclusive
    assert "ignored prompt_logprobs" in ignoring.message

    refusing = honest.with_a_refusal(plain, **feature)
    assert honest.verdict(tiny, refusing).outcome == "passed"
    declared = honest.FLOAT32.but(
        capabilities=[Capability.RAW_LOGPROBS, Capability.PROMPT_LOGPROBS]
    )
    assert honest.verdict(tiny, refusing, claims=declared).findings == ("refusal",)
