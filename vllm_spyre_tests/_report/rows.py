"""The rows of the summary's table, which has one for each engine configuration.

An error is a measured difference from Hugging Face, and its limit is the largest that passes. The
noise is the error that rounding gives on a typical token.
"""

from collections import Counter
from dataclasses import dataclass, field

from vllm_spyre_tests._models import locate
from vllm_spyre_tests._records.recordings import PLUGIN_MODE, SkipCause
from vllm_spyre_tests._records.verdicts import Judgement, Limits, Verdict

OUTCOMES = ("passed", "failed", "known_failure", "inconclusive", "skipped")
"""The table shows these outcomes. In `report.json` an inconclusive test counts as skipped."""


@dataclass
class Row:
    """The counts and the figures of the tests that ran on one engine configuration."""

    backend: str
    mode: str
    model: str
    variant: str
    outcomes: Counter[str] = field(default_factory=Counter)
    checked: set[str] = field(default_factory=set)
    """This says how the tests were checked. "liveness" means that the engine only had to answer."""
    tokens: int = 0
    max_error: float | None = None
    limits: Limits = field(default_factory=Limits)
    skip_reason: str = ""
    skip_cause: SkipCause | None = None
    architecture: str = ""
    precision: str = ""
    smallest_fault: float | None = None
    """A typical layer's attention or MLP output would have to be off by this fraction to fail."""

    @property
    def short_model(self) -> str:
        """This is the model without its owner or folder. A miniature, which is a shrunken copy with
        generated weights, keeps its prefix, so that it is never taken for its original.
        """
        prefix = locate.prefix_of(self.model)
        return prefix + self.model.removeprefix(prefix).rpartition("/")[2]

    def add_figures(self, verdict: Verdict) -> None:
        """Add the figures of a test that `outcomes` already counts.

        The error and the limits are those of one test, which came closest to its limit, since limits
        differ between tests. Once a test has failed, only failed tests count.
        """
        if verdict.outcome == "failed" and self.outcomes["failed"] == 1:
            self.max_error = None
        elif verdict.outcome != "failed" and self.outcomes["failed"]:
            return
        if found := verdict.smallest_fault:
            self.smallest_fault = min(self.smallest_fault or found, found)
        limits = verdict.limits if verdict.limits.origin else self.limits  # "" if the test had none
        error = _error_of(verdict.failure) if verdict.failure else verdict.max_error
        if verdict.outcome == "known_failure":
            error = None
        if self.max_error is None or _share(error, limits) > self.share_of_limit:
            self.max_error, self.limits = error, limits

    @property
    def share_of_limit(self) -> float:
        return _share(self.max_error, self.limits)

    def figures(self) -> tuple[str, str, str]:
        """Format the largest error, its limit and, unless a test failed, their ratio."""
        limit, error, headroom = self.limits.headline, self.max_error, "-"
        if limit and (share := self.share_of_limit) and not self.outcomes["failed"]:
            headroom = f"{1 / share:.{0 if share < 0.1 else 1}f}x"
        return "-" if error is None else f"{error:.1e}", f"{limit:.1e}" if limit else "-", headroom

    def note(self) -> str:
        """Return the row's footnote, or "" if it needs none."""
        if "liveness" in self.checked:
            return "liveness only: NOT COMPARED with Hugging Face"
        if "recorded" in self.checked:
            return "recorded, not judged yet"
        if self.outcomes.keys() == {"skipped"}:
            return f"skipped: {self.skip_reason}"
        limits = self.limits
        if limits.origin in ("", "float32"):
            return ""
        if limits.relative:  # they are derived from the noise
            return _describe_limits_from_noise(limits, self.smallest_fault)
        on = "probability " if limits.probability and not limits.logprob else ""
        mean = f", and {limits.mean_logprob:.2g} on the mean" if limits.mean_logprob else ""
        return f"{on}limit {limits.origin}{mean}"


def _share(error: float | None, limits: Limits) -> float:
    return (error or 0) / (limits.headline or 1)


def _error_of(failure: Judgement) -> float | None:
    """Return the largest error of the wrong requests, or None if they asked for no logprobs."""
    wrong = {finding.request for finding in failure.findings}
    # A trace has one output's errors. A finding that names no request makes all of them count.
    traces = [trace for trace in failure.traces if wrong & {trace.request, None}]
    errors = [error for trace in traces for error in trace.errors]
    return max([*errors, *filter(None, [failure.worst_of_prompts])], default=None)


def _describe_limits_from_noise(limits: Limits, smallest_fault: float | None) -> str:
    parts = [f"limits {limits.origin}"]
    if limits.noise_ratio is not None:
        parts.append(f"the engine has {limits.noise_ratio:.1f} times that noise")
    if smallest_fault and smallest_fault < 1:
        parts.append(f"a layer that is {smallest_fault:.1%} off would show")
    elif smallest_fault:
        parts.append("there were too few tokens to show a layer that is a little off")
    return "; ".join(parts)


def by_precision(rows: list[Row]) -> dict[tuple[str, str], list[Row]]:
    """Group the engines that ran a test by their backend, and by how they were judged."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in (row for row in rows if row.outcomes.keys() != {"skipped"} or row.checked):
        precision = "no engine" if row.mode == PLUGIN_MODE else row.precision
        precision = "not judged yet" if "recorded" in row.checked else precision
        precision = "NOT COMPARED" if "liveness" in row.checked else precision
        groups.setdefault((row.backend, precision), []).append(row)
    return dict(sorted(groups.items(), key=lambda group: (group[0][0], -len(group[1]))))
