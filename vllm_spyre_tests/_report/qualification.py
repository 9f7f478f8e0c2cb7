"""`qualify` adds its figures and its verdict to the report.

In `report.json`, `verdict` is `pass`, `fail` or `cannot tell`, and null for any other command. Each
figure is `{"value", "low", "high"}`, with a 95% interval whose end is null if it is not known yet.

- `quality` has an entry for each `engine`, with its `verdict`, the `reasons` for that, its `limits`
  and its number of `samples`. `inputs` is a digest of the texts and the sizes. A decoder has
  `top_token_agreement`, `kl_mean`, `kl_p99`, `perplexity_ratio` and `unlisted_probability`, and a
  pooling model `ranking_agreement` and, for embeddings, `cosine`. The same figures are in
  `format_alone`, and in each entry of `by_kind` and `by_position`. `changed_by_neighbours` and
  `changed_by_cache_hit` are shares of greedy answers.
- `speed` has an entry for each `engine` and `load`, which is the number of requests that are sent
  at once. It has `first_token_seconds`, `between_tokens_seconds` and `tokens_per_second`, the
  `requests`' sizes, the number of `rounds`, `start_seconds` and the `machine`. `yardstick_seconds`
  is the time of a fixed piece of work, which grows when the machine is busy.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Literal, TypeVar

from vllm_spyre_tests._base.intervals import Estimate
from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._records.measurements import Measurement, Sample, Subject
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._records.verdicts import Verdict
from vllm_spyre_tests._report import figures
from vllm_spyre_tests._report.figures import Figure, estimates

K = TypeVar("K")
Decision = Literal["fail", "cannot tell", "pass"]
_Estimates = dict[Figure, Estimate]
_LEAVE_ANSWERS_RIGHT = {"schedule", "metrics", "compilation", "growth", "blocks"}
"""A known failure with only these kinds of finding does not keep a model from shipping."""
_FIRST_POSITIONS = 64
"""The ranges of positions begin with one of this size, and each ends four times as far on."""


def worst_of(decisions: Iterable[Decision]) -> Decision:
    given = set(decisions)
    return "fail" if "fail" in given else "cannot tell" if "cannot tell" in given else "pass"


class Qualification:
    """One engine's samples."""

    def __init__(self, recording: Recording, measurement: Measurement) -> None:
        parts = recording.backend, recording.mode, recording.model, recording.variant
        self.engine, self.first = " ".join(filter(None, parts)), measurement
        self.precision = recording.claims.computes_in
        self.samples = defaultdict[Subject, list[Sample]](list)
        self.wrong_rounds: dict[str, list[str]] = {}
        """In these rounds a check failed, or the engine crashed. Each has its kinds of finding."""
        self._unjudged: dict[str, None] = {}
        self._must_hit = Capability.PREFIX_CACHING in recording.claims.capabilities
        self._rounds: set[str] = set()
        self._yardsticks: list[float] = []

    def add(self, recording: Recording, measurement: Measurement, verdict: Verdict) -> None:
        findings = set(verdict.findings)
        if verdict.outcome == "known_failure":
            findings -= _LEAVE_ANSWERS_RIGHT
        if findings == {"error"} or (
            verdict.outcome == "skipped" and verdict.checked != "recorded"
        ):
            self._unjudged[verdict.message.partition("\n")[0]] = None
        is_wrong = bool(findings - {"error"})
        if is_wrong:
            self.wrong_rounds[recording.id] = sorted(findings - {"error"})
        # Every run draws the same requests, so a second run's samples are no new evidence.
        if recording.id not in self._rounds and (measurement.subject == "quality" or not is_wrong):
            self.samples[measurement.subject] += verdict.samples
            self._yardsticks += filter(None, [measurement.yardstick_seconds])
        self._rounds.add(recording.id)

    @property
    def quality(self) -> _Estimates:
        return estimates(figures.QUALITY, self.samples["quality"])

    @property
    def format_alone(self) -> _Estimates:
        return estimates(figures.QUALITY, self.samples["quality"], of_the_format=True)

    @property
    def unlisted(self) -> _Estimates:
        return estimates([figures.UNLISTED], self.samples["quality"])

    @property
    def invariance(self) -> _Estimates:
        return estimates(figures.INVARIANCE, self.samples["invariance"])

    @property
    def by_kind(self) -> dict[str, list[Sample]]:
        return self._split("quality", lambda sample: sample.kind)

    @property
    def by_position(self) -> dict[str, list[Sample]]:
        ranges = self._split("quality", lambda sample: _range_of(sample.position))
        return {f"{first} to {last}": samples for (first, last), samples in ranges.items()}

    @property
    def by_load(self) -> dict[int, list[Sample]]:
        return self._split("speed", lambda sample: sample.position)

    def limit(self, figure: Figure) -> float | None:
        limit: float | None = getattr(self.first.limits, figure.name, None)
        return limit

    def of_quality(self) -> Decision:
        """Decide by the quality alone."""
        decided = [self.decision(*pair) for pair in self.quality.items()]
        return worst_of(decided) if decided else "cannot tell"

    def decision(self, figure: Figure, estimate: Estimate) -> Decision:
        if figure.is_surely_worse(estimate, self.limit(figure)):
            return "fail"
        return "pass" if figure.is_surely_better(estimate, self.limit(figure)) else "cannot tell"

    def verdict(self) -> tuple[Decision, list[str]]:
        """Return the verdict, and the reasons for it unless it is a pass."""
        doubts = list(self._doubts())
        worst = worst_of(decision for decision, _ in doubts)
        return worst, [reason for decision, reason in doubts if decision == worst]

    def _doubts(self) -> Iterator[tuple[Decision, str]]:
        if rounds := self.wrong_rounds:
            kinds = sorted({f"[{kind}]" for kinds in rounds.values() for kind in kinds})
            yield "fail", f"{len(rounds)} round(s) of requests failed with {', '.join(kinds)}"
        yield from (("cannot tell", f"a round was not judged: {why}") for why in self._unjudged)
        if not self.quality:
            yield "cannot tell", "no answer was compared with Hugging Face's"
        limited = [(figure, estimate, "") for figure, estimate in self.quality.items()]
        for figure in (figure for figure in figures.SPEED if self.limit(figure)):
            loads = [*self.by_load.items()][-1 if figure is figures.THROUGHPUT else 0 :]
            found = [(figure, e, f" at load {n}") for n, at in loads if (e := figure.of(at))]
            limited += found
            if not found:
                yield "cannot tell", f"{figure.label} has a limit, and was not measured"
        for figure, estimate, where in limited:
            if (decision := self.decision(figure, estimate)) != "pass":
                limit = figure.number(self.limit(figure))
                yield decision, f"{figure.label}{where}: {figure.text(estimate)}, limit {limit}"
        if self.first.limits.batch_invariant:
            if not self.invariance.keys() >= {*figures.INVARIANCE[: 1 + self._must_hit]}:
                yield "cannot tell", "batch invariance is claimed, and not all of it was measured"
            for figure, estimate in self.invariance.items():
                if estimate.value:
                    yield "fail", f"batch invariance is claimed, and an answer {figure.label}"

    def quality_as_json(self) -> dict[str, Any]:
        verdict, reasons = self.verdict()
        breakdowns = {
            name: {
                key: {"samples": len(samples), **_as_json(estimates(figures.QUALITY, samples))}
                for key, samples in parts.items()
            }
            for name, parts in {"by_kind": self.by_kind, "by_position": self.by_position}.items()
        }
        return {
            "engine": self.engine,
            "verdict": verdict,
            "reasons": reasons,
            "limits": self.first.limits.model_dump(),
            "inputs": self.first.inputs,
            "samples": len(self.samples["quality"]),
            **_as_json(self.quality | self.unlisted | self.invariance),
            "format_alone": _as_json(self.format_alone),
            **breakdowns,
        }

    def speed_as_json(self) -> Iterator[dict[str, Any]]:
        yardstick = statistics.median(self._yardsticks) if self._yardsticks else None
        for load, samples in self.by_load.items():
            yield {
                "engine": self.engine,
                "load": load,
                "requests": samples[0].kind,
                "rounds": len(samples),
                **_as_json(estimates(figures.SPEED, samples)),
                "start_seconds": self.first.start_seconds,
                "machine": self.first.machine,
                "yardstick_seconds": yardstick,
            }

    def _split(self, subject: Subject, key: Callable[[Sample], K]) -> dict[K, list[Sample]]:
        parts = defaultdict[Any, list[Sample]](list)
        for sample in self.samples[subject]:
            parts[key(sample)].append(sample)
        return dict(sorted(parts.items()))


def _range_of(position: int) -> tuple[int, int]:
    first, end = 0, _FIRST_POSITIONS
    while position >= end:
        first, end = end, 4 * end
    return first, end - 1


def _as_json(found: Mapping[Figure, Estimate]) -> dict[str, Any]:
    return {figure.name: estimate.model_dump() for figure, estimate in found.items()}
