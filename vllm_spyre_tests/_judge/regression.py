"""Fits an engine's errors to the directions of a model's parts, by least squares.

An error is the engine's number minus Hugging Face's, and a direction is the way the logits move
when one part is scaled. A scale of 0.02 means 2% too large. `directions.py` has the overview.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vllm_spyre_tests._records.directions import Direction

Array = NDArray[np.float64]
Limit = Callable[[Direction, float], float]
"""This says how far rounding may scale a direction. The given scale's sign means up or down."""

MIN_SHARE = 0.02
"""A direction counts only if it explains this share of the errors' sum of squares."""
_MAX_ESTIMATES = 6
_SHARE_FOR_ROUNDING = 0.7
"""A model-wide direction within its limit goes first if it explains this share of the best's."""
_SHARE_TO_NAME = 0.06
"""A part is named only if it explains this share of the errors' sum of squares."""
_SMALL_SCALE, _SHARE_IF_LARGE, _LARGEST_SCALE = 0.25, 0.5, 1.2
"""A scale from `_SMALL_SCALE` up must explain `_SHARE_IF_LARGE`, and one over `_LARGEST_SCALE`
names no part.

A direction describes a small change, and many directions can mimic a part of a gross error.
"""
_MAX_DIRECTIONS_PER_PART, _WORTH_ADDING = 3, 0.15
"""A further direction must add this share to what a part's fit already explains."""
_CLEARLY_BETTER = 3.0
"""One fit is clearly better than another if it leads by this many standard errors."""


@dataclass(frozen=True)
class Table:
    """The errors of many numbers (logprobs or pooled values), and the directions to fit to them."""

    directions: Sequence[Direction]
    errors: Array
    effects: Array
    """For each direction, a row of how far each number moves per unit of scale."""
    requests: NDArray[np.intp]
    """For each number, the request that it belongs to."""
    tokens: NDArray[np.intp]
    """For each number, the token or the pooled result that it belongs to."""


@dataclass(frozen=True)
class Estimate:
    """The amount by which one direction seems to be scaled."""

    direction: Direction
    scale: float
    limit: float
    """The largest scale that rounding and chance explain together."""


@dataclass(frozen=True)
class Explanation:
    """The few directions of one part that fit the errors best."""

    scales: dict[Direction, float]
    left: Array
    """For each token, the sum of squares that these directions leave unexplained."""

    @property
    def main(self) -> Direction:
        return next(iter(self.scales))


def standard_errors(requests: int) -> float:
    """Return by how many standard errors an estimate must exceed its limit.

    Few requests estimate the standard error poorly, so the margin widens: 9 for 12 requests.
    """
    return 5 + 48 / requests


def estimates(table: Table, limit: Limit) -> list[Estimate]:
    """Return the directions that stand out, strongest first. Only the last can be over its limit.

    A direction that rounding explains is taken out of the errors before the next is looked for.
    """
    errors, effects, found = table.errors, table.effects, []
    count = len(np.unique(table.requests))
    for _ in range(_MAX_ESTIMATES):
        lengths = np.square(effects).sum(1)
        # Rule out a direction of which nothing is left once the earlier ones are taken out.
        lengths[lengths <= 1e-6 * np.square(table.effects).sum(1)] = np.inf
        scales = effects @ errors / lengths
        gains = scales * (effects @ errors)
        if not gains.max() > MIN_SHARE * (errors @ errors):
            break
        limits = [
            limit(direction, scale)
            for direction, scale in zip(table.directions, scales, strict=True)
        ]
        is_model_wide = np.array([direction.layer is None for direction in table.directions])
        fits_rounding = (
            is_model_wide
            & (np.abs(scales) <= limits)
            & (gains >= _SHARE_FOR_ROUNDING * gains.max())
        )
        best = int((gains * fits_rounding).argmax() if fits_rounding.any() else gains.argmax())
        chosen = effects[best]
        errors = errors - scales[best] * chosen
        # Residuals are summed by request, since those of one request are not independent.
        standard_error = (
            np.linalg.norm(np.bincount(table.requests, errors * chosen)) / lengths[best]
        )
        bound = limits[best] + standard_errors(count) * float(standard_error)
        found.append(Estimate(table.directions[best], float(scales[best]), bound))
        if abs(scales[best]) > bound:
            break
        effects = effects - np.outer(effects @ chosen / lengths[best], chosen)
    return found


def best_explanations(table: Table) -> list[Explanation]:
    """Return the part that fits the errors best, and each other that does not fit clearly worse.

    Of these, only those with the fewest directions are kept. The list is empty if no part explains
    enough of the errors to be named.
    """
    by_place = defaultdict(list)
    for row, direction in enumerate(table.directions):
        by_place[direction.place].append(row)
    every = sorted(
        (_fit_part(table, rows) for rows in by_place.values()), key=lambda e: e.left.sum()
    )
    share = 1 - every[0].left.sum() / (table.errors @ table.errors)
    scale = max(map(abs, every[0].scales.values()))
    if scale > _LARGEST_SCALE or share < (
        _SHARE_TO_NAME if scale < _SMALL_SCALE else _SHARE_IF_LARGE
    ):
        return []
    close = [other for other in every if not _is_clearly_better(every[0], other)]
    fewest = min(len(other.scales) for other in close)
    return [other for other in close if len(other.scales) == fewest]


def _fit_part(table: Table, rows: list[int]) -> Explanation:
    """Fit one part's directions, adding another for as long as it explains much more."""

    def fit(chosen: list[int]) -> Explanation:
        scales = np.linalg.lstsq(table.effects[chosen].T, table.errors, rcond=1e-4)[0]
        left = np.square(table.errors - scales @ table.effects[chosen])
        named = {
            table.directions[row]: float(scale) for row, scale in zip(chosen, scales, strict=True)
        }
        return Explanation(named, np.bincount(table.tokens, left).astype(float))

    total, chosen = table.errors @ table.errors, list[int]()
    best = Explanation({}, np.array([total]))
    while len(chosen) < min(_MAX_DIRECTIONS_PER_PART, len(rows)):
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
