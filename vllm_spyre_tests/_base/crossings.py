"""A seeded pairwise cover: each value of each dimension meets each value of every other."""

import itertools
import random
from collections.abc import Mapping, Sequence

Row = dict[str, str]
_CANDIDATES_PER_ROW = 40


def pairwise(dimensions: Mapping[str, Sequence[str]], seed: int = 0) -> list[Row]:
    """Return rows, each with one value per dimension, that together hold every pair of values.

    The search is greedy. It draws rows that hold one missing pair and are otherwise random, and
    keeps the row with the most missing pairs.
    """
    draw, rows = random.Random(seed), list[Row]()
    values = [[(name, value) for value in dimensions[name]] for name in dimensions]
    missing = {
        pair for two in itertools.combinations(values, 2) for pair in itertools.product(*two)
    }
    while missing:
        fixed = dict(min(missing))
        candidates = [
            {name: fixed.get(name) or draw.choice(dimensions[name]) for name in dimensions}
            for _ in range(_CANDIDATES_PER_ROW)
        ]
        rows.append(max(candidates, key=lambda row: len(missing & _pairs(row))))
        missing -= _pairs(rows[-1])
    return rows


def _pairs(row: Row) -> set[tuple[tuple[str, str], tuple[str, str]]]:
    return set(itertools.combinations(row.items(), 2))
