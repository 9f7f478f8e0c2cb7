"""The verdicts of a run, summed up. Memory stays flat: the cases themselves wait in a file."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from vllm_spyre_tests._data.cases import Case
from vllm_spyre_tests._data.verdicts import Limits, Verdict
from vllm_spyre_tests._models import miniature

_DETAILED_FAILURES = 40
OUTCOMES = ("passed", "failed", "known_failure", "inconclusive", "skipped")
"""As they are shown. In `report.json` an inconclusive case is one of the skipped."""


def is_checked(verdict: Verdict) -> bool:
    """It ran to a verdict on some token, or did all that a run without a comparison can do."""
    if verdict.checked == "recorded":
        return True
    if verdict.outcome == "skipped":
        return False
    return verdict.checked == "liveness" or verdict.tokens_checked > 0


@dataclass
class Row:
    """One engine configuration."""

    backend: str
    mode: str
    model: str
    variant: str
    outcomes: Counter[str] = field(default_factory=Counter)
    checked: set[str] = field(default_factory=set)
    tokens: int = 0
    max_error: float | None = None
    limits: Limits = field(default_factory=Limits)
    skip_reason: str = ""
    architecture: str = ""

    @property
    def short_model(self) -> str:
        """Without its owner or folder. A miniature is never shown as its original."""
        prefix = miniature.PREFIX if self.model.startswith(miniature.PREFIX) else ""
        return prefix + self.model.removeprefix(prefix).rpartition("/")[2]

    def figures(self) -> tuple[str, str, str]:
        """The largest error, its limit, and the headroom between them."""
        limit, error = self.limits.headline, self.max_error
        headroom = (
            f"{limit / error:.{0 if limit > 10 * error else 1}f}x" if limit and error else "-"
        )
        return "-" if error is None else f"{error:.1e}", f"{limit:.1e}" if limit else "-", headroom

    def note(self) -> str:
        if "liveness" in self.checked:
            return "liveness only: NOT COMPARED with Hugging Face"
        if "recorded" in self.checked:
            return "recorded, not judged yet"
        if self.outcomes.keys() == {"skipped"}:
            return f"skipped: {self.skip_reason}"
        limits = self.limits
        if limits.origin in ("", "float32"):
            return ""
        if limits.relative:
            return _what_was_seen(limits)
        on = "probability " if limits.probability and not limits.logprob else ""
        mean = f", and {limits.mean_logprob:.2g} on the mean" if limits.mean_logprob else ""
        return f"{on}limit {limits.origin}{mean}"


def _what_was_seen(limits: Limits) -> str:
    """The engine's noise, and the smallest fault that would have shown above it."""
    parts = [f"limits {limits.origin}"]
    if limits.noise is not None and limits.noise_ratio is not None:
        parts.append(
            f"measured noise {limits.noise:.2g}, {limits.noise_ratio:.1f} times the format's"
        )
    if limits.pooling:
        parts.append(f"errors under {limits.pooling:.2g} stay hidden")
    else:
        parts.append(
            f"hidden are logprob errors under {limits.logprob:.2g} on one token or "
            f"{limits.mean_logprob:.2g} on the mean, and logits under {limits.slope:.1%} too large "
            f"or {limits.downward_slope:.1%} too small"
        )
    if limits.probability or limits.outer_pooling:
        parts.append(f"outer bound {limits.probability or limits.outer_pooling:.2g}")
    return "; ".join(parts)


class Tally:
    """Counts by engine, the first failures in full, and what every report must say."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, str, str, str], Row] = {}
        self._spool = tempfile.SpooledTemporaryFile(2**20, "w+")  # noqa: SIM115
        self.failures: list[Verdict] = []
        self.known: Counter[str] = Counter()
        self.inconclusive: Counter[str] = Counter()
        """How many cases each reason left inconclusive."""
        self.left: list[str] = []
        """The ids of the planned tests that have no case."""
        self.checked_something = False
        self.notices: dict[str, None] = {}
        self.versions: dict[str, str] = {}
        self.settings: dict[str, dict[str, Any]] = {}

    def add(self, case: Case, verdict: Verdict) -> None:
        key = (verdict.backend, verdict.model, verdict.mode, verdict.variant)
        row = self._rows.setdefault(
            key, Row(verdict.backend, verdict.mode, verdict.model, verdict.variant)
        )
        row.outcomes["inconclusive" if verdict.inconclusive else verdict.outcome] += 1
        self.checked_something |= is_checked(verdict)
        row.architecture = case.weights.architecture if case.weights else row.architecture
        row.tokens += verdict.tokens_checked
        if verdict.inconclusive:
            self.inconclusive[
                verdict.message.partition("\n")[0].removeprefix("inconclusive: ")
            ] += 1
        elif verdict.outcome != "skipped" or verdict.checked == "recorded":
            row.checked.add(verdict.checked)
        else:
            row.skip_reason = verdict.message
        if verdict.limits.origin:
            row.limits = verdict.limits
        if verdict.max_error is not None and verdict.outcome != "known_failure":
            row.max_error = max(row.max_error or 0.0, verdict.max_error)
        if verdict.outcome == "failed" and len(self.failures) < _DETAILED_FAILURES:
            self.failures.append(verdict)
        if verdict.outcome == "known_failure":
            self.known[verdict.message.partition("\n")[0].removeprefix("known failure ")] += 1
        self._note_setting(case)
        self._spool.write(json.dumps(_entry(verdict)) + "\n")

    @property
    def rows(self) -> list[Row]:
        return [self._rows[key] for key in sorted(self._rows)]

    @property
    def counts(self) -> dict[str, int]:
        """Each case is in one of these."""
        counts = {name: sum(row.outcomes[name] for row in self._rows.values()) for name in OUTCOMES}
        counts["known_failures"] = counts.pop("known_failure")
        return counts

    @property
    def summary(self) -> dict[str, int]:
        """For `report.json`, whose `skipped` includes the inconclusive."""
        summary = self.counts
        summary["skipped"] += summary["inconclusive"]
        return summary | {"tokens_checked": sum(row.tokens for row in self._rows.values())}

    def why_nothing(self) -> str:
        """For a run that checked nothing."""
        if not self._rows:
            return "there is no case"
        ran = {name for name, count in self.counts.items() if count} - {"skipped"}
        if not ran:
            return "every test skipped"
        if ran == {"inconclusive"} and self.summary["tokens_checked"]:
            return "every test that ran was inconclusive"
        return "no token was checked"

    def cases(self) -> Iterator[str]:
        """Each case's entry in `report.json`."""
        self._spool.seek(0)
        yield from (line.rstrip("\n") for line in self._spool)

    def close(self) -> None:
        self._spool.close()

    def _note_setting(self, case: Case) -> None:
        self.notices |= dict.fromkeys(case.notices)
        told = case.facts.compact() if case.facts else {}
        found = {name: told[name] for name in ("plugin_path", "platform") if name in told}
        for name, value in (case.versions | found).items():
            if value not in (seen := self.versions.setdefault(name, value)).split(", "):
                self.versions[name] = f"{seen}, {value}"
        if case.facts and case.weights:
            self.settings[
                " ".join(filter(None, [case.backend, case.mode, case.model, case.variant]))
            ] = {
                "computes_in": case.criteria.computes_in,
                "shapes": case.shapes.model_dump(mode="json"),
                "engine": case.facts.compact(),
                "reference": case.weights.compact(),
            }


def _entry(verdict: Verdict) -> dict[str, Any]:
    entry = json.loads(verdict.model_dump_json(exclude={"failure"}))
    return dict(entry) | {"tolerance": verdict.limits.headline}
