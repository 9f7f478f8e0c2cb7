"""What changed between two runs, test by test, and whether that is worse.

A test's error is its largest measured difference from Hugging Face, and its limit is the largest
that would pass.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from vllm_spyre_tests._records.findings import CRASHES
from vllm_spyre_tests._report import figure_changes, story
from vllm_spyre_tests._report.causes import without_numbers
from vllm_spyre_tests._report.qualification import worst_of
from vllm_spyre_tests._report.stored import StoredRun, StoredTest

Direction = Literal["worse", "changed", "better"]
DIRECTIONS: tuple[Direction, ...] = ("worse", "changed", "better")
ASPECTS = ("outcome", "quality", "speed", "tokens", "error", "schedule")
_DECISIVE = ASPECTS[:3]
"""If one of these is better and nothing is worse, the run is better whatever else has changed."""
_WRONG = ("failed", "known failure")
_Figures = Mapping[str, Any]
_PASSING = ("passed", "fixed")
_JUDGED = (*_PASSING, "known failure", "failed")
"""A test that only had to answer, as with dummy weights, has the state "not compared" instead."""
_NOTICEABLE, _LARGE = 0.01, 0.1
"""An error's change is noticeable or large above these shares of its limit. A change in the
number of CPU threads stays below `_NOTICEABLE`.
"""


@dataclass(frozen=True)
class Change:
    """A difference between the two runs in one aspect of one test."""

    direction: Direction
    aspect: str
    test: str
    text: str


class Comparison:
    """Two runs, and their differences with the worse ones first."""

    def __init__(self, before: StoredRun, after: StoredRun) -> None:
        self.before, self.after = before, after
        not_reached = after.left
        names = [name for name in {**before.tests, **after.tests} if name not in not_reached]
        found = (c for n in names for c in _changes(n, before.tests.get(n), after.tests.get(n)))
        self._not_compared: dict[str, None] = {}
        self._qualified = self._alike(before.quality, after.quality)
        self._timed = self._alike(before.speed, after.speed)
        self._verdicts = [
            Change(
                "worse"
                if worst_of([old["verdict"], new["verdict"]]) == new["verdict"]
                else "better",
                "quality",
                new["engine"],
                f"verdict {old['verdict']} -> {new['verdict']}",
            )
            for old, new in self._qualified
            if old["verdict"] != new["verdict"]
        ]
        self._figures = {
            "quality": [c for pair in self._qualified for c in figure_changes.of_quality(*pair)],
            "speed": list(figure_changes.of_speed(self._timed)),
        }
        measured = (
            Change("worse" if change.is_worse else "better", aspect, change.where, str(change))
            for aspect, changes in self._figures.items()
            for change in changes
        )
        self.changes = sorted(
            [*found, *self._verdicts, *measured],
            key=lambda c: (DIRECTIONS.index(c.direction), ASPECTS.index(c.aspect)),
        )
        self.still_failing = {
            name: new.entry
            for name, new in after.tests.items()
            if name in before.tests
            and new.entry.state == before.tests[name].entry.state == "failed"
        }
        self.gaps = [*before.gaps, *after.gaps]
        """These are the reasons why either run is incomplete."""
        self._pairs = [
            (before.tests[name], new)
            for name, new in after.tests.items()
            if name in before.tests and before.tests[name].entry.state in (*_JUDGED, "not compared")
        ]

    def _alike(
        self, before: Sequence[_Figures], after: Sequence[_Figures]
    ) -> list[tuple[_Figures, _Figures]]:
        pairs = figure_changes.pairs(before, after)
        reasons = [figure_changes.why_not_alike(*pair) for pair in pairs]
        self._not_compared |= dict.fromkeys(filter(None, reasons))
        return [pair for pair, reason in zip(pairs, reasons, strict=True) if not reason]

    @property
    def headline(self) -> str:
        if any(change.direction == "worse" for change in self.changes):
            return "worse"
        if all(new.entry.checked == "nothing" for _, new in self._pairs):
            return "nothing to compare"
        if self.gaps:
            return "incomplete"
        if not self.changes:
            return "identical"
        better = [change for change in self.changes if change.direction == "better"]
        is_better = better == self.changes or any(change.aspect in _DECISIVE for change in better)
        return "better" if is_better else "changed"

    @property
    def story(self) -> str:
        """This is a line such as "3 fixed (a crash in `schedule`), 3 still failing (a hang)"."""
        old, new = ({n: t.entry for n, t in run.tests.items()} for run in (self.before, self.after))
        outcomes = [change for change in self.changes if change.aspect == "outcome"]
        worse = [change.test for change in outcomes if change.direction == "worse"]
        failing = [name for name in worse if name in new and new[name].state in _WRONG]
        better = (old[change.test] for change in outcomes if change.direction == "better")
        tests = {
            "newly failing": [new[name] for name in failing],
            "fixed": [entry for entry in better if entry.state in _WRONG],
            "still failing": list(self.still_failing.values()),
        }
        others = [f"{lost} no longer checked"] if (lost := len(worse) - len(failing)) else []
        others += self._figures_in_words()
        if not (any(tests.values()) or worse):
            others.insert(0, "no test has broken" if self._pairs else "no test ran in both")
        return story.tell(tests, others)

    def _figures_in_words(self) -> Iterator[str]:
        for aspect, words in {
            "quality": ("worse quality", "better quality"),
            "speed": ("slower", "faster"),
        }.items():
            for word, is_worse in zip(words, (True, False), strict=True):
                if changes := [c for c in self._figures[aspect] if c.is_worse == is_worse]:
                    most = max(changes, key=lambda change: change.factor)
                    was, now = (most.figure.number(e.value) for e in (most.before, most.after))
                    yield f"{word} ({most.figure.label}: {was} -> {now})"
        for aspect, pairs in {"quality": self._qualified, "speed": self._timed}.items():
            if pairs and not self._figures[aspect]:
                yield f"no change of {aspect} shows"
        yield from dict.fromkeys(change.text for change in self._verdicts)
        yield from dict.fromkeys(reason.partition(",")[0] for reason in self._not_compared)
        counts = Counter(c.aspect for c in self.changes if c.direction == "worse")
        for aspect, fault in {"error": "larger errors", "schedule": "a slower schedule"}.items():
            if counts[aspect]:
                yield f"{fault} in {counts[aspect]} test(s)"

    def table(self) -> list[list[str]]:
        """Count, for each aspect, the tests that could be compared and the tests that changed."""
        changed = {(change.aspect, change.direction, change.test) for change in self.changes}
        counts = Counter((aspect, direction) for aspect, direction, _ in changed)
        same = [
            (old, new)
            for old, new in self._pairs
            if _same_requests(old, new) and _ran_through(old, new)
        ]
        compared = {
            "outcome": len({*self.before.tests, *self.after.tests}),
            "tokens": sum(bool(old.tokens and new.tokens) for old, new in same),
            "error": sum(_comparable_errors(old, new) is not None for old, new in same),
            "schedule": sum(bool(old.schedule and new.schedule) for old, new in same),
        }
        # An engine's quality, or its speed at one load, counts once however many figures moved.
        compared |= {"quality": len(self._qualified), "speed": len(self._timed)}
        lines = [[a, str(compared[a]), *(str(counts[a, d]) for d in DIRECTIONS)] for a in ASPECTS]
        return [["aspect", "compared", *DIRECTIONS], *(line for line in lines if line[1] != "0")]

    def remarks(self) -> Iterator[str]:
        old, new = self.before.versions, self.after.versions
        for name in sorted({*old, *new}):
            if old.get(name) != new.get(name):
                yield f"{name}: {old.get(name, 'none')} -> {new.get(name, 'none')}"
        yield from self._not_compared
        if not (self.before.speed and self.after.speed):
            yield "speed is not compared, since a run has no times. qualify times right answers"
        yield from (f"NOTICE: {gap}" for gap in self.gaps)


def _changes(name: str, old: StoredTest | None, new: StoredTest | None) -> Iterator[Change]:
    aspects = {"outcome": _outcome(old, new)}
    if old and new and _ran_through(old, new):
        if _same_requests(old, new):
            aspects |= {"tokens": _tokens(old, new), "error": _error(old, new)}
            aspects["schedule"] = _schedule(old, new, same_tokens=not aspects["tokens"])
        elif old.requests and new.requests and not (aspects["outcome"] or old.has_unseeded_draws):
            aspects["tokens"] = "changed", "it ran other requests"
    for aspect, difference in aspects.items():
        if difference:
            direction, text = difference
            yield Change(direction, aspect, name, text)


_Difference = tuple[Direction, str] | None
"""This is the direction and the description of a change, or None if nothing changed."""


def _ran_through(*tests: StoredTest) -> bool:
    """Say whether no engine crashed or hung, which leaves tokens and steps that mean nothing."""
    return not any(kind in CRASHES for t in tests for kind in t.entry.findings)


def _same_requests(old: StoredTest, new: StoredTest) -> bool:
    return bool(old.requests) and old.requests == new.requests


def _outcome(old: StoredTest | None, new: StoredTest | None) -> _Difference:
    """Compare the outcomes. A test that was judged before and is not now counts as worse, even if
    it had failed.
    """
    was, now = (result.entry.state if result else "absent" for result in (old, new))
    if was == now == "failed" and old and new and _failure(old) != _failure(new):
        return "changed", f"failed in another way: {new.entry.first_line}"
    if was == now:
        return None
    text = f"{was} -> {now}"
    if new and now not in _PASSING:
        text += f": {new.entry.first_line}"
    elif old and was in _WRONG:
        text += f": it had {old.entry.first_line}"
    if now == "failed" or (was in _PASSING and now not in _PASSING):
        return "worse", text
    if was in (*_JUDGED, "not compared") and now not in _JUDGED:
        return "worse", text
    return "better" if now in _PASSING and was not in (*_PASSING, "absent") else "changed", text


def _failure(result: StoredTest) -> tuple[tuple[str, ...], str]:
    return result.entry.findings, without_numbers(result.entry.first_line)


def _tokens(old: StoredTest, new: StoredTest) -> _Difference:
    """Compare the tokens. Different ones are not worse, since a near tie may fall either way."""
    differing = [key for key, ids in old.tokens.items() if new.tokens.get(key, ids) != ids]
    if not differing:
        return None
    was, now = old.tokens[differing[0]], new.tokens[differing[0]]
    at = next(n for n in range(len(was) + 1) if was[n : n + 1] != now[n : n + 1])
    first = f"{differing[0]}, from token {at}: {list(was[at : at + 4])} -> {list(now[at : at + 4])}"
    return "changed", f"{len(differing)} output(s) differ; {first}"


def _comparable_errors(old: StoredTest, new: StoredTest) -> tuple[float, float, float] | None:
    """Return the old and new largest errors and the old limit, if the errors can be compared."""
    was, now, limit = old.entry.max_error, new.entry.max_error, old.entry.tolerance
    if was is None or now is None or not (limit and old.is_repeatable and new.is_repeatable):
        return None
    return was, now, limit


def _error(old: StoredTest, new: StoredTest) -> _Difference:
    if not (errors := _comparable_errors(old, new)):
        return None
    was, now, limit = errors
    if was == now or abs(now - was) <= _NOTICEABLE * limit:
        return None
    text = f"largest error {was:.1e} -> {now:.1e}, with a limit of {limit:.1e}"
    if abs(now - was) <= _LARGE * limit or max(was, now) < 2 * min(was, now):
        return "changed", text
    return "better" if now < was else "worse", text


def _schedule(old: StoredTest, new: StoredTest, same_tokens: bool) -> _Difference:
    was, now = old.schedule, new.schedule
    if not (was and now) or was == now:
        return None
    figures = {
        "steps": (was.steps, now.steps),
        "largest batch": (was.largest_batch, now.largest_batch),
        "cached tokens": (was.cache_hits, now.cache_hits),
    }
    moved = [f"{name} {a} -> {b}" for name, (a, b) in figures.items() if a != b]
    text = ", ".join(moved) or "the requests ran in another order"
    if "failed" in (old.entry.state, new.entry.state):  # A wrong schedule may be a shorter one.
        return "changed", text
    if same_tokens and (now.steps > was.steps or now.cache_hits < was.cache_hits):
        return "worse", text
    if same_tokens and (now.steps < was.steps or now.cache_hits > was.cache_hits):
        return "better", text
    return "changed", text
