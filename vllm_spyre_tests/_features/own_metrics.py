"""The metrics and figures that a plugin adds to vLLM's, as far as its backend explains them."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import REGISTRY

from vllm_spyre_tests._base.terms import Counted, Figure
from vllm_spyre_tests._features.base import Feature
from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import Output, Transcript
from vllm_spyre_tests._vllm.scheduling import Work
from vllm_spyre_tests._vllm.stepper import RequestState, StepObserver, Stepper

_OF_OTHERS = ("vllm:", "python_", "process_")
_MAX_SECONDS = 24 * 3600
"""A duration beyond this is a point in time, or has the wrong unit."""
_CLOCK_ERROR = 1e-5
"""A float holds a date to under a microsecond, and a figure adds up a few of them."""
_TIMES_OF_STEPS: Sequence[tuple[Figure, Figure]] = (
    ("start of each prefill step", "seconds of each prefill step"),
    ("start of each decode step", "seconds of each decode step"),
)


@check(codes=["metrics.own"], area="metrics")
def own_metrics(evidence: Evidence) -> Result | None:
    """After each decode step, the plugin's own metrics agree with the steps that the kit saw.

    The check applies offline with `disable_log_stats = false`, if no request is aborted or has
    several samples.
    """
    transcript, meanings = evidence.transcript, evidence.claims.own_metrics
    is_plain = all(r.n == 1 and r.aborted_at is None for r in transcript.requests)
    if not (meanings and transcript.counts and is_plain):
        return None
    result = Result()
    for step, counts in _counts_by_step(transcript):
        for name, meaning in meanings.items():
            result.tokens += 1
            if (got := transcript.own_metrics.get(step, {}).get(name)) != counts[meaning]:
                text = f"after step {step}, {name} is {got}, and should be {counts[meaning]}"
                result.fail(
                    None, "metrics.own", text, words=name, got=got, expected=counts[meaning]
                )
        if result.findings:
            break
    return result if result.tokens else None


def _counts_by_step(transcript: Transcript) -> Iterator[tuple[int, dict[Counted, int]]]:
    before = pauses = resumes = 0
    for step in (step for step in transcript.steps if step.decoded and not step.prefilled):
        paused = len(transcript.paused_decodes(step))
        pauses, resumes = pauses + max(paused - before, 0), resumes + max(before - paused, 0)
        decoding = sum(transcript[index].token_steps[-1] > step.number for index in step.decoded)
        yield (
            step.number,
            {"decoding": decoding, "paused": paused, "pauses": pauses, "resumes": resumes},
        )
        before = paused


@check(codes=["metrics.figure"], area="metrics")
def own_figures(evidence: Evidence) -> Result | None:
    """The figures that the plugin returns with a request agree with that request's steps."""
    transcript, result = evidence.transcript, Result()
    for answer in evidence.answers if transcript.steps else ():
        output = answer.output
        if not output.own_figures or answer.request.n > 1 or output.aborted is not None:
            continue
        names = {meaning: name for name, meaning in evidence.claims.own_figures.items()}
        got = {meaning: output.own_figures.get(name) for meaning, name in names.items()}
        result.tokens += len(got)
        wrong = [m for m, value in got.items() if not _fits_the_steps(value, m, output, transcript)]
        for meaning in wrong or _at_odds_with_the_times(got):
            text = f"its {names[meaning]} is {got[meaning]}, which cannot be its {meaning}"
            result.fail(output, "metrics.figure", text, words=names[meaning])
    return result if result.tokens else None


def _at_odds_with_the_times(got: Mapping[Figure, Any]) -> Iterator[Figure]:
    """Yield each figure that does not follow from the starts and durations of the steps."""
    prefills, decodes = (
        list(zip(got.get(starts, ()), got.get(seconds, ()), strict=False))
        for starts, seconds in _TIMES_OF_STEPS
    )
    if not prefills:
        return
    steps = prefills + decodes
    for number, (one, following) in enumerate(itertools.pairwise(steps)):
        if sum(one) > following[0] + _CLOCK_ERROR:
            yield _TIMES_OF_STEPS[number >= len(prefills)][1]
    busy, whole = sum(seconds for _, seconds in prefills), sum(prefills[-1]) - prefills[0][0]
    sums: dict[Figure, float] = {
        "seconds in prefill steps": busy,
        "seconds of the whole prefill": whole,
        "seconds between prefill steps": whole - busy,
    }
    yield from (m for m, total in sums.items() if abs(got.get(m, total) - total) > _CLOCK_ERROR)
    pauses = got.get("start of each pause", ()), got.get("seconds of each pause", ())
    gaps = [(sum(one), following[0]) for one, following in itertools.pairwise(steps)]
    for start, seconds in zip(*pauses, strict=False):
        if not any(
            a - _CLOCK_ERROR <= start <= start + seconds <= b + _CLOCK_ERROR for a, b in gaps
        ):
            yield "start of each pause"


