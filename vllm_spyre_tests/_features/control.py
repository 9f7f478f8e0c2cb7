"""Judges control calls, such as `sleep`, which manage an engine. `_vllm/control.py` makes them."""

from collections.abc import Mapping, Sequence
from typing import Any

from vllm_spyre_tests._base.options import SCRATCH
from vllm_spyre_tests._features.base import Feature, vllm_is_before
from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.findings import Finding
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.support import ROW_OF_A_CALL
from vllm_spyre_tests._records.transcripts import CallOutcome, Transcript
from vllm_spyre_tests._records.verdicts import Diagnosis
from vllm_spyre_tests._reference.client import Reference

_WITHOUT_EFFECT = {
    "reload_weights": "the engine answered as before with other weights",
    "stop_profile": "no trace was written",
}
"""For each call, this is how a finding says that it had no effect."""


@check(codes=["control.error", "control.asleep", "control.ignored"], area="control calls")
def control(evidence: Evidence) -> Result | None:
    """A control call has its effect, or is refused in clear words."""
    transcript = evidence.transcript
    if not transcript.calls:
        return None
    result = Result(tokens=len(transcript.calls))
    for call in transcript.calls:
        output = transcript[call.request]
        if call.error and not call.refused:
            text = f"{call.name} raised {call.error}, which is no clear refusal"
            result.fail(output, "control.error", text, words=f"{call.name}: {call.error}")
        elif call.error and call.effect:  # only a sleep can have both
            text = f"{call.name} left the engine asleep, though it raised {call.error}"
            result.fail(output, "control.asleep", text, words=f"{call.name}: {call.error}")
        elif not call.error and (why := _why_ignored(call, transcript)):
            result.fail(
                output, "control.ignored", f"{call.name} returned, and {why}", words=call.name
            )
    ignored_sleeps = [  # deep sleeps too
        call
        for call in transcript.calls
        if ROW_OF_A_CALL[call.name] == "sleep" and call.effect is False
    ]
    if ignored_sleeps and not result.findings:  # no failure: vLLM's own CPU worker only warns
        return Result(
            reason="the engine took the call to sleep, and freed nothing", ignored=("sleep",)
        )
    return result


def _why_ignored(call: CallOutcome, transcript: Transcript) -> str | None:
    """Say what shows that a call which raised no error had no effect."""
    if call.name != "reset_prefix_cache":
        return _WITHOUT_EFFECT.get(call.name) if call.effect is False else None
    # The call came just before `call.request`. The requests of one phase run together.
    phase = transcript.requests[call.request].phase
    if sum(request.phase == phase for request in transcript.requests) > 1:
        return None  # The requests that run beside it may hold blocks, or fill the cache again.
    if call.effect is False:
        return "said that it failed, though the engine was idle"
    hits = transcript.prefix_cache_hits(call.request)
    if transcript.counts and len(transcript.requests) == 1:  # a server tells only the sum
        hits = transcript.counts.cache_hits
    return f"{hits} tokens still came from the cache" if hits > 0 else None


class Control(Feature):
    """A test asks for an engine that allows control calls with `vllm_engine(managed=True)`."""

    checks = (control,)
    markers: Mapping[str, str] = {"control": "sleep, resets, reloads, the profiler and shutdown"}

    def engine_arguments(self, spec: EngineSpec) -> dict[str, Any]:
        if not spec.options.managed:
            return {}
        arguments: dict[str, Any] = (
            {"enable_sleep_mode": True} if spec.backend.hardware == "gpu" else {}
        )
        if not vllm_is_before(13):
            arguments["profiler_config"] = {
                "profiler": "torch",
                "torch_profiler_dir": f"{SCRATCH}/profile",
                "torch_profiler_with_stack": False,
            }
        return arguments

    def engine_variables(self, spec: EngineSpec) -> dict[str, str]:
        variables = {"VLLM_SERVER_DEV_MODE": "1"} if spec.server else {}
        if vllm_is_before(13):
            variables["VLLM_TORCH_PROFILER_DIR"] = f"{SCRATCH}/profile"
        return variables if spec.options.managed else {}

    def diagnose(self, transcript: Transcript, first: Finding) -> Diagnosis | None:
        """Blame a call for a later crash, or if the run's `first` finding is on the request after
        it, whose prompt was answered rightly before.
        """
        if first.kind not in ("logprob", "token", "crash", "hang"):
            return None
        prompts = [request.prompt for request in transcript.requests]
        for call in reversed(transcript.calls):
            was_right = (
                call.request == first.request and prompts[call.request] in prompts[: call.request]
            )
            if transcript.crash or was_right:
                raised = f", which raised {call.error}" if call.error else ""
                because = f"all was right until {call.name}{raised}"
                return Diagnosis(area="control calls", evidence=(because,))
        return None

    def why_invalid(self, request: Request, spec: EngineSpec, reference: Reference) -> str | None:
        if request.calls and spec.is_external:
            return "the kit makes no control call to a running server"
        return None

    def why_not_locatable(self, spec: EngineSpec, requests: Sequence[Request]) -> str | None:
        if any(request.calls for request in requests):
            return "the kit cannot follow a request through control calls"
        return None

    def fits_in_a_script(self, spec: EngineSpec, requests: Sequence[Request]) -> bool:
        return not any(request.calls for request in requests)
