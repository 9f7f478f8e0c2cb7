"""From a case's record to its verdict. A live run and `judge` both come through here."""

from collections.abc import Sequence

from vllm_spyre_tests._data.cases import Case
from vllm_spyre_tests._data.findings import BREAKDOWNS, LEAK, NOT_STARTED, Finding
from vllm_spyre_tests._data.known_failures import KnownFailure
from vllm_spyre_tests._data.verdicts import Check, Judgement, Verdict, retiring_line
from vllm_spyre_tests._judge.diagnosis import diagnose
from vllm_spyre_tests._judge.excuses import Excuses
from vllm_spyre_tests._judge.transcript import Judge
from vllm_spyre_tests._reference.client import NoReference

_SHOWN_FINDINGS = 3
_LEAK = "The test's own requests passed. A plain probe after them did not, so something leaked."
_LEAK_OR_QUIET = (
    "A plain probe after the test went wrong. Either something leaked, or the same fault stayed "
    "under the noise in the test's own requests."
)


def describe(findings: Sequence[Finding]) -> str:
    lines = [f"[{finding.kind}] {finding.message}" for finding in findings[:_SHOWN_FINDINGS]]
    if len(findings) > len(lines):
        lines.append(f"... and {len(findings) - len(lines)} more")
    return "\n".join(lines)


def verdict_of(case: Case, judge: Judge | None) -> Verdict:
    """Without a judge the case is only recorded, and fails only on what needs no reference."""
    keys = ("id", "backend", "mode", "model", "variant", "plugin")
    names = {key: getattr(case, key) for key in keys}
    verdict = Verdict(**names, outcome="passed")
    if case.transcripts and case.transcripts[0].role == "probe":
        return _failed(
            case,
            verdict,
            Finding(
                code="error", message="the record has lost its scenario, and holds only the probe"
            ),
        )
    if not (judge and case.transcripts):
        return _unjudged(case, verdict)
    try:
        return _judged(case, verdict, judge)
    except NoReference as error:
        return _failed(case, verdict, Finding(code="error", message=str(error)))


def _unjudged(case: Case, verdict: Verdict) -> Verdict:
    recorded = verdict.but(
        outcome="skipped", checked="recorded", message="recorded, not judged yet"
    )
    for transcript in case.transcripts:
        if transcript.breakdown:
            finding = transcript.breakdown.finding
            if not Excuses(case).of(finding, transcript):
                return _failed(case, verdict, finding)
            return recorded.but(checked="nothing") if finding.kind == "start" else recorded
    if case.error:
        return _failed(case, verdict, Finding(code="error", message=case.error))
    if case.transcripts and case.skipped is None:
        return recorded
    if case.assertion:
        return _failed(case, verdict, Finding(code="assertion", message=case.assertion))
    if case.inconclusive:
        return _inconclusive(verdict, case.inconclusive)
    return verdict.but(outcome="skipped", message=case.skipped or "the test ran no request")


def _judged(case: Case, verdict: Verdict, judge: Judge) -> Verdict:
    """The first of these that applies is the outcome."""
    judge.calibrate(case.calibration)
    known = Excuses(case, judge)
    judgements: list[Judgement] = []
    excused: list[tuple[Judgement, KnownFailure]] = []
    for transcript in filter(None, [*case.transcripts, case.calibration]):
        judgement = judge.judge(transcript)
        judgements.append(judgement)
        new, excuse = known.split(judgement)
        if new:  # what follows a wrong transcript proves nothing
            verdict = _with_figures(case, verdict, judgements, judge)
            verdict = _went_wrong(case, verdict, judgement.but(findings=new), None)
            return verdict.but(message="\n".join([verdict.message, *known.troubles]))
        if excuse:
            excused.append((judgement, excuse))
    verdict = _with_figures(case, verdict, judgements, judge)

    if excused:
        return _went_wrong(case, verdict, *excused[0])
    if case.error:
        return _failed(case, verdict, Finding(code="error", message=case.error))
    if case.assertion:
        return _failed(case, verdict, Finding(code="assertion", message=case.assertion))
    if case.skipped is not None:
        return verdict.but(outcome="skipped", message=case.skipped)
    unseen = case.inconclusive or _unseen(case, verdict)
    if unseen:
        return _inconclusive(verdict, unseen)
    if _due(case):
        return _fixed(case, verdict)
    if case.criteria.liveness_only:
        return verdict.but(message="liveness only: not compared with Hugging Face")
    return verdict


def _with_figures(
    case: Case, verdict: Verdict, judgements: list[Judgement], judge: Judge
) -> Verdict:
    counted = [j for j in judgements if j.transcript.role == "scenario" or j.findings]
    errors = [error for judgement in counted for error in judgement.errors]
    findings = [finding for judgement in counted for finding in judgement.findings]
    outputs = [output for judgement in counted for output in judgement.transcript.outputs]
    if findings:
        ran = findings[0].kind not in NOT_STARTED
    else:
        ran = any(output.tokens or output.vector or output.refusal for output in outputs)
    checked = "liveness" if case.criteria.liveness_only else "compared"
    checks = [check for judgement in counted for check in judgement.checks]
    checks += [c for j in judgements if not j.findings for c in j.checks if c.name == "noise"]
    return verdict.but(
        tokens_checked=sum(judgement.tokens_checked for judgement in counted),
        max_error=max(errors, default=None),
        mean_error=sum(errors) / len(errors) if errors else None,
        limits=judge.limits,
        checked=checked if ran else "nothing",
        checks=_merged(checks),
    )


