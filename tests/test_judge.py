"""A right output passes, and each way of spoiling it gives its own kind of finding."""

import math

import pytest

from tests import honest
from tests.honest import FLOAT32, asking, shifted, spoiled, verdict
from vllm_spyre_tests import Output, Request, Tolerance, Transcript
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge import limits_for
from vllm_spyre_tests._models import locate
from vllm_spyre_tests._records import Rounding, distance
from vllm_spyre_tests._reference import Reference


@pytest.fixture
def right(tiny):
    return honest.transcript(tiny)


def test_a_right_output_passes(tiny, right):
    result = verdict(tiny, right)
    assert (result.outcome, result.tokens_checked, result.limits.headline) == ("passed", 8, 1e-3)
    assert result.max_error < 1e-4
    names = ["shape", "arithmetic", "top", "pick", "text", "ending"]
    assert [(c.name, c.answer, c.tokens) for c in result.checks] == [(n, "holds", 8) for n in names]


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
    "abort unasked": ("output", lambda o: {"aborted": 9, "finish_reason": None}),
    "rank": ("output", lambda o: {"ranks": [dict.fromkeys(step, 1) for step in o.logprobs]}),
    "named id": (
        "output",
        lambda o: {"labelled": [(t ^ 1, s[t]) for t, s in zip(o.tokens, o.logprobs, strict=True)]},
    ),
    "own logprob": ("output", lambda o: {"labelled": [(t, -0.5) for t in o.tokens]}),
    "fewer labels": ("output", lambda o: {"labelled": [(o.tokens[0], o.logprobs[0][o.tokens[0]])]}),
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
    assert result.diagnosis.area == "model arithmetic"


def test_a_top_five_with_right_values_and_wrong_members_fails(tiny):
    wide = honest.transcript(tiny, logprobs=12)
    steps = [dict([*step.items()][:1] + [*step.items()][8:]) for step in wide[0].logprobs]
    narrow = spoiled(wide, logprobs=steps).but(requests=[wide.requests[0].but(logprobs=5)])
    assert "the engine's top 5 lack" in verdict(tiny, narrow).message


def test_tokens_are_judged_without_logprobs(tiny, right):
    bare = spoiled(right, logprobs=None).but(requests=[right.requests[0].but(logprobs=None)])
    assert verdict(tiny, bare).outcome == "passed"
    result = verdict(tiny, spoiled(bare, tokens=(*right[0].tokens[:-1], _runner_up(right[0]))))
    assert (result.findings[0], result.diagnosis.area) == ("token", "cannot tell")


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


@pytest.mark.parametrize(
    ("how", "outcome"),
    [
        ({"refusal": "ValueError: too long"}, "passed"),
        ({"error": "OddError: x"}, "failed"),
        ({"refusal": "NameError: name 'x' is not defined"}, "failed"),
        ({"finish_reason": "error"}, "failed"),
        ({"finish_reason": "length"}, "passed"),
        ({"finish_reason": "length", "text": "hello"}, "failed"),
        ({"finish_reason": "stop"}, "failed"),
    ],
)
def test_not_every_exception_is_a_refusal(tiny, how, outcome):
    asked = Transcript(requests=[Request([1], refused=True)], outputs=[Output(request=0, **how)])
    assert verdict(tiny, asked).outcome == outcome


def test_tokens_after_an_abort_fail(tiny, right):
    late = spoiled(asking(right, aborted_at=3), aborted=3, token_steps=range(8))
    assert "kept coming" in verdict(tiny, late).message


def test_the_rank_of_a_token_outside_the_top_is_held_to_the_references(tiny):
    bare = honest.written(tiny, [Request([1, 2], logprobs=0)], honest.greedily)
    for rank, outcome in ((1, "passed"), (2, "failed"), (0, "failed")):
        ranks = [{token: rank} for token in bare[0].tokens]
        assert verdict(tiny, spoiled(bare, ranks=ranks)).outcome == outcome


def test_a_rank_that_only_follows_from_wrong_logprobs_is_no_finding_of_its_own(tiny):
    def first_takes_second(row):
        second, first = row.argsort()[-2:]
        row[first], row[second] = math.log(math.exp(row[first]) + math.exp(row[second])), -50
        return row

    wrong = honest.written(tiny, [Request([1, 2], logprobs=5)], honest.greedily, first_takes_second)
    ranks = [{token: n for n, token in enumerate(step, 1)} for step in wrong[0].logprobs]
    assert set(verdict(tiny, spoiled(wrong, ranks=ranks)).findings) == {"logprob"}


@pytest.mark.parametrize(
    ("counts", "answer"),
    [((90, 2), "holds"), ((90, 90), "fails"), ((3, 3), "cannot tell"), ((94, -98), "cannot tell")],
)
def test_a_server_must_stop_for_a_client_that_has_gone(tiny, right, counts, answer):
    left = spoiled(
        asking(right, aborted_at=8, max_tokens=99), aborted=8, finish_reason=None, abandoned=counts
    )
    result = verdict(tiny, left)
    assert (honest.answers(result)["disconnect"], result.inconclusive) == (
        answer,
        answer == "cannot tell",
    )


def test_liveness_says_that_it_did_not_compare(tiny, right):
    lax = FLOAT32.but(liveness_only=True)
    result = verdict(tiny, shifted(right, -3), claims=lax)
    assert (result.outcome, result.checked, result.tokens_checked) == ("passed", "liveness", 0)
    assert "not compared" in result.message
    short = spoiled(right, **SPOILS["short"][1](right[0]))
    assert verdict(tiny, short, claims=lax).outcome == "failed"


