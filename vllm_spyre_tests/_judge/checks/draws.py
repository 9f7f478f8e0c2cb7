"""Sampled tokens that cannot be replayed from a seed follow their distributions, independently.

Each statistical test is a bet against the hypothesis that the engine samples correctly. A bet
multiplies its stake by a factor whose expectation is at most 1 under that hypothesis, whatever came
before. By Markov's inequality the stake ends above 1/a with probability at most a, for any number
of draws. Outputs with one seed share their random numbers, so no bet takes more than one of them.

A right engine fails with a probability under 1e-9.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._judge.sampler import Draw, choices
from vllm_spyre_tests._records.findings import Finding

FALSE_ALARM_RATE = 1e-9
_POWERS = (0.35, 0.5, 0.7, 0.85, 1.2, 1.4, 2.0, 3.0)
"""`_bet_on_tilt` bets, for each power p, that draws have the density `p * u ** (p - 1)`."""
_STAKES = (0.03, 0.1, 0.5, 0.9)
"""`_bet_on_repeats` tries each of these as the fraction of its stake to risk on a draw."""
_TINY = 1e-300


@dataclass(frozen=True, kw_only=True)
class Drawn:
    """A draw, and where it happened."""

    draw: Draw
    token: int
    row: int
    """The index of the output that the token belongs to."""
    position: int
    step: int | None = None
    seed: int | None = None
    settings: str = ""


@check(codes=["distribution"], area="sampler", noisy=True)
def draws(evidence: Evidence) -> Result | None:
    drawn, applies = [], False
    for row, answer in enumerate(evidence.answers):
        request, output = answer.request, answer.output
        settings = str(request.without("seed", "n").settings) if request.temperature else ""
        for step, choice in zip(answer.steps, choices(evidence, answer), strict=True):
            if request.temperature and not step.expected.seed_noise and not request.constraint:
                applies = True
            if choice.draw:
                drawn.append(
                    Drawn(
                        draw=choice.draw,
                        token=step.token,
                        row=row,
                        position=step.position,
                        step=output.step_of(step.position),
                        seed=request.seed_of(output.sample),
                        settings=settings,
                    )
                )
    if not applies:
        return None
    return Result(
        tokens=sum(one.draw.sharp for one in drawn), findings=distribution_findings(drawn)
    )


def distribution_findings(drawn: Sequence[Drawn]) -> list[Finding]:
    """Return a finding for each bet that has won more from the engine than chance allows."""
    # A draw is sharp if its distribution is known closely. A payout is cut by the draw's `slack`,
    # the uncertainty of its log probability, so the other draws get a bet of their own.
    groups = defaultdict(list)
    for one in drawn:
        groups[one.settings, one.draw.sharp].append(one)
    bets = [
        (
            f"{len(group)} draws with {settings} do not follow the distribution",
            _bet_on_tilt(_with_distinct_seeds(group)),
        )
        for (settings, _), group in groups.items()
    ]
    independent = _with_distinct_seeds(drawn)
    bets += [
        (
            "requests draw the same tokens at the same position too often",
            _bet_on_repeats(independent, lambda d: (d.position, d.row)),
        ),
        (
            "requests draw the same tokens in the same step too often",
            _bet_on_repeats(independent, lambda d: (d.step or d.position, d.row)),
        ),
        (
            "a request repeats its last draw too often",
            _bet_on_repeats(independent, lambda d: (d.row, d.position)),
        ),
    ]
    return [
        Finding(
            code="distribution", message=f"{claim} (by chance: under 1e-{won / math.log(10):.0f})"
        )
        for claim, won in bets
        if won > math.log(len(bets) / FALSE_ALARM_RATE)
    ]


def _with_distinct_seeds(drawn: Sequence[Drawn]) -> list[Drawn]:
    """Leave out the outputs whose seed an earlier output has."""
    first: dict[int, int] = {}
    return [d for d in drawn if d.seed is None or first.setdefault(d.seed, d.row) == d.row]


def _bet_on_tilt(drawn: Sequence[Drawn]) -> float:
    """Bet that the draws lean to either end of [0, 1], or away from it. Return the log payout.

    With all tokens laid out on that interval by probability, a right draw falls uniformly on it.
    The drawn token takes up `mass`, with `before` to its left and `after` to its right.
    """
    mass = np.array([max(one.draw.mass, _TINY) for one in drawn])
    slack = sum(one.draw.slack for one in drawn)
    winnings = []
    for distances in ([one.draw.before for one in drawn], [one.draw.after for one in drawn]):
        far = np.array(distances) + mass
        share = np.minimum(mass / far, 1 - 1e-16)
        for power in _POWERS:
            # This is the log of the mean of `power * u ** (power - 1)` over the token's interval.
            gains = power * np.log(far) + np.log(-np.expm1(power * np.log1p(-share))) - np.log(mass)
            winnings.append(float(gains.sum()) - slack)
    return _mixture(winnings)


def _bet_on_repeats(drawn: Sequence[Drawn], place: Callable[[Drawn], tuple[int, int]]) -> float:
    """Bet that each draw repeats the one before it. `place` gives its (group, order in group)."""
    neighbours = itertools.pairwise(sorted(drawn, key=place))
    payouts = [
        math.exp(-b.draw.slack) / max(b.draw.mass, _TINY) if a.token == b.token else 0.0
        for a, b in neighbours
        if place(a)[0] == place(b)[0]
    ]
    return _mixture([sum(math.log(1 - s + s * payout) for payout in payouts) for s in _STAKES])


def _mixture(logs: Sequence[float]) -> float:
    """Return the log payout of a stake that is split evenly among bets with these log payouts."""
    return float(np.logaddexp.reduce(logs)) - math.log(len(logs))