def _merged(checks: list[Check]) -> list[Check]:
    """One for each name. It fails if it ever did, and otherwise holds if it ever did.

    But where a check met an obstacle, that it held elsewhere does not make up for it.
    """
    merged = []
    for name in dict.fromkeys(check.name for check in checks):
        same = [check for check in checks if check.name == name]
        failed = [check for check in same if check.answer == "fails"]
        hindered = [check for check in same if check.reason]
        held = [check for check in same if check.answer == "holds"]
        deciding = (failed or hindered or held or same)[0]
        merged.append(
            deciding.but(
                tokens=sum(check.tokens for check in same),
                share=max((c.share for c in same if c.share is not None), default=None),
            )
        )
    return merged


def _unseen(case: Case, verdict: Verdict) -> str | None:
    """Why a case in which nothing was wrong has still not been seen to be right."""
    scenarios = [transcript for transcript in case.transcripts if transcript.role == "scenario"]
    if not scenarios:
        return "the test ran only baselines"
    outputs = [(t.requests[output.request], output) for t in scenarios for output in t.outputs]
    if not any(output.tokens or output.vector or request.refused for request, output in outputs):
        return "no token was generated"
    for check in verdict.checks:
        if check.answer == "cannot tell":
            return check.reason or f"the check {check.name!r} could not have failed"
    return None


def _inconclusive(verdict: Verdict, reason: str) -> Verdict:
    message = f"inconclusive: {reason}"
    return verdict.but(outcome="skipped", inconclusive=True, reason=reason, message=message)


def _due(case: Case) -> list[KnownFailure]:
    """The known failures that this test must show."""
    due = [known for known in case.known_failures if known.tests]
    if case.criteria.liveness_only:
        return [k for k in due if {f.partition(".")[0] for f in k.shows.findings} <= {*BREAKDOWNS}]
    return due


def _fixed(case: Case, verdict: Verdict) -> Verdict:
    """On a version that it was only carried on to, a fix is to be hoped for, so it is no failure."""
    due = _due(case)
    verdict = verdict.but(fixed=list({known.id: None for known in due}))
    message = (
        f"This test passes, and is listed as a known failure: {due[0].reason}\n"
        "If you have fixed that, add this line at the top of vllm-spyre-tests.toml:\n"
        f"  {retiring_line(verdict.fixed)}"
    )
    if all(known in case.carried_failures for known in due):
        return verdict.but(message=message)
    return verdict.but(outcome="failed", message=message)


def _failed(case: Case, verdict: Verdict, finding: Finding) -> Verdict:
    """On something that no transcript shows."""
    verdict = verdict.but(findings=[finding.kind], codes=[finding.code])
    return _told(case, verdict, [describe([finding])], Excuses(case).of(finding))


def _went_wrong(
    case: Case, verdict: Verdict, failure: Judgement, excuse: KnownFailure | None
) -> Verdict:
    kinds = list(dict.fromkeys(finding.kind for finding in failure.findings))
    diagnosis = diagnose(failure, case.shapes, verdict.limits)
    if case.isolation:
        diagnosis = diagnosis.but(evidence=(*diagnosis.evidence, case.isolation))
    lines = [describe(failure.findings)]
    if failure.transcript.role == "probe":
        if verdict.limits.relative and "logprob" in kinds:
            lines.insert(0, _LEAK_OR_QUIET)
        else:
            lines.insert(0, _LEAK)
            kinds = [LEAK]
    if kinds[0] not in NOT_STARTED:
        lines += [f"diagnosis: {diagnosis.area}", *(f"  {line}" for line in diagnosis.evidence)]
    codes = list(dict.fromkeys(finding.code for finding in failure.findings))
    failure = failure.model_copy(update={"repeats": ()})
    verdict = verdict.but(findings=kinds, codes=codes, failure=failure, diagnosis=diagnosis)
    return _told(case, verdict, lines, excuse)


def _told(case: Case, verdict: Verdict, lines: list[str], excuse: KnownFailure | None) -> Verdict:
    if excuse:
        lines.insert(0, f"known failure {excuse.id}: {excuse.reason}")
    elif listed := {known.id: None for known in case.known_failures}:
        lines.append(f"This is not what the known failure {' or '.join(listed)} shows.")
    if case.rerun:
        lines.append(f"rerun: {case.rerun}")
    return verdict.but(
        outcome="known_failure" if excuse else "failed",
        known_failure=excuse.id if excuse else None,
        reason=excuse.reason if excuse else "",
        message="\n".join(lines),
    )
