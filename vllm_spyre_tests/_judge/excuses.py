"""Which findings a known failure accounts for. It excuses only what its cause explains."""

import functools
from dataclasses import dataclass
from typing import Any

from vllm_spyre_tests._data.cases import SITUATIONS, Case, KnownFailure
from vllm_spyre_tests._data.scenarios import LOGIT_SETTINGS, Request
from vllm_spyre_tests._data.transcripts import Output, Transcript
from vllm_spyre_tests._data.verdicts import Finding
from vllm_spyre_tests._judge.transcript import Judge

_OF_THE_ENGINE = ("start", "crash", "hang")
_WORDED = (*_OF_THE_ENGINE, "refusal", "compilation", "schedule", "growth", "metrics")
_MOST_LOANS = 64
"""Each costs a question to the reference. Leaving one out can only withhold an excuse."""


@dataclass(frozen=True, kw_only=True)
class _Reach:
    """What one known failure can touch in a case."""

    causes: set[str]
    """The request fields that the plugin gets wrong."""
    used: set[str]
    """Those of them that some request has."""
    loans: list[dict[str, Any]]
    """The values of them that could have reached another request."""


class Excuses:
    """The known failures of one case. What holds for the whole case is worked out once."""

    def __init__(self, case: Case, judge: Judge | None = None) -> None:
        self._case, self._judge = case, judge
        self._reach = functools.cache(self._reach_of)
        self._outputs: dict[int, dict[tuple[int, int], Output]] = {}

    def of(self, finding: Finding, transcript: Transcript | None = None) -> KnownFailure | None:
        for known in self._case.known_failures:
            if known.in_every_request and _describes(known, finding.kind, finding):
                return known
        role = transcript.role if transcript else "scenario"
        if role in ("baseline", "calibration") and finding.kind not in ("start", "mode"):
            return None  # nothing in these is meant to set a known failure off
        kind = "leak" if role == "probe" and finding.kind not in _OF_THE_ENGINE else finding.kind
        for known in self._case.known_failures:
            if not _describes(known, kind, finding):
                continue
            if finding.kind in _WORDED or not (transcript and self._judge):
                return known
            if self._explains(known, finding, transcript):
                return known
        return None

    def _reach_of(self, known: KnownFailure) -> _Reach:
        requests = [request for used in self._case.transcripts for request in used.requests]
        causes = _causes(known, requests)
        used = causes & {name for request in requests for name in request.compact()}
        return _Reach(causes=causes, used=used, loans=_loans(requests, causes))

    def _explains(self, known: KnownFailure, finding: Finding, transcript: Transcript) -> bool:
        """The request has a setting that the plugin gets wrong, or was given another's."""
        if "no_adapter_beside_full_slots" in known.avoid and finding.request is not None:
            return not transcript.requests[finding.request].adapter
        reach = self._reach(known)
        if not reach.causes:
            return True
        if finding.request is None or not 0 <= finding.request < len(transcript.requests):
            return any(_uses(request, reach.causes) for request in transcript.requests)
        request = transcript.requests[finding.request]
        if _uses(request, reach.causes):
            return True
        unpredictable = reach.used - set(LOGIT_SETTINGS)
        if not request.temperature:
            unpredictable.discard("seed")
        if unpredictable:
            return True  # there is no telling what such a neighbour does to it
        if finding.kind != "token":
            return False
        if id(transcript) not in self._outputs:
            self._outputs[id(transcript)] = {(o.request, o.sample): o for o in transcript.outputs}
        output = self._outputs[id(transcript)][finding.request, finding.sample]
        return self._borrowed(request, output, reach.loans)

    def _borrowed(self, request: Request, output: Output, loans: list[dict[str, Any]]) -> bool:
        """Whether each wrong token is what this request would pick with another's settings."""
        assert self._judge
        unexplained = self._judge.wrong_picks(request, output)
        if not unexplained:
            return False
        for loan in loans:
            if "min_tokens" in loan:  # the mask is of the other's stop ids, by the other's count
                loan = loan | {"min_tokens": request.max_tokens}
            unexplained &= self._judge.wrong_picks(request.but(**loan), output)
            if not unexplained:
                return True
        return False


def _describes(known: KnownFailure, kind: str, finding: Finding) -> bool:
    words = (known.symptom, known.message if finding.kind in _WORDED else "")
    return kind in known.findings and all(text in finding.message for text in words)


def _causes(known: KnownFailure, requests: list[Request]) -> set[str]:
    """An entry that names none, and only wrong picks, can mean any setting that the test uses."""
    named = {*known.settings} or {*known.avoid, *known.avoid_in_batches} - {*SITUATIONS}
    if named or not set(known.findings) <= {"token", "distribution", *_OF_THE_ENGINE}:
        return named
    return {name for request in requests for name in request.settings} & {*LOGIT_SETTINGS}


def _uses(request: Request, names: set[str]) -> bool:
    return bool(names & request.compact().keys())


def _loans(requests: list[Request], causes: set[str]) -> list[dict[str, Any]]:
    loans = {}
    for other in requests:
        loan = {name: value for name, value in other.settings.items() if name in causes}
        loan = {name: value for name, value in loan.items() if name in LOGIT_SETTINGS}
        if "min_tokens" in loan:
            loan |= {"min_tokens": 1, "stop_token_ids": other.stop_token_ids}
        if loan:
            loans[repr(loan)] = loan
    return list(loans.values())[:_MOST_LOANS]
