"""Whether unseeded draws follow their distributions, and are independent.

Each test is a bet against the hypothesis that the engine samples correctly. A bet multiplies its
stake by a factor whose expectation is at most 1 under that hypothesis, whatever came before. By
Markov's inequality the stake ends above 1/a with probability at most a, for any number of draws.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from vllm_spyre_tests._data.verdicts import Finding

FALSE_ALARM_RATE = 1e-9
_POWERS = (0.35, 0.5, 0.7, 0.85, 1.2, 1.4, 2.0, 3.0)
_STAKES = (0.03, 0.1, 0.5, 0.9)


@dataclass(frozen=True)
class Draw:
    row: int
    position: int
    step: int | None
    token: int
    before: float
    """The mass of all likelier tokens."""
    mass: float
    slack: float
    """The log of the factor by which rounding may have raised a probability."""
    settings: str


def check_draws(draws: Sequence[Draw]) -> Iterator[Finding]:
    groups = defaultdict(list)
    for draw in draws:
        groups[draw.settings].append(draw)
    bets = {
        f"{len(group)} draws with {settings} do not follow the distribution": _fit(group)
        for settings, group in groups.items()
    }
    bets |= {
        "requests draw the same tokens at the same position too often": _echo(
            draws, lambda draw: (draw.position, draw.row)
        ),
        "requests draw the same tokens in the same step too often": _echo(
            draws, lambda draw: (draw.step or draw.position, draw.row)
        ),
        "a request repeats its last draw too often": _echo(draws, lambda d: (d.row, d.position)),
    }
    for claim, evidence in bets.items():
        if evidence > math.log(len(bets) / FALSE_ALARM_RATE):
            chance = f"by chance: under 1e-{evidence / math.log(10):.0f}"
            yield Finding(kind="distribution", message=f"{claim} ({chance})")


def _fit(draws: Sequence[Draw]) -> float:
    """With tokens laid on [0, 1] by rank, a right draw is uniform. Bet on a tilt to either end."""

    def gain(draw: Draw, power: float, mirrored: bool) -> float:
        if draw.mass < 1e-12:
            return 0.0
        low = max(0.0, 1 - draw.before - draw.mass if mirrored else draw.before)
        tilted = (low + draw.mass) ** power - low**power
        return math.log(max(tilted / draw.mass, 1e-300)) - draw.slack

    return _mixture([sum(gain(d, p, m) for d in draws) for p in _POWERS for m in (False, True)])


def _echo(draws: Sequence[Draw], place: Callable[[Draw], tuple[int, int]]) -> float:
    """Bet that each draw repeats the one before it, among draws that share `place(draw)[0]`."""
    ordered = sorted(draws, key=place)
    pairs = [(a, b) for a, b in zip(ordered, ordered[1:]) if place(a)[0] == place(b)[0]]  # noqa: B905, RUF007

    def gain(first: Draw, second: Draw, stake: float) -> float:
        won = math.exp(-second.slack) / max(second.mass, 1e-300) * (first.token == second.token)
        return math.log(1 - stake + stake * won)

    return _mixture([sum(gain(*pair, stake) for pair in pairs) for stake in _STAKES])


def _mixture(logs: Sequence[float]) -> float:
    top = max(logs)
    return top + math.log(sum(math.exp(value - top) for value in logs) / len(logs))
