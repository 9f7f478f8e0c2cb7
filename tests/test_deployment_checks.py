"""The checks of deployments, control calls and resources, on transcripts that are made to order."""

import pytest

from tests import honest
from vllm_spyre_tests._models import contents, locate, variants
from vllm_spyre_tests._records import Bounds, CallOutcome, Counts, Round
from vllm_spyre_tests._vllm import tracebacks

_HOST = "host memory"


@pytest.fixture(scope="module")
def right(tiny):
    return honest.transcript(tiny)


def states(verdict):
    return {name: use.state for use in verdict.uses for name in use.features}


@pytest.mark.parametrize(
    ("call", "codes", "row"),
    [
        ({"name": "reload_weights", "effect": True}, (), "works"),
        ({"name": "reload_weights", "effect": False}, ("control.ignored",), "fails"),
        ({"name": "reload_weights", "error": "Method 'x' is not implemented."}, (), "refused"),
        ({"name": "reload_weights", "error": "KeyError: 'lm_head'"}, ("control.error",), "fails"),
        ({"name": "sleep", "error": "not supported", "effect": True}, ("control.asleep",), "fails"),
        ({"name": "sleep", "effect": False}, (), "ignored"),
        ({"name": "reset_prefix_cache", "effect": False}, ("control.ignored",), "fails"),
    ],
)
def test_a_call_works_or_is_refused_clearly(tiny, right, call, codes, row):
    asked = honest.asking(right, calls=[call["name"]]).but(calls=[CallOutcome(request=0, **call)])
    verdict = honest.verdict(tiny, asked)
    assert (verdict.codes, states(verdict)[call["name"]]) == (codes, row)
    assert verdict.inconclusive == (row == "ignored")


def test_a_hit_after_a_reset_fails(tiny, right):
    call = CallOutcome(name="reset_prefix_cache", request=0, effect=True)
    hit = honest.spoiled(right, cached_tokens=4).but(calls=[call])
    assert honest.verdict(tiny, hit).codes == ("control.ignored",)


@pytest.mark.parametrize(
    ("megabytes", "outcome"),
    [
        ([9, 10, 11, 12, 13, 14], "failed"),
        ([1, 9, 10, 11, 11, 12], "passed"),
        ([9, 9, 9, 9, 50, 50], "passed"),
        ([9, 10, 11], "skipped"),
    ],
)
def test_memory_leaks_only_if_every_round_adds_to_it(tiny, right, megabytes, outcome):
    rounds = [Round(memory={_HOST: n * 2**20}) for n in megabytes]
    measured = honest.asking(right, measure="memory").but(rounds=rounds)
    assert honest.verdict(tiny, measured).outcome == outcome


def test_memory_that_cannot_be_read_is_no_pass(tiny, right):
    blind = honest.asking(right, measure="memory").but(rounds=[Round(memory={"threads": 3})] * 7)
    assert honest.verdict(tiny, blind).inconclusive


def test_memory_is_held_to_what_was_given(tiny, right):
    over = Round(memory={_HOST: 1, "device memory": 11}, given={"device memory": 10})
    verdict = honest.verdict(tiny, honest.asking(right, measure="memory").but(rounds=[over] * 7))
    assert (verdict.codes, states(verdict)) == (("memory.limit",), {"resources": "fails"})


@pytest.mark.parametrize(
    ("first", "second", "outcome"),
    [
        ([0.02, 3.0], [0.02, 0.02], "failed"),
        ([0.02, 0.02], [3.0, 0.02], "failed"),
        ([0.3, 0.02], [0.0, 0.02], "passed"),
        ([9.0, 0.02], [2.0, 0.02], "passed"),
        ([3.0], [0.02, 0.02], "skipped"),
        ([], [], "skipped"),
    ],
)
def test_a_step_is_held_to_its_like(tiny, right, first, second, outcome):
    rounds = [Round(seconds=first), Round(seconds=second)]
    measured = honest.asking(right, measure="work").but(rounds=rounds)
    assert honest.verdict(tiny, measured).outcome == outcome


@pytest.mark.parametrize(
    ("loaded", "outcome"), [({0: 8}, "passed"), ({}, "failed"), (None, "skipped")]
)
def test_a_transfer_that_fell_back_is_no_pass(tiny, right, loaded, outcome):
    bounds = Bounds(slots=1, tokens=64, context=64, block=4)
    handed = honest.asking(right, prefilled=len(right[0].prompt)).but(bounds=bounds, loaded=loaded)
    verdict = honest.verdict(tiny, handed)
    assert verdict.outcome == outcome
    assert (states(verdict).get("kv_transfer") == "works") == (outcome == "passed")


@pytest.mark.parametrize(
    ("by_rank", "answer"), [({0: 0, 1: 8}, "holds"), ({0: 8, 1: 0}, "fails"), ({}, "cannot tell")]
)
def test_a_request_is_served_by_its_rank(tiny, right, by_rank, answer):
    sent = honest.asking(right, rank=1).but(counts=Counts(by_rank=by_rank))
    assert honest.answers(honest.verdict(tiny, sent))["ranks"] == answer


def test_a_traceback_is_told_by_its_function_and_exception():
    lines = ["Traceback (most recent call last):", '  File "a.py", line 3, in load', "KeyError: 1"]
    log = "\n".join(f"(Worker pid=7) ERROR [x.py:1] {line}" for line in lines * 2)
    assert tracebacks.tracebacks(f"INFO no Error here\n{log}") == ["KeyError: 1 in load"]


def test_the_other_weights_differ_in_the_sign_of_one_matrix():
    from safetensors.numpy import load_file

    folder = locate.fetch("tiny-llama", None, None)
    own, other = (
        load_file(contents.weight_files(f)[0])
        for f in (folder, variants.with_other_weights(folder))
    )
    (changed,) = (name for name in own if (own[name] != other[name]).any())
    assert (own[changed] == -other[changed]).all()
