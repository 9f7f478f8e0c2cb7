"""A right output passes, and each way of spoiling it gives its own kind of finding."""

import math

import pytest
from vllm_spyre_tests._judge.constraints import breach

from tests import honest
from tests.honest import FLOAT32, shifted, spoiled, verdict
from vllm_spyre_tests import Constraint, Request
from vllm_spyre_tests._data.cases import KnownFailure
from vllm_spyre_tests._data.expected import Noise
from vllm_spyre_tests._data.terms import Tolerance
from vllm_spyre_tests._data.transcripts import Breakdown
from vllm_spyre_tests._data.vectors import distance
from vllm_spyre_tests._judge.limits import limits_for


@pytest.fixture
def right(tiny):
    return honest.transcript(tiny)


def test_a_right_output_passes(tiny, right):
    result = verdict(tiny, right)
    assert (result.outcome, result.tokens_checked, result.limits.headline) == ("passed", 8, 1e-3)
    assert result.max_error < 1e-4


def _runner_up(output):
    return sorted(output.logprobs[-1], key=output.logprobs[-1].get)[-2]


SPOILS = {
    "runner-up token": ("token", lambda o: {"tokens": (*o.tokens[:-1], _runner_up(o))}),
    "short": ("length", lambda o: {"tokens": o.tokens[:-1], "logprobs": o.logprobs[:-1]}),
    "nothing": ("output", lambda o: {"tokens": (), "logprobs": ()}),
    "no logprobs": ("output", lambda o: {"logprobs": None}),
    "few logprobs": ("output", lambda o: {"logprobs": [{t: 0.0} for t in o.tokens]}),
    "nan": ("logprob", lambda o: {"logprobs": [dict.fromkeys(s, math.nan) for s in o.logprobs]}),
    "infinite": (
        "logprob",
        lambda o: {"logprobs": [dict.fromkeys(s, math.inf) for s in o.logprobs]},
    ),
    "unknown id": ("output", lambda o: {"tokens": (*o.tokens[:-1], 10**6)}),
    "reason": ("finish", lambda o: {"finish_reason": "stop"}),
    "unfinished": ("finish", lambda o: {"finish_reason": None}),
    "text": ("text", lambda o: {"text": " " + o.text}),
    "prompt": ("prompt", lambda o: {"prompt": o.prompt[1:]}),
    "refused": ("refusal", lambda o: {"refusal": "no"}),
    "usage": ("usage", lambda o: {"usage": (1, 8, 9)}),
    "after abort": ("output", lambda o: {"aborted": 3, "token_steps": range(8)}),
    "other request": ("output", lambda o: {"request": 1}),
}


@pytest.mark.parametrize("name", SPOILS)
def test_a_spoiled_output_fails(tiny, right, name):
    kind, changes = SPOILS[name]
    result = verdict(tiny, spoiled(right, **changes(right[0])))
    assert (result.outcome, result.findings[0]) == ("failed", kind)


def test_the_limit_is_sharp_and_the_message_names_the_token(tiny, right):
    assert verdict(tiny, shifted(right, -0.0008, position=5)).outcome == "passed"
    result = verdict(tiny, shifted(right, -0.0012, position=5), rerun="the command")
    for part in ("request 0, token 5", f"{right[0].tokens[5]} '", "limit 0.001", "text so far"):
        assert part in result.message
    assert result.message.endswith("rerun: the command")
    assert result.failure.diagnosis.area == "model arithmetic"


def test_a_top_five_with_right_values_and_wrong_members_fails(tiny):
    wide = honest.transcript(tiny, logprobs=12)
    steps = [dict([*step.items()][:1] + [*step.items()][8:]) for step in wide[0].logprobs]
    narrow = spoiled(wide, logprobs=steps).but(requests=[wide.requests[0].but(logprobs=5)])
    assert "the top 5 lack" in verdict(tiny, narrow).message


def test_tokens_are_judged_without_logprobs(tiny, right):
    bare = spoiled(right, logprobs=None).but(requests=[right.requests[0].but(logprobs=None)])
    assert verdict(tiny, bare).outcome == "passed"
    result = verdict(tiny, spoiled(bare, tokens=(*right[0].tokens[:-1], _runner_up(right[0]))))
    assert (result.findings[0], result.failure.diagnosis.area) == ("token", "cannot tell")


@pytest.mark.parametrize("stop", ["id", "text"])
def test_running_past_a_stop_fails(tiny, right, stop):
    letter = next(c for c in right[0].text[:-1] if c.isascii())
    given = {"stop_token_ids": [right[0].tokens[2]]} if stop == "id" else {"stop": [letter]}
    assert verdict(tiny, right.but(requests=[right.requests[0].but(**given)])).findings == (
        "length",
    )


def test_a_request_that_should_be_refused_must_be(tiny, right):
    asked = right.but(requests=[right.requests[0].but(refused=True)])
    assert verdict(tiny, asked).findings == ("refusal",)


def test_liveness_says_that_it_did_not_compare(tiny, right):
    lax = FLOAT32.but(liveness_only=True)
    result = verdict(tiny, shifted(right, -3), criteria=lax)
    assert (result.outcome, result.checked, result.tokens_checked) == ("passed", "liveness", 0)
    assert "not compared" in result.message
    short = spoiled(right, **SPOILS["short"][1](right[0]))
    assert verdict(tiny, short, criteria=lax).outcome == "failed"


