"""A control call has its effect, or is refused in clear words."""

from vllm_spyre_tests._features.control import ROWS
from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._judge.registry import check
from vllm_spyre_tests._records.transcripts import CallOutcome, Transcript

_WITHOUT_EFFECT = {
    "reload_weights": "the engine answered as before with other weights",
    "stop_profile": "no trace was written",
}


@check(codes=["control.error", "control.asleep", "control.ignored"], area="control calls")
def control(evidence: Evidence) -> Result | None:
    transcript = evidence.transcript
    if not transcript.calls:
        return None
    result = Result(tokens=len(transcript.calls))
    for call in transcript.calls:
        output = transcript[call.request]
        if call.error and not call.refused:
            text = f"{call.name} raised {call.error}, which is no clear refusal"
            result.fail(output, "control.error", text, words=f"{call.name}: {call.error}")
        elif call.error and call.effect:
            text = f"{call.name} left the engine asleep, though it raised {call.error}"
            result.fail(output, "control.asleep", text, words=f"{call.name}: {call.error}")
        elif not call.error and (why := _why_ignored(call, transcript)):
            result.fail(
                output, "control.ignored", f"{call.name} returned, and {why}", words=call.name
            )
    awake = [
        call for call in transcript.calls if ROWS[call.name] == "sleep" and call.effect is False
    ]
    if awake and not result.findings:  # vLLM's own CPU worker only warns
        return Result(
            reason="the engine took the call to sleep, and freed nothing", ignored=("sleep",)
        )
    return result


def _why_ignored(call: CallOutcome, transcript: Transcript) -> str | None:
    if call.name != "reset_prefix_cache":
        return _WITHOUT_EFFECT.get(call.name) if call.effect is False else None
    phase = transcript.requests[call.request].phase
    if sum(request.phase == phase for request in transcript.requests) > 1:
        return None  # the others may hold blocks, or fill the cache again
    if call.effect is False:
        return "said that it failed, though the engine was idle"
    hits = transcript[call.request].cached_tokens - (transcript.loaded or {}).get(call.request, 0)
    if transcript.counts and len(transcript.requests) == 1:  # a server tells only the sum
        hits = transcript.counts.cache_hits
    return f"{hits} tokens still came from the cache" if hits > 0 else None
