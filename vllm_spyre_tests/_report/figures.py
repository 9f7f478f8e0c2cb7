"""The figures of `qualify`: how each is estimated, and how it is shown."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from vllm_spyre_tests._base import intervals
from vllm_spyre_tests._base.intervals import Estimate, Groups
from vllm_spyre_tests._records.measurements import Sample


@dataclass(frozen=True)
class Figure:
    """One number of the page. `name` is its key in `report.json`, and that of its limit."""

    name: str
    label: str
    column: str
    """The figure is estimated from these values of each sample."""
    estimator: Callable[[Groups], Estimate]
    style: str
    should_be_high: bool = False
    least_change: float = 0.0
    """`compare` ignores a change that is smaller than this."""

    def of(self, samples: Iterable[Sample], of_the_format: bool = False) -> Estimate | None:
        tables = (sample.of_the_format if of_the_format else sample.values for sample in samples)
        groups = [table[self.column] for table in tables if self.column in table]
        return self.estimator(groups) if groups else None

    def number(self, value: float | None) -> str:
        return "?" if value is None else format(value, self.style)

    def text(self, estimate: Estimate | None) -> str:
        if not estimate:
            return ""
        value, low, high = map(self.number, (estimate.value, estimate.low, estimate.high))
        return f"{value} (too few samples)" if low == high == "?" else f"{value} ({low} to {high})"

    def is_surely_better(self, estimate: Estimate, than: float | None) -> bool:
        worst = estimate.low if self.should_be_high else estimate.high
        return None not in (worst, than) and self._is_better(worst, than)

    def is_surely_worse(self, estimate: Estimate, than: float | None) -> bool:
        best = estimate.high if self.should_be_high else estimate.low
        return None not in (best, than) and self._is_better(than, best)

    def _is_better(self, one: float | None, other: float | None) -> bool:
        assert one is not None
        assert other is not None
        return one > other if self.should_be_high else one < other


AGREEMENT = Figure(
    "top_token_agreement", "top token agrees", "agreement", intervals.share, ".1%", True, 0.002
)
KL_MEAN = Figure("kl_mean", "KL divergence, mean", "kl", intervals.mean, ".2g", least_change=1e-5)
QUALITY = (
    AGREEMENT,
    KL_MEAN,
    Figure(
        "kl_p99",
        "KL divergence, 99th percentile",
        "kl",
        intervals.percentile_99,
        ".2g",
        False,
        1e-4,
    ),
    Figure(
        "perplexity_ratio",
        "ratio of perplexities",
        "surprise",
        intervals.geometric_mean,
        ".4f",
        False,
        1e-3,
    ),
    Figure("cosine", "cosine", "cosine", intervals.mean, ".6f", True, 1e-5),
    Figure("ranking_agreement", "ranking agrees", "order", intervals.share, ".1%", True, 0.002),
)
UNLISTED = Figure("unlisted_probability", "outside the top 20", "unlisted", intervals.mean, ".0%")
INVARIANCE = (
    Figure(
        "changed_by_neighbours", "changes with its neighbours", "neighbours", intervals.share, ".0%"
    ),
    Figure("changed_by_cache_hit", "changes with a cache hit", "cache", intervals.share, ".0%"),
)
THROUGHPUT = Figure(
    "tokens_per_second", "tokens per second", "throughput", intervals.median, ".4g", True
)
SPEED = (
    Figure(
        "first_token_seconds", "seconds to the first token", "first_token", intervals.median, ".3g"
    ),
    Figure(
        "between_tokens_seconds",
        "seconds between tokens",
        "between_tokens",
        intervals.median,
        ".3g",
    ),
    THROUGHPUT,
)


def estimates(
    figures: Iterable[Figure], samples: Sequence[Sample], of_the_format: bool = False
) -> dict[Figure, Estimate]:
    """Return those of the figures that the samples have values for."""
    return {f: estimate for f in figures if (estimate := f.of(samples, of_the_format))}
