"""`compare`, on real runs and on stored ones."""

import json
import shutil
from itertools import permutations
from pathlib import Path

import pytest

from faultbank.planting import Patch, bank, planted
from tests import honest
from tests.test_page import HOSTILE, in_browser
from vllm_spyre_tests._records import Crash
from vllm_spyre_tests._report import Comparison, ReportFolder, Tally, stored

STORED = Path(__file__).with_name("stored")
_SELECTION = "natural or prefix_is_reused and all or full_batch or unseeded or top_k-churn"
_STEP = "output = self.model_runner.execute_model(scheduler_output)"
_REFACTOR = Patch(
    id="refactor",
    file="v1/worker/spyre_worker.py",
    edits=[(_STEP, "runner = self.model_runner; output = runner.execute_model(scheduler_output)")],
)


@pytest.mark.long
def test_a_refactor_is_identical_and_a_fault_is_worse(run, plugin):
    check = ("check", "--model", "tiny-llama", "--mode", "prefix", "-m", "not server and not multi")
    assert run(*check, "-k", _SELECTION, report="before").code == 0
    with planted(_REFACTOR, plugin):
        run(*check, "-k", _SELECTION, report="refactored")
    same = run("compare", "before", "refactored", report=None)
    assert (same.code, same.output.splitlines()[-1]) == (0, "identical")
    assert "Identical" in (run.folder / "refactored/compare.html").read_text()

    with planted(bank()["chunk-offset"], plugin):
        run(*check, "-k", _SELECTION, report="broken")
    job = run.folder / "job.md"
    worse = run("compare", "before", "broken", report=None, GITHUB_STEP_SUMMARY=str(job))
    assert worse.code == 1
    for words in ("outcome, worse", "tokens, changed", "error, worse"):
        assert words in worse.output
        assert words in job.read_text()
    assert run("compare", "broken", "before", report=None).code == 0


@pytest.fixture
def right(tiny):
    timing = {"arrived": 0, "prefill_steps": [0], "token_steps": range(8), "cached_tokens": 4}
    return honest.spoiled(honest.transcript(tiny), **timing)


@pytest.fixture
def report(tmp_path, tiny):
    def write(name, **cases):
        """Each case is a transcript, or the ending of a test that ran nothing."""
        folder, tally = ReportFolder(tmp_path / name), Tally()
        for case_id, what in cases.items():
            ran, ending = ((), what) if isinstance(what, dict) else ([what], {})
            folder.save(case := honest.case(tiny, *ran, id=case_id, **ending))
            tally.add(case, honest.verdict(tiny, *ran, id=case_id, **ending))
        folder.finish(tally, complete=True)
        return folder.path

    return write


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (lambda t: t, []),
        (lambda t: honest.shifted(t, 1e-6), []),
        (lambda t: honest.shifted(t, 5e-5), [("changed", "error")]),
        (lambda t: honest.shifted(t, 5e-4), [("worse", "error")]),
        (lambda t: honest.spoiled(t, cached_tokens=0), [("worse", "schedule")]),
        (lambda t: honest.spoiled(t, cached_tokens=8), [("better", "schedule")]),
        (
            lambda t: honest.spoiled(t, prefill_steps=[0, 1], token_steps=range(1, 9)),
            [("worse", "schedule")],
        ),
        (lambda t: honest.spoiled(t, text="?"), [("worse", "outcome")]),
        (lambda _: {"skipped": "no room"}, [("worse", "outcome")]),
        (lambda _: {"inconclusive": "it saw nothing"}, [("worse", "outcome")]),
    ],
)
def test_what_counts_as_worse(report, right, change, told):
    before, after = report("before", a=right), report("after", a=change(right))
    changes = Comparison(stored.read(before), stored.read(after)).changes
    assert [(found.direction, found.aspect) for found in changes] == told


def test_less_than_two_whole_runs_is_never_identical(kit, report, right):
    before = report("before", a=right, b=right)
    assert kit("compare", before, report("fewer", a=right), report=None).code == 1
    skipped = report("skipped", a={"skipped": "no room"})
    assert kit("compare", skipped, skipped, report=None).code == 5
    damaged = shutil.copytree(before, kit.folder / "damaged")
    min(damaged.glob("transcripts/*")).unlink()
    assert kit("compare", before, damaged, report=None).code == 2
    stored = json.loads((damaged / "report.json").read_text())
    cut_short = stored | {"complete": False, "left": ["a"], "cases": stored["cases"][1:]}
    (damaged / "report.json").write_text(json.dumps(cut_short))
    assert kit("compare", before, damaged, report=None).code == 2
    stored["cases"][0]["checked"] = "recorded"
    (damaged / "report.json").write_text(json.dumps(stored))
    assert "not judged" in kit("compare", before, damaged, report=None).output
    assert kit("compare", before, "absent", report=None).code == 4


def test_the_first_format_can_be_compared(warm):
    old = shutil.copytree(STORED / "format-1/run", warm.folder / "old")
    warm("judge", old, report="old")
    warm("judge", old, report="new")
    assert warm("compare", "old", "new", report=None).output.splitlines()[-1] == "identical"


def test_the_page_keeps_text_as_text(kit, report, right):
    name = HOSTILE.replace("/", "").replace("::", "")
    before = report("before", **{name: right})
    after = report("after", **{name: honest.spoiled(right, text=HOSTILE)})
    result = kit("compare", before, after, report="page")
    assert "\x1b" not in result.output
    seen = in_browser((kit.folder / "page/compare.html").read_text(), kit.folder)
    assert seen["title"].startswith("Worse")
    assert (seen["injected"], seen["shown"], seen["overflows"]) == (0, True, False)


def test_the_first_line_tells_what_was_fixed_and_what_still_fails(report, right):
    cause = "the engine raised in schedule (scheduler.py:12): AssertionError()"
    crashed = honest.spoiled(right, tokens=right[0].tokens[:2], logprobs=right[0].logprobs[:2])
    crashed = crashed.but(crash=Crash(kind="crash", cause=cause))
    wrong = honest.shifted(right, -0.5)
    before = report("before", a=crashed, b=crashed, c=wrong, d=right)
    after = report("after", a=right, b=right, c=wrong, d=right)
    fixed, broken = (Comparison(*map(stored.read, runs)) for runs in permutations((before, after)))
    assert fixed.story == "2 fixed (a crash in `schedule`), 1 still failing (wrong logprobs)"
    assert (fixed.headline, {change.aspect for change in fixed.changes}) == ("better", {"outcome"})
    assert broken.story.startswith("2 newly failing (a crash in `schedule`), 1 still failing")


def test_another_failure_or_other_requests_are_a_change(report, tiny):
    def told(before, after):
        runs = (stored.read(report(name, a=what)) for name, what in (("x", before), ("y", after)))
        comparison = Comparison(*runs)
        return comparison.headline, [change.text for change in comparison.changes]

    assert told({"error": "ImportError: a"}, {"error": "KeyError: b"}) == (
        "nothing to compare",
        ["failed in another way: [error] KeyError: b"],
    )
    over_http = honest.transcript(tiny), honest.transcript(tiny, "Another prompt")
    assert told(*over_http) == ("changed", ["it ran other requests"])
