"""What a test showed of each feature. One counts only where it was seen to take effect."""

from collections.abc import Collection, Iterator

from vllm_spyre_tests._base.terms import POOLING_KINDS, Capability, Mode
from vllm_spyre_tests._features.control import ROWS
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._records.support import GENERATION, Use
from vllm_spyre_tests._records.transcripts import Output, Transcript
from vllm_spyre_tests._records.verdicts import Verdict

_ON_REQUEST = {"lora", "images", "speculation", "kv_transfer"}
"""An engine that has these need not use them."""
_OF_NO_FEATURE = {"growth", "metrics", "blocks"}
"""Kinds of finding that leave every answer right."""
_ROW_OF_A_KIND = {"memory": "resources", "work": "resources", "transfer": "kv_transfer"}
_ROWS_OF_AN_INSPECTION = {"shutdown": ("shutdown", "control"), "log": ("resources",)}


def uses_in(recording: Recording, verdict: Verdict) -> list[Use]:
    return list(dict.fromkeys(_uses(recording, verdict)))


def _uses(recording: Recording, verdict: Verdict) -> Iterator[Use]:
    scenarios = [t for t in recording.transcripts if t.role == "scenario"]
    if recording.refused:
        yield Use(features={recording.refused}, state="refused")
    elif verdict.outcome in ("failed", "known_failure") and verdict.findings:
        if {*verdict.findings} <= _ROW_OF_A_KIND.keys():
            yield from (Use(features={_ROW_OF_A_KIND[k]}, state="fails") for k in verdict.findings)
        elif recording.transcripts and not {*verdict.findings} <= _OF_NO_FEATURE:
            yield from _failing(recording, verdict, scenarios)
    elif verdict.checked == "compared":
        for transcript in scenarios:
            yield from _seen(recording, transcript, passed=verdict.outcome == "passed")
    for inspection in recording.inspections:
        for row in _ROWS_OF_AN_INSPECTION.get(inspection.name, ()) if inspection.count else ():
            yield Use(features={row}, state="fails" if inspection.findings else "works")
    for check in verdict.checks:
        yield from (Use(features={name}, state="ignored") for name in check.ignored)


def _seen(recording: Recording, transcript: Transcript, passed: bool) -> Iterator[Use]:
    for call in transcript.calls:
        if call.refused or (passed and call.effect):
            yield Use(features={ROWS[call.name]}, state="refused" if call.refused else "works")
    for output, features in _features(recording, transcript):
        request = transcript.requests[output.request]
        undeclared = set(map(str, request.features.difference(recording.claims.capabilities)))
        if request.refused:
            continue
        if output.refusal is not None:
            yield from (Use(features={name}, state="refused") for name in undeclared)
        elif passed and (output.tokens or output.vector):
            unjudged = undeclared & {Capability.SEEDS}  # nothing shows that it took effect
            yield Use(features=features - unjudged, state="works")


def _failing(recording: Recording, verdict: Verdict, scenarios: list[Transcript]) -> Iterator[Use]:
    """Each output that is wrong. Where no output is to blame, all that the test did."""
    failure, wrong = verdict.failure, list[Collection[str]]()
    if failure and failure.transcript.role != "probe":
        scenarios = [failure.transcript]
        named = {(finding.request, finding.sample) for finding in failure.findings}
        every = _features(recording, failure.transcript)
        wrong = [own for output, own in every if (output.request, output.sample) in named]
    beside = frozenset(_of_the_engine(recording)).union(
        recording.started_with,
        *(request.listed for transcript in scenarios for request in transcript.requests),
        (ROWS[call] for transcript in scenarios for r in transcript.requests for call in r.calls),
        *(own for transcript in scenarios for _, own in _features(recording, transcript)),
    )
    yield from (Use(features=own, beside=beside, state="fails") for own in wrong or [beside])
    if failure and (called := {ROWS[call.name] for call in failure.transcript.calls}):
        yield from (Use(features={row}, state="fails") for row in called if len(called) == 1)


def _of_the_engine(recording: Recording) -> set[str]:
    kind, facts = recording.weights.kind if recording.weights else "decoder", recording.facts
    has = {
        GENERATION if kind == "decoder" else kind: True,
        "server": recording.over_http,
        "static_batching": recording.mode == Mode.STATIC and kind not in POOLING_KINDS,
        "async_scheduling": facts and facts.async_scheduling,
        "tensor_parallel": facts and facts.tensor_parallel > 1,
        "quantized": recording.claims.quantized,
    }
    return {name for name, there in has.items() if there} | {*recording.started_with} - _ON_REQUEST


def _features(recording: Recording, transcript: Transcript) -> Iterator[tuple[Output, set[str]]]:
    """A server tells of its cache and its drafts only for a whole scenario."""
    of_the_engine, counts = _of_the_engine(recording), recording.over_http and transcript.counts
    preempted = {index for step in transcript.steps for index in step.preempted}
    spans = (output.token_steps for output in transcript.outputs if output.token_steps)
    decoding = {step for span in spans for step in range(span[0] + 1, span[-1])}
    for output in transcript.outputs:
        if not 0 <= output.request < len(transcript.requests):
            continue
        request = transcript.requests[output.request]
        has = {
            "continuous_batching": decoding.intersection(output.prefill_steps[:1]),
            "chunked_prefill": len(output.prefill_steps) > 1 and recording.mode != Mode.STATIC,
            "prefix_caching": output.cached_tokens or (counts and counts.cache_hits),
            "speculation": output.drafts or (counts and counts.drafted_tokens),
            "preemption": output.request in preempted,
            "logprobs": request.logprobs is not None and not output.vector,
            "chat": request.messages,
            "streaming": request.stream and recording.over_http,
            "kv_transfer": (transcript.loaded or {}).get(output.request),
            "abort": output.aborted is not None,
        }
        yield output, of_the_engine | request.listed | {name for name in has if has[name]}
