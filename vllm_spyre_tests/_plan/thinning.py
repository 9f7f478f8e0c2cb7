"""Make a covering array cheaper to run, while it still holds every meeting that it held.

Most rows of an array have values that no meeting needs. Those places can take the few meetings for
which another row has a costly value, or for which it exists at all.
"""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from vllm_spyre_tests._base.covering import Meeting, Row, Value

_MOVES = 20
"""A saving is given up if so many changes to the rows do not bring back the meetings that it lost."""


def thinned(
    rows: Sequence[Row],
    given: Sequence[Row],
    held_by: Callable[[Row], set[Meeting]],
    cheapest: Row,
    costly: Collection[str],
) -> list[Row]:
    """Return fewer and plainer rows, which hold the same meetings together with the `given` ones.

    Savings are tried on the first rows first. `held_by` returns nothing for a row that cannot be.
    `cheapest` has a value for each factor, and a row never gets a new value of a `costly` factor
    other than that one.
    """
    array = _Rows(rows, given, held_by, costly)
    for number in range(len(rows)):
        if not array.change(number, {}, _MOVES):
            for name in costly:
                array.change(number, array.rows[number] | {name: cheapest[name]}, _MOVES)
    for name, value in cheapest.items():
        for number, row in enumerate(array.rows):
            if row:
                array.change(number, row | {name: value}, moves=0)
    return [row for row in array.rows if row]


class _Rows:
    """The rows of an array, and how often each meeting is held. A row that was dropped is empty."""

    def __init__(
        self,
        rows: Sequence[Row],
        given: Sequence[Row],
        held_by: Callable[[Row], set[Meeting]],
        costly: Collection[str],
    ) -> None:
        self.rows, self._costly = list(rows), costly
        self._cached = functools.lru_cache(maxsize=2048)(lambda values: held_by(dict(values)))
        self._counts = Counter(m for row in (*given, *rows) for m in self._held_by(row))

    def _held_by(self, row: Row) -> set[Meeting]:
        return self._cached(tuple(row.items())) if row else set()

    def change(self, number: int, row: Row, moves: int) -> bool:
        """Replace a row, unless so many moves cannot bring back all that would be lost."""
        if row == self.rows[number] or (row and not self._held_by(row)):
            return False
        missing, before = self._lost_by(number, row), list(self.rows)
        if len(missing) > moves:
            return False
        self._put(number, row)
        moved: set[tuple[int, str]] = set()
        while missing and len(moved) < moves and (move := self._best_move(missing, moved)):
            number, (name, value) = move
            row = self.rows[number] | {name: value}
            missing = (missing - self._held_by(row)) | self._lost_by(number, row)
            self._put(number, row)
            moved.add((number, name))
        for number, row in enumerate(before if missing else ()):
            if row is not self.rows[number]:
                self._put(number, row)
        return not missing

    def _best_move(
        self, missing: set[Meeting], moved: Collection[tuple[int, str]]
    ) -> tuple[int, Value] | None:
        """Find the row that one new value makes hold a missing meeting, at the least loss."""
        meeting, moves = min(missing), []
        for number, row in enumerate(self.rows):
            new = [(name, value) for name, value in meeting if row.get(name) != value]
            if (
                not row
                or len(new) != 1
                or new[0][0] in self._costly
                or (number, new[0][0]) in moved
            ):
                continue
            if meeting in (held := self._held_by(changed := row | dict(new))):
                loss = len(self._lost_by(number, changed)) - len(missing & held)
                moves.append((loss, number, new[0]))
        return min(moves)[1:] if moves else None

    def _lost_by(self, number: int, row: Row) -> set[Meeting]:
        gone = self._held_by(self.rows[number]) - self._held_by(row)
        return {meeting for meeting in gone if self._counts[meeting] == 1}

    def _put(self, number: int, row: Row) -> None:
        old, new = self._held_by(self.rows[number]), self._held_by(row)
        self._counts.subtract(old - new)
        self._counts.update(new - old)
        self.rows[number] = row
