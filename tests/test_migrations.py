"""A known failure that was stored in format 1 excuses what it did, and no more."""

import pytest

from tests import honest
from tests.honest import asking, shifted, spoiled, verdict
from vllm_spyre_tests import Request
from vllm_spyre_tests._records import Crash


@pytest.fixture(scope="module")
def right(tiny):
    return honest.transcript(tiny)


KNOWN = {
    "id": "bug",
    "plugin": "p",
    "reason": "r",
    "tests": ["*"],
    "findings": ["logprob", "crash"],
    "message": "boom",
}


def test_a_known_failure_must_fail_in_its_own_way(tiny, right):
    def outcome(transcript, known=KNOWN):
        return verdict(tiny, transcript, known_failures=[known])

    assert outcome(shifted(right, -1)).outcome == "known_failure"
    assert outcome(right.but(crash=Crash(kind="crash", cause="a boom"))).outcome == "known_failure"
    assert outcome(right.but(crash=Crash(kind="crash", cause="other"))).outcome == "failed"
    assert outcome(spoiled(right, text="x")).outcome == "failed"
    assert outcome(right).outcome == "failed"
    assert 'retired_failures = ["bug"]' in outcome(right).message
    assert outcome(right, dict(KNOWN, tests=[], sometimes=["*"])).outcome == "passed"


def test_a_known_failed_start_excuses_a_baseline_too(tiny, right):
    failed = right.but(crash=Crash(kind="start", cause="a boom"), role="baseline", outputs=())
    result = verdict(tiny, failed, known_failures=[dict(KNOWN, findings=["start"])])
    assert (result.outcome, result.checked) == ("known_failure", "nothing")


@pytest.mark.parametrize("role", ["scenario", "baseline", "calibration", "probe"])
def test_a_failure_in_every_request_is_excused_anywhere_and_only_by_its_words(tiny, right, role):
    known = dict(KNOWN, findings=["text", "crash"], models=["m"], in_every_request=True)

    def outcome(transcript, **words):
        both = right, transcript.but(role=role)
        return verdict(tiny, *both, known_failures=[known | words]).outcome

    crashed = right.but(crash=Crash(kind="crash", cause="a boom"))
    assert outcome(crashed) == "known_failure"
    assert outcome(crashed, message="a bang") == "failed"
    assert outcome(spoiled(right, text="[IMG]"), symptom="[IMG") == "known_failure"
    assert outcome(spoiled(right, text="other"), symptom="[IMG") == "failed"


def test_a_known_failure_hides_nothing_else(tiny, right):
    known = {"known_failures": [dict(KNOWN, findings=["token"])]}
    banned = right.but(requests=[right.requests[0].but(logit_bias={right[0].tokens[0]: -100})])
    assert verdict(tiny, banned, **known).outcome == "known_failure"
    for worse in (shifted(banned, -1, 4), spoiled(banned, text="x"), banned.but(role="baseline")):
        assert verdict(tiny, worse, **known).outcome == "failed"


@pytest.mark.parametrize("cause", [{}, {"settings": ["logit_bias"]}, {"avoid": ["logit_bias"]}])
def test_a_known_failure_excuses_a_neighbour_only_for_what_its_cause_does(tiny, right, cause):
    known = {"known_failures": [dict(KNOWN, findings=["token"], **cause)]}
    plain, first = right.requests[0].but(max_tokens=1), right[0].tokens[0]
    biased = plain.but(logit_bias={first: -100})

    def outcome(place):
        both = honest.written(tiny, [plain, biased], lambda row, _: row.argsort()[-place])
        return verdict(tiny, both, **known).outcome

    assert outcome(2) == "known_failure"  # the plain request got its neighbour's bias
    assert outcome(3) == "failed"


def test_a_known_failure_of_seeds_excuses_no_greedy_neighbour(tiny, right):
    known = {"known_failures": [dict(KNOWN, findings=["token"], settings=["seed"])]}
    plain = right.requests[0].but(max_tokens=1)
    requests = [plain, plain.but(temperature=1.0, top_k=1, seed=1)]
    both = honest.written(tiny, requests, lambda row, _: row.argsort()[-2])
    assert verdict(tiny, both, **known).outcome == "failed"


def test_a_known_failure_hides_no_later_transcript(tiny, right):
    banned = asking(right, logit_bias={right[0].tokens[0]: -100})
    result = verdict(
        tiny, banned, shifted(right, -1), known_failures=[dict(KNOWN, findings=["token"])]
    )
    assert (result.outcome, result.findings) == ("failed", ("logprob",))


def test_a_known_crash_does_not_hide_the_wrong_tokens_before_it(tiny, right):
    known = {
        "id": "bug",
        "plugin": "p",
        "reason": "r",
        "tests": ["*"],
        "findings": ["crash"],
        "message": "boom",
    }

    def cut_short(transcript):
        unfinished = spoiled(asking(transcript, max_tokens=20), finish_reason=None)
        crashed = unfinished.but(crash=Crash(kind="crash", cause="a boom"))
        return verdict(tiny, crashed, known_failures=[known])

    assert cut_short(right).outcome == "known_failure"
    wrong = cut_short(shifted(right, -0.1, position=2))
    assert (wrong.outcome, wrong.findings) == ("failed", ("logprob",))


def test_a_known_failure_with_a_symptom_excuses_nothing_else(tiny):
    names = {"id": "nan", "plugin": "vllm", "reason": "NaN.", "tests": [], "findings": ["logprob"]}
    known = [dict(**names, symptom="NaN")]
    outcomes = [
        honest.verdict(
            tiny, honest.shifted(honest.transcript(tiny), by), known_failures=known
        ).outcome
        for by in (float("nan"), 0.5)
    ]
    assert outcomes == ["known_failure", "failed"]


def test_an_entry_that_names_no_setting_excuses_any_pick_of_a_test_without_settings(tiny):
    wrong = honest.written(tiny, [Request([1, 2])], lambda row, _: row.argsort()[-2])
    known = [dict(KNOWN, findings=["token"])]
    assert verdict(tiny, wrong, known_failures=known).outcome == "known_failure"
