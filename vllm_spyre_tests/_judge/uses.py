"""What a test showed of each feature. One counts only where it was seen to take effect."""

from collections.abc import Iterator

from vllm_spyre_tests._base.terms import POOLING_KINDS, Capability, Mode
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._records.support import GENERATION, State, Use
from vllm_spyre_tests._records.transcripts import Output, Transcript
from vllm_spyre_tests._records.verdicts import Verdict

_ON_REQUEST = {"lora", "images", "speculation"}
"""An engine that has these need not use them."""


def uses_in(recording: Recording, verdict: Verdict) -> list[Use]:
    seen = {(tuple(sorted(features)), state): None for features, state in _uses(recording, verdict)}
    return [Use(features=features, state=state) for features, state in seen]


def _uses(recording: Recording, verdict: Verdict) -> Iterator[tuple[set[str], State]]:
    scenarios = [t for t in recording.transcripts if t.role == "scenario"]
    if recording.refused:
        yield {recording.refused}, "refused"
    elif verdict.outcome in ("failed", "known_failure") and verdict.findings:
        yield from ((features, "fails") for features in _failing(recording, verdict, scenarios))
    elif verdict.checked == "compared":
        for transcript, output in ((t, output) for t in scenarios for output in t.outputs):
            request = transcript.requests[output.request]
            undeclared = set(map(str, request.features.difference(recording.claims.capabilities)))
            if request.refused:
                continue
            if output.refusal is not None:
                yield from (({name}, "refused") for name in undeclared)
            elif verdict.outcome == "passed" and (output.tokens or output.vector):
                unjudged = undeclared & {Capability.SEEDS}  # nothing shows that it took effect
                yield _features(recording, transcript, output) - unjudged, "works"
    yield from (({name}, "ignored") for check in verdict.checks for name in check.ignored)


def _failing(recording: Recording, verdict: Verdict, scenarios: list[Transcript]) -> list[set[str]]:
    """Of each output that is wrong. Where no output is to blame, of all that the test did."""
    failure = verdict.failure
    if not recording.transcripts:
        return []
    if failure and failure.transcript.role != "probe":
        scenarios = [failure.transcript]
        named = {(finding.request, finding.sample) for finding in failure.findings}
        outputs = failure.transcript.outputs
        if wrong := [output for output in outputs if (output.request, output.sample) in named]:
            return [_features(recording, failure.transcript, output) for output in wrong]
    every = (_features(recording, t, t[n]) for t in scenarios for n in range(len(t.requests)))
    asked = {*recording.started_with} if not recording.facts else set()
    return [_of_the_engine(recording).union(asked, *every)]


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


def _features(recording: Recording, transcript: Transcript, output: Output) -> set[str]:
    """A server tells of its cache and its drafts only for a whole scenario."""
    request, steps = transcript.requests[output.request], transcript.steps
    counts = transcript.counts if recording.over_http else None
    began = min(output.prefill_steps, default=0)
    has = {
        "continuous_batching": any(
            other.token_steps and other.token_steps[0] < began < other.token_steps[-1]
            for other in transcript.outputs
        ),
        "chunked_prefill": len(output.prefill_steps) > 1 and recording.mode != Mode.STATIC,
        "prefix_caching": output.cached_tokens or (counts and counts.cache_hits),
        "speculation": output.drafts or (counts and counts.drafted_tokens),
        "preemption": any(output.request in step.preempted for step in steps),
        "logprobs": request.logprobs is not None and not output.vector,
        "chat": request.messages,
        "streaming": request.stream and recording.over_http,
        "abort": output.aborted is not None,
    }
    return _of_the_engine(recording) | request.listed | {name for name in has if has[name]}
