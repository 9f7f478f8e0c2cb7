"""From a case's record to its verdict. A live run and `judge` both come through here."""

import functools
from collections.abc import Sequence

from vllm_spyre_tests._data.cases import NOT_STARTED, Case, Criteria, FindingKind, KnownFailure
from vllm_spyre_tests._data.expected import Expected
from vllm_spyre_tests._data.transcripts import Output, Transcript
from vllm_spyre_tests._data.verdicts import Failure, Finding, Judgement, Limits, Verdict
from vllm_spyre_tests._judge.diagnosis import diagnose
from vllm_spyre_tests._judge.limits import limits_for
from vllm_spyre_tests._judge.transcript import judge, query_for
from vllm_spyre_tests._reference.client import NoReference, Reference

_SHOWN_FINDINGS = 3
_WITHOUT_REFERENCE: set[FindingKind] = {"start", "crash", "hang"}
_LEAK = "The test's own requests passed. A plain probe after them did not, so something leaked."


class Judge:
    """Judges transcripts of one model to one criteria, each of them once."""

    def __init__(self, criteria: Criteria, reference: Reference) -> None:
        self._criteria, self._reference = criteria, reference
        self._seen: list[tuple[Transcript, Judgement]] = []

    @functools.cached_property
    def limits(self) -> Limits:
        if self._criteria.liveness_only:
            return Limits(origin="liveness only")
        return limits_for(self._criteria, self._reference.weights.kind, self._reference.noise)

    def judge(self, transcript: Transcript) -> Judgement:
        for seen, judgement in self._seen:
            if seen is transcript:
                return judgement
        reference = self._reference
        judgement = judge(
            transcript, self._criteria, self.limits, reference.vocabulary, reference.expect
        )
        self._seen = [*self._seen[-63:], (transcript, judgement)]
        return judgement

    def expected(self, transcript: Transcript, output: Output) -> Expected:
        request = transcript.requests[output.request]
        return self._reference.expect([query_for(request, output, self._criteria, self.limits)])[0]


def describe(findings: Sequence[Finding]) -> str:
    shown = [f"[{finding.kind}] {finding.message}" for finding in findings[:_SHOWN_FINDINGS]]
    more = len(findings) - len(shown)
    return "\n".join([*shown, *[f"... and {more} more"] * bool(more)])


def verdict_of(case: Case, examiner: Judge | None) -> Verdict:
    """Without an examiner the case is only recorded, and fails only on what needs no reference."""
    names = {key: getattr(case, key) for key in ("id", "backend", "mode", "model", "variant")}
    verdict = Verdict(**names, outcome="passed")
    findings: Sequence[Finding] = ()
    if examiner and case.transcripts:
        try:
            verdict = _compare(case, examiner, verdict)
        except NoReference as error:
            findings = [Finding(kind="error", message=str(error))]
    elif breakdown := next((t.breakdown for t in case.transcripts if t.breakdown), None):
        findings = [Finding(kind=breakdown.kind, message=breakdown.cause)]

    if verdict.failure:
        findings = verdict.failure.judgement.findings
    elif case.error and not findings:
        findings = [Finding(kind="error", message=case.error)]
    elif case.assertion and not findings:
        findings = [Finding(kind="assertion", message=case.assertion)]

    if not findings and case.inconclusive:
        return verdict.but(outcome="skipped", inconclusive=True, message=case.inconclusive)
    if not findings and (case.skipped is not None or not case.transcripts):
        return verdict.but(outcome="skipped", message=case.skipped or "the test ran no request")
    if not examiner and (
        not findings or findings[0].kind == "assertion" or _excuses(case, findings)
    ):
        started = not findings or findings[0].kind != "start"
        checked = "recorded" if started else "nothing"
        return verdict.but(outcome="skipped", checked=checked, message="recorded, not judged yet")
    return _conclude(case, verdict, findings)


def _compare(case: Case, examiner: Judge, verdict: Verdict) -> Verdict:
    """Stops at the first transcript that goes wrong: what follows it proves nothing."""
    counted, failure = [], None
    for transcript in case.transcripts:
        judgement = examiner.judge(transcript)
        if transcript.role == "scenario" or judgement.findings:
            counted.append(judgement)
        if judgement.findings:
            diagnosis = diagnose(transcript, judgement, case.shapes, examiner.limits)
            if case.isolation:
                diagnosis = diagnosis.but(evidence=(*diagnosis.evidence, case.isolation))
            failure = Failure(transcript=transcript, judgement=judgement, diagnosis=diagnosis)
            break
    errors = [error for j in counted for trace in j.traces for error in trace.errors]
    answered = any(o.tokens or o.vector or o.refusal for t in case.transcripts for o in t.outputs)
    started = failure.judgement.findings[0].kind not in NOT_STARTED if failure else answered
    return verdict.but(
        tokens_checked=sum(judgement.tokens_checked for judgement in counted),
        max_error=max(errors, default=None),
        mean_error=sum(errors) / len(errors) if errors else None,
        limits=examiner.limits,
        checked=("liveness" if case.criteria.liveness_only else "compared")
        if started
        else "nothing",
        failure=failure,
    )


def _excuses(case: Case, findings: Sequence[Finding], leak: bool = False) -> list[KnownFailure]:
    """The known failures that account for these findings, or none if any is left over."""

    def explains(known: KnownFailure, finding: Finding) -> bool:
        kind = "leak" if leak and finding.kind not in _WITHOUT_REFERENCE else finding.kind
        worded = (
            finding.kind not in (*_WITHOUT_REFERENCE, "refusal") or known.message in finding.message
        )
        return kind in known.findings and worded

    if not all(any(explains(known, f) for known in case.known_failures) for f in findings):
        return []
    return [known for known in case.known_failures if any(explains(known, f) for f in findings)]


def _conclude(case: Case, verdict: Verdict, findings: Sequence[Finding]) -> Verdict:
    liveness = case.criteria.liveness_only
    due = [
        known
        for known in case.known_failures
        if known.tests and (not liveness or set(known.findings) <= _WITHOUT_REFERENCE)
    ]
    if not findings and not due:
        return verdict.but(message="liveness only: not compared with Hugging Face" * liveness)
    if not findings:
        retired = ", ".join(f'"{known.id}"' for known in due)
        message = (
            f"This test passes, and is listed as a known failure: {due[0].reason}\n"
            "If you have fixed that, add this line at the top of vllm-spyre-tests.toml:\n"
            f"  retired_failures = [{retired}]"
        )
        return verdict.but(outcome="failed", message=message)

    failure = verdict.failure
    leak = bool(failure and failure.transcript.role == "probe")
    lines = [*[_LEAK] * leak, describe(findings)]
    started = findings[0].kind not in NOT_STARTED
    if failure and started:
        lines += [
            f"diagnosis: {failure.diagnosis.area}",
            *(f"  {e}" for e in failure.diagnosis.evidence),
        ]
    in_baseline = started and failure and failure.transcript.role == "baseline"
    if excuses := [] if in_baseline else _excuses(case, findings, leak):
        lines.insert(0, f"known failure {excuses[0].id}: {excuses[0].reason}")
    elif due:
        lines.append(f"This is not the known failure {due[0].id} ({', '.join(due[0].findings)}).")
    return verdict.but(
        outcome="known_failure" if excuses else "failed",
        known_failure=excuses[0].id if excuses else None,
        findings=("leak",) if leak else tuple(dict.fromkeys(finding.kind for finding in findings)),
        message="\n".join([*lines, *[f"rerun: {case.rerun}"] * bool(case.rerun)]),
    )
