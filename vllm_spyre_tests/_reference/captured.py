"""One request's rows among all that an engine's model computed."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch


class Captured:
    """What each part got and gave, by position. `plain` is what the reference's parts give."""

    def __init__(
        self, passes: Sequence[dict[str, Any]], sequence: Sequence[int], plain: Sequence[Any]
    ) -> None:
        self.given = [torch.zeros_like(state) for state in plain]
        self.gave = [torch.zeros_like(state) for state in plain]
        self.seen = torch.zeros(len(sequence), dtype=torch.bool)
        self.positions = list(range(len(sequence)))
        """Those that the model was given."""
        self.keys = [at + 1 for at in self.positions]
        """How many tokens its mask let each position see, if it had one."""
        for one in passes:
            for start, end in one["spans"]:
                runs = list(_longest_runs(one["ids"], sequence[start:end]))
                if runs:
                    # Requests may have the same token in one step. The others' rows are far off.
                    self._take(one, min(runs, key=lambda r: _distance(one, r, plain, start)), start)

    def _take(self, one: dict[str, Any], rows: slice, start: int) -> None:
        places = slice(start, start + rows.stop - rows.start)
        self.seen[places] = True
        for name, values in (("positions", self.positions), ("keys", self.keys)):
            if name in one:
                values[places] = one[name][rows]
        for index, (_, given, gave) in enumerate(one["calls"]):
            self.gave[index][places] = gave[rows]
            if index:  # the embedding gets ids
                self.given[index][places] = given[rows]


def is_whole(one: dict[str, Any]) -> bool:
    """Whether every part of this pass got and gave a row for each id."""
    states = [state for _, *both in one["calls"] for state in both][1:]
    return all(state is not None and len(state) == len(one["ids"]) for state in states)


def _longest_runs(ids: Sequence[int], tokens: Sequence[int]) -> Iterator[slice]:
    """A step may compute less than was scheduled: after padding, or with a rejected draft."""
    lengths = {}
    for row in (row for row, token in enumerate(ids) if tokens and token == tokens[0]):
        pairs = list(zip(ids[row:], tokens, strict=False))
        lengths[row] = next((n for n, (a, b) in enumerate(pairs) if a != b), len(pairs))
    longest = max(lengths.values(), default=0)
    return (slice(row, row + longest) for row, length in lengths.items() if length == longest)


def _distance(one: dict[str, Any], rows: slice, plain: Sequence[Any], start: int) -> float:
    """Logarithms, so that the parts before a fault count for more than those after it."""
    gaps = [
        (gave[rows] - right[start : start + rows.stop - rows.start]).norm()
        for (_, _, gave), right in zip(one["calls"], plain, strict=True)
    ]
    return float(torch.stack(gaps).nan_to_num(1e9).clamp(1e-9, 1e9).log().sum())
