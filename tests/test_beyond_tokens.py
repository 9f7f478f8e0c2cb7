"""The checks of the schedule, the blocks, growth, the metrics and isolation."""

import itertools
from types import SimpleNamespace

import pytest

from tests import honest
from vllm_spyre_tests import EngineStep, Transcript
from vllm_spyre_tests._records import Bounds, Counts
from vllm_spyre_tests._vllm import container_sizes
from vllm_spyre_tests.suite import test_crossings

BOUNDS = Bounds(slots=2, tokens=128, context=512, block=64, pool=36, volume=1024)


@pytest.fixture
def judged(tiny):
    """Eight right answers, with whatever is said of how they came about."""
    right = honest.transcript(tiny)

    def verdict(*steps, bounds=BOUNDS, output=None, **fields):
        outputs = [right[0].but(request=n, arrived=n, **output or {}) for n in range(8)]
        numbered = [EngineStep(number=n, **{"tokens": 1, **step}) for n, step in enumerate(steps)]
        transcript = Transcript(
            requests=right.requests * 8, outputs=outputs, steps=numbered, bounds=bounds, **fields
        )
        return honest.verdict(tiny, transcript)

    return verdict


_ONE_WAITS = [{"decoded": [0], "waiting": [1], "longest": 20}] * 4
_OVERTAKEN = [{"prefilled": [n], "waiting": [0]} for n in range(1, 6)]


@pytest.mark.parametrize(
    ("steps", "bounds", "cause"),
    [
        ([{"decoded": [0, 1, 2]}], {}, "2 slots"),
        ([{"prefilled": [0], "tokens": 129}], {}, "budget of 128"),
        ([{"decoded": [0, 1], "longest": 513}], {}, "volume limit of 1024"),
        ([{"decoded": [0, 1], "longest": 512}], {}, None),
        (_ONE_WAITS, {}, "room to spare"),
        (_ONE_WAITS[:3], {}, None),
        (_ONE_WAITS, {"pool": 6}, None),
        (_ONE_WAITS, {"volume": 320}, None),
        (_ONE_WAITS, {"slots": 1}, None),
        ([{"prefilled": [0], "waiting": [1]}], {"warmup": [(64, 20, 2)]}, "fits the shape"),
        ([{"prefilled": [0], "waiting": [1]}], {"warmup": [(64, 20, 1), (4, 20, 2)]}, None),
        (_OVERTAKEN, {}, "request 0 starves"),
        (_OVERTAKEN[:4], {}, None),
    ],
)
def test_the_schedule(judged, steps, bounds, cause):
    result = judged(*steps, bounds=BOUNDS.but(**bounds))
    assert honest.answers(result)["schedule"] == ("fails" if cause else "holds")
    assert (cause or "") in result.message


@pytest.mark.parametrize(
    ("pauses", "volume", "cause"),
    [(1, 128, "fits the volume limit"), (1, 100, None), (2, 100, "paused for 2 decode steps")],
)
def test_a_pause_must_be_needed_and_short(judged, pauses, volume, cause):
    paused = {"decoded": [0], "paused": [1], "longest": 60, "lengths": [60]}
    bounds = BOUNDS.but(volume=volume, pads_by_blocks=True)
    result = judged(
        {"prefilled": [0, 1]}, *[paused] * pauses, bounds=bounds, output={"token_steps": [0]}
    )
    assert ("schedule.paused" in result.codes) == bool(cause)
    assert (cause or "") in result.message


@pytest.mark.parametrize(
    ("last", "findings"), [(2, ()), (3, ("schedule",))], ids=["before", "after"]
)
def test_work_on_an_aborted_request(tiny, last, findings):
    asked = honest.asking(honest.transcript(tiny, max_tokens=3), max_tokens=9, aborted_at=3)
    aborted = honest.spoiled(asked, aborted=3, finish_reason=None, text="", token_steps=[0, 1, 2])
    steps = [EngineStep(number=n, decoded=[0], tokens=1) for n in range(last + 1)]
    assert honest.verdict(tiny, aborted.but(steps=steps, bounds=BOUNDS)).findings == findings


@pytest.mark.parametrize(("steps", "findings"), [(11, ()), (12, ("schedule",))])
def test_work_on_a_request_that_has_ended(judged, steps, findings):
    result = judged(*[{"decoded": [0]}] * steps, output={"token_steps": range(8)})
    assert result.findings == findings


def test_the_count_of_entries_enters_lists_of_objects_and_the_model():
    class Part(SimpleNamespace):
        __module__ = "plugin.worker"

    runner = Part(processors=[Part(kept={1: 0}), Part(kept={2: 0, 3: 0})], model=Part(kept=[4]))
    sizes = container_sizes({"runner": runner}, "plugin")
    assert sizes == {"runner.processors": 2, "runner.processors.kept": 3, "runner.model.kept": 1}


def test_a_block_that_is_kept(judged):
    assert judged({"decoded": [0]}, blocks_kept=0).outcome == "passed"
    result = judged({"decoded": [0]}, blocks_kept=1)
    assert (result.findings, result.diagnosis.area) == (("blocks",), "scheduler")


def test_growth_must_go_on_in_every_phase(judged):
    assert judged(held=[{"a": n} for n in (1, 5, 9, 9)]).outcome == "passed"
    assert "a grows" in judged(held=[{"a": n} for n in (1, 2, 3, 4)]).message


@pytest.mark.parametrize(
    "wrong",
    [
        {},
        {"prompt_tokens": 1},
        {"generated_tokens": 65},
        {"finished": {"stop": 8}},
        {"cache_hits": 1},
    ],
)
def test_the_metrics(judged, wrong):
    right = Counts(prompt_tokens=8 * 15, generated_tokens=64, finished={"length": 8})
    assert judged(counts=right.but(**wrong)).findings == (("metrics",) if wrong else ())


def test_the_metrics_say_which_way_they_are_wrong(judged):
    right = Counts(prompt_tokens=8 * 15, generated_tokens=64, finished={"length": 8})
    assert "too many cache hits" in judged(counts=right.but(cache_hits=1)).message
    assert "too few prompt tokens" in judged(counts=right.but(prompt_tokens=1)).message


@pytest.mark.parametrize(("cached", "findings"), [(0, ()), (64, ("isolation",))])
def test_a_new_salt_hits_nothing(tiny, cached, findings):
    right = honest.transcript(tiny, cache_salt="a")
    seen = honest.spoiled(right, new_salt=True, prefill_steps=[0], cached_tokens=cached)
    assert honest.verdict(tiny, seen).findings == findings


def test_the_crossings_cover_every_pair():
    dimensions, rows = test_crossings.DIMENSIONS, test_crossings.ROWS
    for first, second in itertools.combinations(dimensions, 2):
        wanted = set(itertools.product(dimensions[first], dimensions[second]))
        assert {(row[first], row[second]) for row in rows} == wanted
    assert len(rows) <= 50
