"""Works out what a test showed of each row of the support matrix.

A row is a feature, such as `chunked_prefill`. It counts only where it took effect. A `Use` has the
features of one request, and a state such as "works". A scenario is a list of the test's own
requests, and a probe is the plain requests after it. An inspection needs no request, and looks at
the log or the shutdown.
"""

from collections.abc import Collection, Iterator, Sequence

from vllm_spyre_tests._base.terms import POOLING_KINDS, Capability, Mode
from vllm_spyre_tests._judge.hooks import JudgeHooks
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._records.support import GENERATION, ROW_OF_A_CALL, Use
from vllm_spyre_tests._records.transcripts import Output, Transcript
from vllm_spyre_tests._records.verdicts import Verdict

_KINDS_OF_NO_ROW = {"growth", "metrics", "blocks"}
"""Failures of these kinds leave every answer right, so they count against no row."""
_ROWS_BY_INSPECTION = {"shutdown": ("shutdown", "control"), "log": ("resources",)}


def uses_in(recording: Recording, verdict: Verdict, features: Sequence[JudgeHooks]) -> list[Use]:
    return list(dict.fromkeys(_Reader(recording, verdict, features).uses()))


class _Reader:
    """Reads the uses out of one test's recording and its verdict."""

    def __init__(
        self, recording: Recording, verdict: Verdict, features: Sequence[JudgeHooks]
    ) -> None:
        self._recording, self._verdict, self._features = recording, verdict, features
        self._scenarios = [t for t in recording.transcripts if t.role == "scenario"]
        rows = [row for feature in features for row in feature.rows]
        self._row_by_kind = {kind: row.name for row in rows for kind in row.finding_kinds}
        per_request = {row.name for row in rows if row.per_request}
        self._common_rows = _engine_rows(recording) | ({*recording.started_with} - per_request)

    def uses(self) -> Iterator[Use]:
        recording, verdict = self._recording, self._verdict
        if recording.refused:
            yield Use(features={recording.refused}, state="refused")
        elif verdict.outcome in ("failed", "known_failure") and verdict.findings:
            if {*verdict.findings} <= self._row_by_kind.keys():
                for kind in verdict.findings:
                    yield Use(features={self._row_by_kind[kind]}, state="fails")
            elif recording.transcripts and not {*verdict.findings} <= _KINDS_OF_NO_ROW:
                yield from self._failing()
        elif verdict.checked == "compared":
            for transcript in self._scenarios:
                yield from self._working_or_refused(transcript)
        for inspection in recording.inspections:
            saw_something = inspection.count > 0
            for row in _ROWS_BY_INSPECTION.get(inspection.name, ()) if saw_something else ():
                yield Use(features={row}, state="fails" if inspection.findings else "works")
        for check in verdict.checks:
            yield from (Use(features={name}, state="ignored") for name in check.ignored)

    def _working_or_refused(self, transcript: Transcript) -> Iterator[Use]:
        passed, claimed = self._verdict.outcome == "passed", self._recording.claims.capabilities
        for call in transcript.calls:
            if call.refused or (passed and call.effect):
                row = ROW_OF_A_CALL[call.name]
                yield Use(features={row}, state="refused" if call.refused else "works")
        for output, rows in self._rows_by_output(transcript):
            request = transcript.requests[output.request]
            undeclared = request.refusable(claimed)
            if output.refusal is not None:
                # With `refused`, the test made the request invalid on purpose.
                causes = () if request.refused else undeclared
                yield from (Use(features={name}, state="refused") for name in causes)
                if fields := _fields(output, {*causes, *request.extra_fields, "dimensions"}):
                    yield Use(features=(), fields=fields, state="refused")
            elif passed and (output.tokens or output.vector) and not request.refused:
                unjudged = undeclared & {Capability.SEEDS}  # Nothing shows that a seed took effect.
                yield Use(features=rows - unjudged, fields=_fields(output), state="works")

    def _failing(self) -> Iterator[Use]:
        """Yield a use for each wrong output, or one for the whole test if no output is to blame."""
        failure, scenarios = self._verdict.failure, self._scenarios
        wrong: list[tuple[Collection[str], Collection[str]]] = []
        if failure and failure.transcript.role != "probe":
            scenarios = [failure.transcript]
            named = {(finding.request, finding.sample) for finding in failure.findings}
            every = self._rows_by_output(failure.transcript)
            wrong = [
                (rows, _fields(out)) for out, rows in every if (out.request, out.sample) in named
            ]
        requests = [request for transcript in scenarios for request in transcript.requests]
        # Any feature that ran beside a wrong output may be its cause.
        beside = frozenset(self._common_rows).union(
            self._recording.started_with,
            *(request.matrix_rows for request in requests),
            (ROW_OF_A_CALL[call] for request in requests for call in request.calls),
            *(rows for transcript in scenarios for _, rows in self._rows_by_output(transcript)),
        )
        for rows, fields in wrong or [(beside, ())]:
            yield Use(features=rows, beside=beside, fields=fields, state="fails")
        called = {ROW_OF_A_CALL[call.name] for call in failure.transcript.calls} if failure else ()
        if len(called) == 1:  # With control calls of several rows, none can be singled out.
            yield Use(features=called, state="fails")

    def _rows_by_output(self, transcript: Transcript) -> Iterator[tuple[Output, set[str]]]:
        """Yield each output with the rows that it used.

        A server counts its cache hits only for a whole scenario, so they count for each output.
        """
        recording = self._recording
        counts = recording.over_http and transcript.counts
        preempted = {index for step in transcript.steps for index in step.preempted}
        spans = (output.token_steps for output in transcript.outputs if output.token_steps)
        decoding = {step for span in spans for step in range(span[0] + 1, span[-1])}
        for output in transcript.outputs:
            if not 0 <= output.request < len(transcript.requests):
                continue
            request = transcript.requests[output.request]
            has = {
                # The request's prefill began while another was in mid-answer.
                "continuous_batching": decoding.intersection(output.prefill_steps[:1]),
                "chunked_prefill": len(output.prefill_steps) > 1 and recording.mode != Mode.STATIC,
                "prefix_caching": output.cached_tokens or (counts and counts.cache_hits),
                "preemption": output.request in preempted,
                "logprobs": request.logprobs is not None and not output.vector,
                "chat": request.messages,
                "streaming": request.stream and recording.over_http,
                "abort": output.aborted is not None,
            }
            rows = self._common_rows | request.matrix_rows | {name for name in has if has[name]}
            yield output, rows.union(*(f.took_effect(transcript, output) for f in self._features))


def _fields(output: Output, among: Collection[str] | None = None) -> set[str]:
    return {f"{output.interface}.{name}" for name in output.sent if among is None or name in among}


def _engine_rows(recording: Recording) -> set[str]:
    """Return the rows that every request on this engine uses."""
    kind, facts = recording.kind, recording.facts
    has = {
        GENERATION if kind == "decoder" else kind: True,
        "server": recording.over_http,
        "static_batching": recording.mode == Mode.STATIC and kind not in POOLING_KINDS,
        "async_scheduling": facts and facts.async_scheduling,
        "tensor_parallel": facts and facts.tensor_parallel > 1,
        "quantized": recording.claims.quantized,
    }
    return {name for name, there in has.items() if there}
