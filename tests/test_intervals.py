"""The intervals hold the true value as often as they say, however early a run stops."""

import numpy as np
import pytest

from vllm_spyre_tests._base import intervals

RUNS, TOKENS = 200, 24


def divergences(random, requests):
    """Most of the sum is in a few tokens, and a request's tokens are alike."""
    return np.exp(random.normal(0, 0.7, (requests, 1)) + random.normal(0, 1.2, (requests, TOKENS)))


def clustered(random, requests):
    return np.exp(random.normal(0, 1.2, (requests, 1)) + random.normal(0, 0.7, (requests, TOKENS)))


def agreements(random, requests):
    return 1.0 * (random.random((requests, TOKENS)) < random.beta(19, 1, (requests, 1)))


def surprises(random, requests):
    return 0.02 + 0.1 * random.standard_t(4, (requests, 1))


@pytest.mark.parametrize(
    ("estimator", "draw", "truth"),
    [
        (intervals.mean, divergences, np.exp((0.7**2 + 1.2**2) / 2)),
        (intervals.percentile_99, divergences, np.exp(2.3263 * np.hypot(0.7, 1.2))),
        (intervals.percentile_99, clustered, np.exp(2.3263 * np.hypot(1.2, 0.7))),
        (intervals.share, agreements, 0.95),
        (intervals.geometric_mean, surprises, np.exp(0.02)),
    ],
)
def test_the_truth_is_within_every_look_in_95_runs_of_100(estimator, draw, truth):
    random, misses, widths = np.random.default_rng(1), 0, []
    for _ in range(RUNS):
        groups = draw(random, 128).tolist()
        looks = [estimator(groups[:count]) for count in (32, 64, 128)]
        misses += any(not (e.low or -np.inf) <= truth <= (e.high or np.inf) for e in looks)
        widths.append((looks[-1].high or np.inf) - looks[-1].low)
    print(f"{estimator.__name__}: {RUNS - misses} of {RUNS}")
    assert misses <= 0.05 * RUNS
    assert np.median(widths) < (6 if estimator is intervals.percentile_99 else 1) * truth


@pytest.mark.parametrize("rounds", [6, 20, 60])
def test_a_median_is_within_its_interval(rounds):
    random = np.random.default_rng(rounds)
    found = [intervals.median(random.lognormal(0, 1, (rounds, 1)).tolist()) for _ in range(1000)]
    assert 940 <= sum(estimate.low <= 1 <= estimate.high for estimate in found) < 1000


@pytest.mark.parametrize("name", ["mean", "share", "percentile_99", "median", "geometric_mean"])
def test_a_few_samples_bound_nothing(name):
    estimate = getattr(intervals, name)([[1.0, 0.0]] * 3)
    assert (estimate.low, estimate.high) == (None, None)


def test_a_run_decides_only_at_doublings():
    assert [count for count in range(1, 300) if intervals.is_look(count)] == [32, 64, 128, 256]
