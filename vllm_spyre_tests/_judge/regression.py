"""Least squares of an engine's errors on the directions of a model's parts."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vllm_spyre_tests._records.directions import Direction

Array = NDArray[np.float64]
Limit = Callable[[Direction, float], float]
"""How far rounding may scale a direction, upwards or downwards by the sign of the number."""

LEAST_SHARE = 0.02
"""A direction counts only if it explains this share of the errors' sum of squares."""
_MOST_EXCUSES = 6
_AS_GOOD = 0.7
"""Rounding is the explanation if it explains this share of what the best direction does."""
_SHARE_TO_NAME = 0.06
_SMALL, _SHARE_IF_LARGE, _LARGEST_SCALE = 0.25, 0.5, 1.2
"""A direction describes a small change. Many of them can mimic a part of a gross error."""
_MOST_PER_PART, _WORTH_ADDING = 3, 0.15
_CLEARLY_BETTER = 3.0
"""In standard errors."""


@dataclass(frozen=True)
class Table:
    """The errors of many tokens, and what each direction would do to the same numbers."""

    directions: Sequence[Direction]
    errors: Array
    effects: Array
    """It has a row for each direction."""
    requests: NDArray[np.intp]
    """For each number, the request that it belongs to."""
    tokens: NDArray[np.intp]
    """For each number, the token or the pooled result that it belongs to."""


@dataclass(frozen=True)
class Estimate:
    """By how much one direction seems to be scaled."""

    direction: Direction
    scale: float
    limit: float
    """What rounding and chance explain together."""


@dataclass(frozen=True)
class Explanation:
    """The few directions of one part that fit the errors best."""

    scales: dict[Direction, float]
    left: Array
    """For each token, the sum of squares that they leave."""

    @property
    def main(self) -> Direction:
        return next(iter(self.scales))


def standard_errors(requests: int) -> float:
    """How many an estimate must exceed its limit by. Few requests tell their own scatter less well."""
    return 5 + 48 / requests


def estimates(table: Table, limit: Limit) -> list[Estimate]:
    """The directions that stand out, the strongest first. Only the last can be over its limit.

    One that rounding explains is taken out of the errors before the next is looked for.
    """
    errors, effects, found = table.errors, table.effects, []
    count = len(np.unique(table.requests))
    for _ in range(_MOST_EXCUSES):
        lengths = np.square(effects).sum(1)
        lengths[lengths <= 1e-6 * np.square(table.effects).sum(1)] = np.inf
        scales = effects @ errors / lengths
        gains = scales * (effects @ errors)
        if not gains.max() > LEAST_SHARE * (errors @ errors):
            break
        limits = [limit(own, scale) for own, scale in zip(table.directions, scales, strict=True)]
        is_common = np.array([direction.layer is None for direction in table.directions])
        is_excuse = is_common & (np.abs(scales) <= limits) & (gains >= _AS_GOOD * gains.max())
        best = int((gains * is_excuse).argmax() if is_excuse.any() else gains.argmax())
        chosen = effects[best]
        errors = errors - scales[best] * chosen
        doubt = np.linalg.norm(np.bincount(table.requests, errors * chosen)) / lengths[best]
        bound = limits[best] + standard_errors(count) * float(doubt)
        found.append(Estimate(table.directions[best], float(scales[best]), bound))
        if abs(scales[best]) > bound:
            break
        effects = effects - np.outer(effects @ chosen / lengths[best], chosen)
    return found


def best_explanations(table: Table) -> list[Explanation]:
    """The part that fits the errors best, and each other that does not fit clearly worse.

    It is empty if no part explains enough of them to be named.
    """
    by_place = defaultdict(list)
    for row, direction in enumerate(table.directions):
        by_place[direction.place].append(row)
    every = sorted(
        (_explained(table, rows) for rows in by_place.values()), key=lambda e: e.left.sum()
    )
    share = 1 - every[0].left.sum() / (table.errors @ table.errors)
    scale = max(map(abs, every[0].scales.values()))
    if scale > _LARGEST_SCALE or share < (_SHARE_TO_NAME if scale < _SMALL else _SHARE_IF_LARGE):
        return []
    close = [other for other in every if not _is_clearly_better(every[0], other)]
    fewest = min(len(other.scales) for other in close)
    return [other for other in close if len(other.scales) == fewest]


def _explained(table: Table, rows: list[int]) -> Explanation:
    """A further direction of the part is added for as long as it explains much more."""

    def fit(chosen: list[int]) -> Explanation:
        scales = np.linalg.lstsq(table.effects[chosen].T, table.errors, rcond=1e-4)[0]
        left = np.square(table.errors - scales @ table.effects[chosen])
        named = {table.directions[row]: float(own) for row, own in zip(chosen, scales, strict=True)}
        return Explanation(named, np.bincount(table.tokens, left).astype(float))

    total, chosen = table.errors @ table.errors, list[int]()
    best = Explanation({}, np.array([total]))
    while len(chosen) < min(_MOST_PER_PART, len(rows)):
        fits = {row: fit([*chosen, row]) for row in rows if row not in chosen}
        row = min(fits, key=lambda row: fits[row].left.sum())
        gain, so_far = best.left.sum() - fits[row].left.sum(), total - best.left.sum()
        if chosen and not (gain > _WORTH_ADDING * so_far and _is_clearly_better(fits[row], best)):
            break
        chosen, best = [*chosen, row], fits[row]
    return best


def _is_clearly_better(one: Explanation, other: Explanation) -> bool:
    lead = other.left - one.left
    return bool(lead.sum() > _CLEARLY_BETTER * lead.std() * np.sqrt(len(lead)))
