"""Compares the quality and the speed that `qualify` measured in two runs.

A figure has changed only if the two intervals do not overlap. Speed also varies between runs by
more than one run can see, so a time must also differ by a tenth at two loads, or by a fifth at one.
If the machine itself was slower in one run, as a fixed piece of work shows, the times must differ
by that much more. If it was a fifth slower, they are not compared.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm_spyre_tests._base.intervals import Estimate
from vllm_spyre_tests._report import figures
from vllm_spyre_tests._report.figures import Figure

_Entry = Mapping[str, Any]
_LEAST_SLOWDOWN, _LEAST_AT_ONE_LOAD, _BUSIEST = 1.1, 1.2, 1.2


@dataclass(frozen=True, kw_only=True)
class FigureChange:
    """One figure of one engine, before and after."""

    where: str
    figure: Figure
    before: Estimate
    after: Estimate
    is_worse: bool

    @property
    def factor(self) -> float:
        """This is how many times the larger value holds the smaller one."""
        low, high = sorted((self.before.value, self.after.value))
        return high / low if low > 0 else float("inf")

    def __str__(self) -> str:
        was, now = self.figure.text(self.before), self.figure.text(self.after)
        return f"{self.figure.label}: {was} -> {now}"


def pairs(before: Sequence[_Entry], after: Sequence[_Entry]) -> list[tuple[_Entry, _Entry]]:
    """Pair the entries of the same engine and load."""
    earlier = {_where(entry): entry for entry in before}
    return [(earlier[_where(entry)], entry) for entry in after if _where(entry) in earlier]


def why_not_alike(old: _Entry, new: _Entry) -> str | None:
    """Say why these two entries of `quality`, or of `speed`, cannot be compared."""
    if "load" not in old:
        is_alike = old["inputs"] == new["inputs"]
        return None if is_alike else "quality is not compared, since the texts or the sizes differ"
    for key in ("machine", "requests"):
        if old[key] != new[key]:
            return f"speed is not compared, since one run had {old[key]} and the other {new[key]}"
    if any(entry["tokens_per_second"]["low"] is None for entry in (old, new)):
        return "speed is not compared, since a run had too few rounds. Give it more --minutes"
    if not 1 / _BUSIEST < _busier(old, new) < _BUSIEST:
        return "speed is not compared, since the machine was much busier in one run"
    return None


def of_quality(old: _Entry, new: _Entry) -> Iterator[FigureChange]:
    for change in _apart(old, new, (*figures.QUALITY, *figures.INVARIANCE)):
        if abs(change.after.value - change.before.value) > change.figure.least_change:
            yield change


def of_speed(timed: Sequence[tuple[_Entry, _Entry]]) -> Iterator[FigureChange]:
    """Take the pairs of all loads together, since a change at a single load needs more evidence."""
    found = defaultdict[object, list[tuple[FigureChange, float]]](list)
    for old, new in timed:
        busier = _busier(old, new)
        for change in _apart(old, new, figures.SPEED):
            factor = change.factor / max(1, busier if change.is_worse else 1 / busier)
            if factor > _LEAST_SLOWDOWN:
                found[new["engine"], change.figure, change.is_worse].append((change, factor))
    for alike in found.values():
        yield from (c for c, factor in alike if len(alike) > 1 or factor > _LEAST_AT_ONE_LOAD)


def _busier(old: _Entry, new: _Entry) -> float:
    return float((new["yardstick_seconds"] or 1) / (old["yardstick_seconds"] or 1))


def _apart(old: _Entry, new: _Entry, wanted: Sequence[Figure]) -> Iterator[FigureChange]:
    for figure in (figure for figure in wanted if figure.name in old and figure.name in new):
        before, after = (Estimate.model_validate(entry[figure.name]) for entry in (old, new))
        best, worst = (before.low, before.high)[:: -1 if figure.should_be_high else 1]
        if (is_worse := figure.is_surely_worse(after, worst)) or figure.is_surely_better(
            after, best
        ):
            yield FigureChange(
                where=_where(new), figure=figure, before=before, after=after, is_worse=is_worse
            )


def _where(entry: _Entry) -> str:
    return (
        f"{entry['engine']}, {entry['load']} at once" if "load" in entry else str(entry["engine"])
    )
