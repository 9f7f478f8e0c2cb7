"""Drafts are judged by how far they were accepted, against the reference's drafter."""

import pytest

from tests import honest
from vllm_spyre_tests import Request
from vllm_spyre_tests._records import CERTAIN, Bounds, Query


def leads(reference, drafter, prompt, tokens, starts):
    query = Query(request=Request(prompt), tokens=tokens, drafter=drafter, drafts=starts)
    return reference.expect([query])[0].leads


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ([1, 2, 3, 4, 9, 1], (CERTAIN, CERTAIN, -CERTAIN)),
        ([7, 2, 8, 8, 1, 2, 3, 4, 5, 1], (CERTAIN, CERTAIN, CERTAIN)),  # the longest n-gram counts
        ([2, 3, 4, 6, 2, 3, 7, 6, 1], (CERTAIN, 0, -CERTAIN)),  # either place may be taken
        ([1, 1, 1], ()),
    ],
)
def test_what_ngrams_propose(tiny, prompt, expected):
    assert leads(tiny, "ngram", prompt, [2, 3, 4, 5], [1]) == {1: expected}


def drafted(reference, drafter, accept=lambda lead: lead > 0, length=3):
    """A right answer, in the steps that an engine takes if it accepts so."""
    plain = honest.transcript(reference, max_tokens=40)
    every = leads(reference, drafter, plain.requests[0].prompt, plain[0].tokens, range(1, 40))
    steps, drafts = [0], {}
    while (at := len(steps)) < 40:
        drafts[at] = len(draft := every[at][:length])
        taken = next((n for n, lead in enumerate(draft) if not accept(lead)), len(draft))
        steps += [steps[-1] + 1] * (taken + 1)
    return honest.spoiled(plain, token_steps=steps[:40], drafts=drafts)


def judged(reference, drafter, transcript):
    return honest.verdict(reference, transcript, claims=honest.FLOAT32.but(drafter=drafter))


@pytest.mark.parametrize("drafter", ["draft_model", "eagle"])
def test_a_right_drafter_passes_and_is_sometimes_wrong(tiny, drafter):
    transcript = drafted(tiny, drafter)
    assert honest.answers(judged(tiny, drafter, transcript))["drafts"] == "holds"
    assert 11 < len(set(transcript[0].token_steps)) < 40


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ({"accept": lambda _: False}, "draft.rejected"),
        ({"accept": lambda _: True}, "draft.accepted"),
        ({"length": 1}, "draft.missing"),
    ],
)
def test_a_wrong_one_fails_though_its_tokens_are_right(tiny, fault, code):
    result = judged(tiny, "draft_model", drafted(tiny, "draft_model", **fault))
    assert (result.codes, result.diagnosis.area) == ((code,), "drafter")


def test_drafts_near_the_limit_are_not_judged(tiny):
    transcript = drafted(tiny, "draft_model", accept=lambda _: False)
    context = len(transcript.requests[0].prompt) + 40
    bounds = Bounds(slots=1, tokens=64, context=context, block=32)
    found = judged(tiny, "draft_model", transcript.but(bounds=bounds)).failure.findings
    assert 25 < max(finding.position for finding in found) < 34