def test_a_wrong_probe_is_a_leak(tiny, right):
    assert verdict(tiny, right, shifted(right, -1).but(role="probe")).findings == ("leak",)


def test_a_test_that_ran_nothing_does_not_pass(tiny):
    assert (verdict(tiny).outcome, verdict(tiny).checked) == ("skipped", "nothing")


KNOWN = KnownFailure(
    id="bug", plugin="p", reason="r", tests=["*"], findings=["logprob", "crash"], message="boom"
)


def test_a_known_failure_must_fail_in_its_own_way(tiny, right):
    def outcome(transcript, known=KNOWN):
        return verdict(tiny, transcript, known_failures=[known])

    assert outcome(shifted(right, -1)).outcome == "known_failure"
    assert (
        outcome(right.but(breakdown=Breakdown(kind="crash", cause="a boom"))).outcome
        == "known_failure"
    )
    assert outcome(right.but(breakdown=Breakdown(kind="crash", cause="other"))).outcome == "failed"
    assert outcome(spoiled(right, text="x")).outcome == "failed"
    assert outcome(right).outcome == "failed"
    assert 'retired_failures = ["bug"]' in outcome(right).message
    assert outcome(right, KNOWN.but(tests=[], sometimes=["*"])).outcome == "passed"


def test_a_known_failed_start_excuses_a_baseline_too(tiny, right):
    failed = right.but(
        breakdown=Breakdown(kind="start", cause="a boom"), role="baseline", outputs=()
    )
    result = verdict(tiny, failed, known_failures=[KNOWN.but(findings=["start"])])
    assert (result.outcome, result.checked) == ("known_failure", "nothing")


def test_a_known_failure_hides_nothing_else(tiny, right):
    known = {"known_failures": [KNOWN.but(findings=["token"])]}
    banned = right.but(requests=[right.requests[0].but(logit_bias={right[0].tokens[0]: -100})])
    assert verdict(tiny, banned, **known).outcome == "known_failure"
    for worse in (shifted(banned, -1, 4), spoiled(banned, text="x"), banned.but(role="baseline")):
        assert verdict(tiny, worse, **known).outcome == "failed"


def test_a_scenario_without_tokens_checks_nothing(tiny, right):
    aborted = spoiled(right, tokens=(), logprobs=None, text="", finish_reason=None, aborted=0)
    assert verdict(tiny, aborted).checked == "nothing"


def test_limits():
    def limits(kind="decoder", **fields):
        return limits_for(FLOAT32.but(**fields), kind, lambda _: Noise(largest=0.25, mean=0.05))

    assert limits(job_probability=0.5).headline == 1e-3
    assert limits(dtype="float16", backend_probability=0.08).probability == 0.08
    assert limits(dtype="float16", backend_probability=0.08, job_probability=0.2).probability == 0.2
    derived = limits(dtype="bfloat16")
    assert (derived.logprob, derived.mean_logprob) == pytest.approx((2.5, 0.3))
    assert limits(tolerance=Tolerance(logprob=0.5)).origin == "set by the user"
    assert limits(tolerance=Tolerance(logprob=0.5, pooling=0.1)).headline == 0.5
    assert limits("embedding", dtype="bfloat16").pooling == 1.0


def test_a_small_error_on_every_token_fails_on_the_mean(tiny):
    criteria = FLOAT32.but(tolerance=Tolerance(logprob=0.2, mean_logprob=0.01))
    right = honest.transcript(tiny, max_tokens=12)
    assert verdict(tiny, shifted(right, -0.15, position=3), criteria=criteria).outcome == "passed"
    assert "mean" in verdict(tiny, shifted(right, -0.15), criteria=criteria).message


def test_a_probability_limit(tiny, right):
    card = FLOAT32.but(dtype="float16", backend_probability=0.08)
    assert verdict(tiny, shifted(right, -0.05), criteria=card).outcome == "passed"
    assert verdict(tiny, shifted(right, 1.5), criteria=card).outcome == "failed"


def test_embeddings_differ_in_direction_or_norm():
    assert distance([3, 4], [3, 4]) == 0
    assert distance([6, 8], [3, 4]) == pytest.approx(1)
    assert distance([4, 3], [3, 4]) == pytest.approx(math.sqrt(0.08))
    assert distance([3], [3, 4]) == distance([math.nan, 1], [3, 4]) == math.inf


_SCHEMA = Constraint(
    json_schema={"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
)


@pytest.mark.parametrize(
    ("constraint", "text", "whole", "fine"),
    [
        (Constraint(choice=["yes"]), "yes", True, True),
        (Constraint(choice=["yes"]), "ye", True, False),
        (Constraint(choice=["yes"]), "ye", False, True),
        (Constraint(regex="a{3}"), "aaab", True, False),
        (Constraint(regex="a{3}"), "b", False, False),
        (_SCHEMA, '{"a": 1}', True, True),
        (_SCHEMA, "{}", True, False),
        (_SCHEMA, '{ "a" \n', False, True),
        (_SCHEMA, '{"a": "x", ', False, False),
        (_SCHEMA, "{ once upon", False, False),
        (_SCHEMA, '{"a": 1} and so on', False, False),
        (_SCHEMA, "Once upon", False, False),
    ],
)
def test_constraints(constraint, text, whole, fine):
    assert (breach(constraint, text, whole) is None) == fine


def test_an_invalid_request_is_an_error_of_the_test():
    with pytest.raises(ValueError, match="top_p"):
        Request([1], top_p=0)
