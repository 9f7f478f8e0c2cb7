"""Which findings a known failure accounts for. It excuses only what its cause explains."""

from vllm_spyre_tests._data.cases import SITUATIONS, Case, KnownFailure
from vllm_spyre_tests._data.scenarios import LOGIT_SETTINGS, Request
from vllm_spyre_tests._data.transcripts import Output, Transcript
from vllm_spyre_tests._data.verdicts import Finding
from vllm_spyre_tests._judge.transcript import Judge

_OF_THE_ENGINE = ("start", "crash", "hang")
_WORDED = (*_OF_THE_ENGINE, "refusal", "compilation", "schedule", "growth", "metrics")


def excuse_for(
    finding: Finding, transcript: Transcript | None, case: Case, judge: Judge | None
) -> KnownFailure | None:
    for known in case.known_failures:
        if known.in_every_request and finding.kind in set(known.findings) - {*_WORDED}:
            return known
    role = transcript.role if transcript else "scenario"
    if role in ("baseline", "calibration") and finding.kind not in ("start", "mode"):
        return None  # nothing in these is meant to set a known failure off
    kind = "leak" if role == "probe" and finding.kind not in _OF_THE_ENGINE else finding.kind
    for known in case.known_failures:
        if kind not in known.findings or known.symptom not in finding.message:
            continue
        if finding.kind in _WORDED:
            if known.message in finding.message:
                return known
        elif not (transcript and judge) or _explains(known, finding, transcript, case, judge):
            return known
    return None


def _explains(
    known: KnownFailure, finding: Finding, transcript: Transcript, case: Case, judge: Judge
) -> bool:
    """The request has a setting that the plugin gets wrong, or was given another's."""
    if "no_adapter_beside_full_slots" in known.avoid and finding.request is not None:
        return not transcript.requests[finding.request].adapter
    requests = [request for used in case.transcripts for request in used.requests]
    causes = _causes(known, requests)
    if not causes:
        return True
    if finding.request is None or not 0 <= finding.request < len(transcript.requests):
        return any(_uses(request, causes) for request in transcript.requests)
    request = transcript.requests[finding.request]
    if _uses(request, causes):
        return True
    unmodelled = causes - set(LOGIT_SETTINGS) - (set() if request.temperature else {"seed"})
    if any(_uses(other, unmodelled) for other in requests):
        return True  # there is no telling what such a neighbour does to it
    if finding.kind != "token":
        return False
    return _borrowed(request, _output(transcript, finding), requests, causes, judge)


def _causes(known: KnownFailure, requests: list[Request]) -> set[str]:
    """An entry that names none, and only wrong picks, can mean any setting that the test uses."""
    named = {*known.settings} or {*known.avoid, *known.avoid_in_batches} - {*SITUATIONS}
    if named or not set(known.findings) <= {"token", "distribution", *_OF_THE_ENGINE}:
        return named
    return {name for request in requests for name in request.settings} & {*LOGIT_SETTINGS}


def _uses(request: Request, names: set[str]) -> bool:
    return bool(names & request.compact().keys())


def _output(transcript: Transcript, finding: Finding) -> Output:
    key = finding.request, finding.sample
    return next(output for output in transcript.outputs if (output.request, output.sample) == key)


def _borrowed(
    request: Request, output: Output, others: list[Request], causes: set[str], judge: Judge
) -> bool:
    """Whether each wrong token is what this request would pick with another request's settings."""
    unexplained = judge.wrong_picks(request, output)
    if not unexplained:
        return False
    loans = []
    for other in others:
        names = causes & {*LOGIT_SETTINGS} & other.settings.keys()
        loan = {name: getattr(other, name) for name in names}
        if "min_tokens" in loan:  # the mask is of the other's stop ids, by the other's count
            loan |= {"min_tokens": request.max_tokens, "stop_token_ids": other.stop_token_ids}
        if loan and loan not in loans:
            loans.append(loan)
    for loan in loans:
        unexplained &= judge.wrong_picks(request.but(**loan), output)
    return not unexplained
