"""The 95% confidence intervals hold even though a run stops as soon as they decide. They treat
whole requests as independent, and not single tokens.
"""

# The tokens of one request are alike, so every function takes groups of values, and only the groups
# are taken to be independent. A run may decide only when it has 32 groups, then 64, 128 and so on.
# The k-th of those looks is allowed 1/(k(k+1)) of the 5%, which adds up to 5% over any number of
# looks. A run that ends between two looks, because its time is up, uses the share of the later one.

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vllm_spyre_tests._base.record import Record

Groups = Sequence[Sequence[float]]
FIRST_LOOK = 32
_RISK = 0.05
_FEWEST_GROUPS = 8
"""With fewer groups than this, an interval has no ends."""
_RESAMPLES = 4000


class Estimate(Record):
    """A value and its interval. An end is None if the data cannot bound it yet."""

    value: float
    low: float | None = None
    high: float | None = None


def is_look(groups: int) -> bool:
    return groups >= FIRST_LOOK and math.log2(groups / FIRST_LOOK).is_integer()


def _risk_at_each_end(groups: int) -> float:
    look = 1 + max(0, math.ceil(math.log2(groups / FIRST_LOOK)))
    return _RISK / (look * (look + 1)) / 2


def mean(groups: Groups) -> Estimate:
    """Take the wider of Student's interval and the studentised bootstrap's, at each end.

    The first is too short where a few groups have most of the sum, and the second where a few lie far
    out on both sides. The bootstrap gets half of the risk, since it cannot see a tail that was not drawn.
    """
    from scipy.stats import t

    values = np.array([np.mean(group) for group in groups])
    value, error = float(values.mean()), float(values.std())
    if len(values) < _FEWEST_GROUPS:
        return Estimate(value=value)
    generator = np.random.default_rng(0)
    resamples = (generator.choice(values, (_RESAMPLES // 20, len(values))) for _ in range(20))
    floor = error / len(values) + 1e-300  # A resample may have one value throughout.
    scores = [(drawn.mean(1) - value) / np.maximum(drawn.std(1), floor) for drawn in resamples]
    risk = _risk_at_each_end(len(values))
    student = t.isf(risk, len(values) - 1) / math.sqrt(len(values) - 1)
    below, above = np.maximum(np.quantile(scores, [1 - risk / 2, risk / 2]) * [1, -1], student)
    return Estimate(
        value=value, low=max(value - below * error, values.min()), high=value + above * error
    )


def geometric_mean(logarithms: Groups) -> Estimate:
    ends = mean(logarithms).model_dump(exclude_none=True)
    return Estimate(**{name: math.exp(min(end, 700)) for name, end in ends.items()})


def share(groups: Groups) -> Estimate:
    """Estimate the share of ones, by Clopper and Pearson's interval for the effective count."""
    value = float(np.mean([np.mean(group) for group in groups]))
    if len(groups) < _FEWEST_GROUPS:
        return Estimate(value=value)
    low, high = _exact_interval(value, _effective_count(groups), _risk_at_each_end(len(groups)))
    return Estimate(value=value, low=low, high=high)


def percentile_99(groups: Groups) -> Estimate:
    """Turn an interval for the share of values below it into one for the percentile itself.

    How much the large values cluster is measured on the largest twentieth, where there are enough.
    If the values are too few to bound it from above, a power law that fits those is carried on
    beyond the largest.
    """
    values = np.concatenate(groups)
    value, large = np.quantile(values, [0.99, 0.95], method="inverted_cdf")
    if len(groups) < _FEWEST_GROUPS:
        return Estimate(value=value)
    count = _effective_count([[float(one > large) for one in group] for group in groups])
    estimate = _quantile(values, 0.99, int(count), risk := _risk_at_each_end(len(groups)))
    if estimate.high is not None or large <= 0 or len(groups) < FIRST_LOOK:
        return estimate
    exponent, enough = np.log(values[values >= large] / large).mean(), math.log(risk, 0.99)
    return estimate.but(high=values.max() * (enough / int(count)) ** exponent)


def median(groups: Groups) -> Estimate:
    """This is for a count of groups that does not depend on their values, so it has one look."""
    values = np.array([np.mean(group) for group in groups])
    return _quantile(values, 0.5, len(values), _RISK / 2)


def _quantile(values: NDArray[np.float64], level: float, count: int, risk: float) -> Estimate:
    """Take the ends from the order statistics that `count` independent values would have."""
    from scipy.stats import binom

    below, above = binom.ppf([risk, 1 - risk], count, level)
    ordered, step = np.sort(values), len(values) / count
    return Estimate(
        value=np.quantile(values, level, method="inverted_cdf"),
        low=ordered[int((below - 1) * step)] if below else None,
        high=ordered[min(math.ceil((above + 1) * step), len(values)) - 1]
        if above < count
        else None,
    )


def _effective_count(groups: Groups) -> float:
    """Return how many independent zeros and ones would tell as much as these groups of them."""
    means, total = np.array([np.mean(group) for group in groups]), sum(map(len, groups))
    if not (variance := means.var(ddof=1) / len(means)):
        return total
    return float(np.clip(means.mean() * (1 - means.mean()) / variance, len(groups), total))


def _exact_interval(value: float, count: float, risk: float) -> tuple[float, float]:
    from scipy.stats import beta

    ones, zeros = value * count, (1 - value) * count
    return (
        float(beta.ppf(risk, ones, zeros + 1)) if ones else 0.0,
        float(beta.ppf(1 - risk, ones + 1, zeros)) if zeros else 1.0,
    )