def test_a_wrong_probe_is_a_leak(tiny, right):
    assert verdict(tiny, right, shifted(right, -1).but(role="probe")).findings == ("leak",)


def test_a_case_without_its_scenario_does_not_pass(tiny, right):
    assert verdict(tiny, right.but(role="probe")).outcome == "failed"
    result = verdict(tiny, right.but(role="baseline"), right.but(role="probe"))
    assert (result.outcome, result.inconclusive) == ("skipped", True)


def test_inconclusive_hides_no_failure(tiny, right):
    assert verdict(tiny, right, inconclusive="why").message == "inconclusive: why"
    assert verdict(tiny, shifted(right, -1), inconclusive="why").outcome == "failed"


def test_a_test_that_ran_nothing_does_not_pass(tiny):
    assert (verdict(tiny).outcome, verdict(tiny).checked) == ("skipped", "nothing")


def test_a_scenario_without_tokens_checks_nothing(tiny, right):
    aborted = spoiled(right, tokens=(), logprobs=None, text="", finish_reason=None, aborted=0)
    result = verdict(tiny, asking(aborted, aborted_at=0))
    assert (result.checked, result.outcome, result.inconclusive) == ("nothing", "skipped", True)


def test_limits():
    def limits(kind="decoder", ratio=None, **fields):
        return limits_for(FLOAT32.but(**fields), kind, lambda _: Rounding(spread=0.01), ratio)

    assert limits(job_probability=0.5).headline == 1e-3
    card = {"dtype": "float16", "precision": "dlfloat16", "backend_probability": 0.08}
    assert limits(**card).logprob == limits(dtype="float16", precision="dlfloat16").logprob
    by_the_job = limits(**card, job_probability=0.2)
    assert (by_the_job.greedy_probability, by_the_job.logprob) == (0.2, limits(**card).logprob)
    assert limits(tolerance=Tolerance(logprob=0.5)).origin == "set by the user"
    assert limits(dtype="bfloat16", tolerance=Tolerance(logprob=0.5, pooling=0.1)).headline == 0.5
    assert "set by the user" in limits(precision="bfloat16", precision_by_user=True).origin

    usual = limits(dtype="bfloat16", ratio=1).logprob
    assert limits(dtype="bfloat16", ratio=2).logprob == pytest.approx(2 * usual)
    assert limits(dtype="bfloat16", ratio=50).logprob == limits(dtype="bfloat16", ratio=9).logprob
    noisy = limits(**card, ratio=50)
    assert (noisy.logprob, noisy.greedy_probability) == pytest.approx((4 * usual, 0.08))
    accepted = limits(**card, ratio=50, tolerance=Tolerance(noise=60))
    assert accepted.logprob == pytest.approx(50 * usual)


def test_a_changed_limit_asks_the_reference_nothing_new(tiny):
    requests = [Request([1, 2], temperature=1.0, top_p=0.9, max_tokens=3)]
    drawn = honest.written(tiny, requests, honest.greedily)
    assert verdict(tiny, drawn).outcome == "passed"

    def unreachable(*_):
        raise AssertionError("the reference was asked")

    folder = locate.on_disk("tiny-llama", None, None)
    cut_off = Reference(tiny.weights, folder, unreachable, unreachable, FEATURES)
    looser = FLOAT32.but(tolerance=Tolerance(logprob=0.02))
    assert verdict(cut_off, drawn, claims=looser).outcome == "passed"


def test_a_small_error_on_every_token_fails_on_the_mean(tiny):
    claims = FLOAT32.but(tolerance=Tolerance(logprob=0.2, mean_logprob=0.01))
    right = honest.transcript(tiny, max_tokens=12)
    assert verdict(tiny, shifted(right, -0.15, position=3), claims=claims).outcome == "passed"
    assert "mean" in verdict(tiny, shifted(right, -0.15), claims=claims).message


def test_a_probability_limit(tiny, right):
    card = FLOAT32.but(dtype="float16", tolerance=Tolerance(probability=0.08))
    assert verdict(tiny, shifted(right, -0.05), claims=card).outcome == "passed"
    assert verdict(tiny, shifted(right, 1.5), claims=card).outcome == "failed"


@pytest.mark.parametrize("values", ["right", "invented"])
def test_a_top_five_of_junk_fails_under_a_probability_limit(tiny, values):
    wide = honest.transcript(tiny, logprobs=200)
    steps = [dict([*step.items()][:1] + [*step.items()][-4:]) for step in wide[0].logprobs]
    if values == "invented":
        steps = [{t: v if n == 0 else -5.0 for n, (t, v) in enumerate(s.items())} for s in steps]
    junk = asking(spoiled(wide, logprobs=steps), logprobs=5)
    for given in ({"backend_probability": 0.08}, {"tolerance": Tolerance(probability=0.3)}):
        result = verdict(tiny, junk, claims=FLOAT32.but(dtype="float16", **given))
        assert honest.answers(result)["top"] == "fails"


def test_embeddings_differ_in_direction_or_norm():
    assert distance([3, 4], [3, 4]) == 0
    assert distance([6, 8], [3, 4]) == pytest.approx(1)
    assert distance([4, 3], [3, 4]) == pytest.approx(math.sqrt(0.08))
    assert distance([3], [3, 4]) == distance([math.nan, 1], [3, 4]) == math.inf


def test_an_invalid_request_is_an_error_of_the_test():
    with pytest.raises(ValueError, match="top_p"):
        Request([1], top_p=0)