def _fits_the_steps(got: Any, meaning: Figure, output: Output, transcript: Transcript) -> bool:
    assert transcript.bounds
    prefills = len(output.prefill_steps)
    decodes = [step for step in transcript.steps if output.request in step.decoded]
    if meaning == "prefill steps":
        return bool(got == prefills)
    if meaning == "share of chunks skipped":
        chunks = math.ceil(
            len(transcript.requests[output.request].prompt) / transcript.bounds.tokens
        )
        return isinstance(got, float) and math.isclose(got, 1 - prefills / chunks)
    if meaning == "whether it waited for blocks":
        waited = any(output.request in step.waiting for step in transcript.steps)
        return got is False or (got is True and waited)
    if " each " not in meaning:
        return isinstance(got, float) and 0 <= got < _MAX_SECONDS
    count = prefills * ("decode" not in meaning) + len(decodes) * ("prefill" not in meaning)
    if "pause" in meaning:
        count = len(transcript.pauses(output.request))
    if not isinstance(got, list) or len(got) != count:
        return False
    if meaning.startswith("seconds"):
        return all(0 < seconds < _MAX_SECONDS for seconds in got)
    if meaning.startswith("start"):
        return all(0 < b - a < _MAX_SECONDS for a, b in itertools.pairwise(got))
    if meaning.startswith("length"):
        return all(n >= step.longest for n, step in zip(got[prefills:], decodes, strict=True))
    block = transcript.bounds.block
    own = (step.lengths[step.decoded.index(output.request)] for step in decodes)
    return got == [
        math.ceil(step.longest / block) - math.ceil(length / block)
        for step, length in zip(decodes, own, strict=True)
    ]


class _OwnMetrics(StepObserver):
    """Reads every metric but vLLM's and Python's. A counter counts from the scenario's start."""

    name = "metrics"

    def begin(self) -> None:
        self._by_step: dict[int, dict[str, int]] = {}
        self._at_first = self._now() if self.stepper.engine.log_stats else {}

    def after_step(
        self, number: int, live: list[RequestState], ran: list[tuple[RequestState, Work]]
    ) -> None:
        if self._at_first:
            self._by_step[number] = {
                name: value - self._at_first.get(name, 0) * name.endswith("_total")
                for name, value in self._now().items()
            }

    def read(self, outputs: Sequence[Output]) -> dict[str, Any]:
        return {"own_metrics": self._by_step}

    def _now(self) -> dict[str, int]:
        families = (f for f in REGISTRY.collect() if not f.name.startswith(_OF_OTHERS))
        samples = itertools.chain.from_iterable(family.samples for family in families)
        return {s.name: int(s.value) for s in samples if not s.name.endswith("_created")}


class OwnMetrics(Feature):
    """`Backend.own_metrics` and `Backend.own_figures` say what there is."""

    checks = (own_metrics, own_figures)

    def claims(self, spec: EngineSpec) -> dict[str, Any]:
        return {"own_metrics": spec.backend.own_metrics, "own_figures": spec.backend.own_figures}

    def engine_variables(self, spec: EngineSpec) -> dict[str, str]:
        logs_statistics = spec.engine_args.get("disable_log_stats") is False
        return dict(spec.backend.variables_for_figures) if logs_statistics else {}

    def output_fields(self, request: Request, result: Any) -> dict[str, Any]:
        tables = {} if request.kv_transfer_params else getattr(result, "kv_transfer_params", None)
        inner = (table for table in (tables or {}).values() if isinstance(table, dict))
        return {"own_figures": {name: value for table in inner for name, value in table.items()}}

    def observers(self, stepper: Stepper) -> Sequence[StepObserver]:
        return [_OwnMetrics(stepper)]
