"""Measures the default run on faults that nobody chose.

A mutant is caught if a test fails that is green without it. It gets the tests that reach its
statement, and the likeliest of those first. `harmless.toml` lists the survivors that change nothing
which a user could see, and the second score leaves those out.
"""

import functools
import math
import resource
import tempfile
import time
import tomllib
from collections.abc import Generator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest

from faultbank import mutants
from faultbank.bench import cases_in, is_green, name_of
from faultbank.mutants import Mutant
from faultbank.planting import planted
from faultbank.reach import Reach, ReachMap
from faultbank.scratch import Scratch, without_triage
from vllm_spyre_tests._base.packages import package_folder
from vllm_spyre_tests._cli.check import run_pytest

_BAR = 0.9
_ROUNDS = (4, 20, 80, math.inf)
"""The tests run in rounds, which end at these seconds. An engine starts anew in each round."""
_SETTINGS = "timeouts = { start = 120, step = 30 }"
MAX_BYTES = 12 * 2**30
"""A mutated size must not take the machine's memory."""


@dataclass(frozen=True)
class Sample:
    """Which mutants to draw, and which of them to run if not all."""

    plugin: str
    count: int
    seed: int
    only: Sequence[str]
    test_words: Sequence[str] = ()
    """If there are any, a mutant gets only the tests that have one of these words in their id."""


@dataclass(frozen=True)
class _Trial:
    """A mutant, and its tests in rounds."""

    mutant: Mutant
    rounds: list[list[Reach]]
    reaching: int


def measure(sample: Sample, seconds: float, folder: Path, pool: Executor) -> bool:
    """Print each mutant's fate and the scores. Say whether nine in ten harmful ones were caught."""
    source = package_folder(sample.plugin)
    assert source
    drawn = mutants.draw(source, sample.count, sample.seed)
    if unknown := set(sample.only) - {mutant.id for mutant in drawn}:
        raise SystemExit(f"this seed does not draw {', '.join(sorted(unknown))}")
    (folder / "reach").mkdir(exist_ok=True)
    reach = ReachMap(sample.plugin, folder / "reach")
    trials = []
    for mutant in (mutant for mutant in drawn if mutant.id in sample.only or not sample.only):
        tests = reach.reaching(mutant)
        wanted = [t for t in tests if any(word in t.test for word in sample.test_words or [""])]
        trials.append(_Trial(mutant, rounds_of(wanted, seconds), len(tests)))
    survivors = []
    catches = pool.map(functools.partial(_catch, folder, sample.plugin), trials)
    for trial, catch in zip(trials, catches, strict=True):
        ran = f"SURVIVED {sum(map(len, trial.rounds))} of the {trial.reaching} tests that reach it"
        print(f"{trial.mutant.id}: {catch or ran}", flush=True)
        survivors += [] if catch else [trial.mutant]
    return _is_enough(len(trials), survivors, sample.plugin)


def _is_enough(count: int, survivors: list[Mutant], plugin: str) -> bool:
    listed = tomllib.loads(Path(__file__).with_name("harmless.toml").read_text("utf-8"))
    reasons = listed.get(plugin, {})
    for mutant in sorted(survivors, key=lambda mutant: (mutant.id in reasons, mutant.id)):
        print(f"\n{mutant.id}\n  - {mutant.before}\n  + {mutant.after}")
        if mutant.id in reasons:
            print(f"  set aside: {reasons[mutant.id]}")
    caught, harmful = count - len(survivors), count - sum(m.id in reasons for m in survivors)
    print(f"\ncaught {caught} of {count}, and {caught} of the {harmful} that are not set aside")
    return caught >= _BAR * harmful


def rounds_of(tests: Sequence[Reach], seconds: float) -> list[list[Reach]]:
    """Split the tests into rounds, and drop those that would begin after so many seconds.

    The next test is always the one that runs the most new statements for its time. When no test has
    any left, all statements count as new again.
    """
    rounds: list[list[Reach]] = [[] for _ in _ROUNDS]
    left, seen, spent = list(tests), set[int](), 0.0
    while left and spent < seconds:
        current = rounds[next(n for n, end in enumerate(_ROUNDS) if spent < end)]
        started = {test.engine for test in current}
        costs = [t.seconds + 0.05 + t.start_seconds * (t.engine not in started) for t in left]
        gains = [
            len(t.statements - seen) + (t.engine not in started and len(t.at_start - seen))
            for t in left
        ]
        if seen and not any(gains):
            seen = set()
            continue
        best = max(range(len(left)), key=lambda n: (gains[n] + 1e-9) / costs[n])
        current.append(test := left.pop(best))
        seen |= test.statements | test.at_start
        spent += costs[best]
        if spent >= _ROUNDS[-2] and seconds == math.inf:
            rounds[-1] += left
            break
    return [tests for tests in rounds if tests]


@functools.cache
def _scratch(parent: Path, plugin: str) -> Scratch:
    """Each worker process has one, whose services end with that process."""
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    scratch = Scratch(Path(tempfile.mkdtemp(dir=parent, prefix="bench-")))
    scratch.copy(plugin)
    (scratch.plugin.parent / "settings.toml").write_text(_SETTINGS)
    return scratch


def _catch(folder: Path, plugin: str, trial: _Trial) -> str:
    """Say which test caught the mutant, or return "" if it survived.

    That test runs again without the mutant, so that a fault of the machine never counts as a catch.
    """
    if not trial.rounds:
        return ""
    scratch, mutant, began = _scratch(folder, plugin), trial.mutant, time.monotonic()
    report = folder / mutant.id.replace(":", "-")
    with planted(mutant, scratch.plugin):
        cases = _run(scratch, mutant, trial.rounds, report)
    if not (case := next((case for case in cases if case["outcome"] == "failed"), None)):
        return ""
    seconds, control = time.monotonic() - began, Path(f"{report}-without")
    alone = [test for tests in trial.rounds for test in tests if test.test == case["id"]]
    if not any(map(is_green, _run(scratch, mutant, [alone], control))):
        print(
            f"{mutant.id}: {name_of(case)} is not green without it. See {control}.log", flush=True
        )
        return ""
    return f"caught by {name_of(case)} ({', '.join(case['findings'])}) in {seconds:.0f} s"


def _run(
    scratch: Scratch, mutant: Mutant, rounds: list[list[Reach]], report: Path
) -> list[dict[str, Any]]:
    """Run the tests until one fails, and return the report's cases."""
    arguments = ["-x", f"--vllm-report={report}"]
    arguments.append(f"--vllm-config={scratch.plugin.parent / 'settings.toml'}")

    def run() -> int:
        with without_triage():
            return run_pytest(arguments, scratch.services, [_InRounds(rounds)])

    scratch.run(run, mutant, {test.backend for test in rounds[0]}, Path(f"{report}.log"))
    return cases_in(report)


class _InRounds:
    """A pytest plugin that keeps only these tests. Within a round they have the kit's order."""

    def __init__(self, rounds: list[list[Reach]]) -> None:
        self._round_of = {test.test: n for n, tests in enumerate(rounds) for test in tests}

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        yield
        kept = (item for item in items if item.nodeid in self._round_of)
        items[:] = sorted(kept, key=lambda item: self._round_of[item.nodeid])
