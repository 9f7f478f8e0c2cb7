"""From a test's recording to its verdict. A live run and `judge` both come through here."""

from collections.abc import Sequence

from vllm_spyre_tests._base.errors import NoReference
from vllm_spyre_tests._judge.diagnosis import diagnose
from vllm_spyre_tests._judge.known import KnownFailureMatcher
from vllm_spyre_tests._judge.registry import area_of
from vllm_spyre_tests._judge.transcript import Judge
from vllm_spyre_tests._judge.uses import uses_in
from vllm_spyre_tests._records.findings import CRASHES, LEAK, NOT_STARTED, Finding
from vllm_spyre_tests._records.known_failures import KnownFailure
from vllm_spyre_tests._records.locations import Triage
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._records.verdicts import (
    CheckOutcome,
    Diagnosis,
    Judgement,
    Verdict,
    retiring_line,
)

_SHOWN_FINDINGS = 3
_SHOWN_OF_AN_INSPECTION = 100
"""Each of those is a fault of its own."""
_LEAK = "The test's own requests passed. A plain probe after them did not, so something leaked."
_LEAK_OR_QUIET = (
    "A plain probe after the test went wrong. Either something leaked, or the same fault stayed "
    "under the noise in the test's own requests."
)


def describe(findings: Sequence[Finding], most: int = _SHOWN_FINDINGS) -> str:
    lines = [f"[{finding.kind}] {finding.message}" for finding in findings[:most]]
    if len(findings) > len(lines):
        lines.append(f"... and {len(findings) - len(lines)} more")
    return "\n".join(lines)


def verdict_of(recording: Recording, judge: Judge | None) -> Verdict:
    """Without a judge the test is only recorded, and fails only on what needs no reference."""
    try:
        return decide(recording, judge)
    except NoReference as error:
        return unjudgeable(recording, str(error))


def decide(recording: Recording, judge: Judge | None) -> Verdict:
    """The same, but it raises `NoReference`, for a caller that can do something about that."""
    if recording.transcripts and recording.transcripts[0].role == "probe":
        return unjudgeable(recording, "the record has lost its scenario, and holds only the probe")
    if judge and recording.transcripts:
        verdict = _judged(recording, _blank(recording), judge)
    else:
        verdict = _unjudged(recording, _blank(recording))
    verdict = verdict.but(uses=uses_in(recording, verdict))
    return _inspected(recording, verdict) if recording.inspections else verdict


def unjudgeable(recording: Recording, cause: str) -> Verdict:
    return _failed(recording, _blank(recording), Finding(code="error", message=cause))


def _blank(recording: Recording) -> Verdict:
    keys = ("id", "backend", "mode", "model", "variant", "plugin")
    return Verdict(**{key: getattr(recording, key) for key in keys}, outcome="passed")


def _unjudged(recording: Recording, verdict: Verdict) -> Verdict:
    recorded = verdict.but(
        outcome="skipped", checked="recorded", message="recorded, not judged yet"
    )
    for transcript in recording.transcripts:
        if transcript.crash:
            finding = transcript.crash.finding
            if not KnownFailureMatcher(recording).of(finding, transcript):
                return _failed(recording, verdict, finding)
            return recorded.but(checked="nothing") if finding.kind == "start" else recorded
    if recording.error:
        return _failed(recording, verdict, Finding(code="error", message=recording.error))
    if recording.transcripts and recording.skipped is None:
        return recorded
    if recording.assertion:
        return _failed(recording, verdict, Finding(code="assertion", message=recording.assertion))
    if recording.inconclusive:
        return _inconclusive(verdict, recording.inconclusive)
    return verdict.but(outcome="skipped", message=recording.skipped or "the test ran no request")


def _judged(recording: Recording, verdict: Verdict, judge: Judge) -> Verdict:
    """The first of these that applies is the outcome."""
    judge.calibrate(recording.calibration)
    known = KnownFailureMatcher(recording, judge)
    judgements: list[Judgement] = []
    explained: list[tuple[Judgement, KnownFailure]] = []
    for transcript in filter(None, [*recording.transcripts, recording.calibration]):
        judgement = judge.judge(transcript)
        judgements.append(judgement)
        new, match = known.split(judgement)
        if new:  # what follows a wrong transcript proves nothing
            verdict = _with_figures(recording, verdict, judgements, judge)
            verdict = _went_wrong(recording, verdict, judgement.but(findings=new), None)
            return verdict.but(message="\n".join([verdict.message, *known.troubles]))
        if match:
            explained.append((judgement, match))
    verdict = _with_figures(recording, verdict, judgements, judge)

    if explained:
        return _went_wrong(recording, verdict, *explained[0])
    if recording.error:
        return _failed(recording, verdict, Finding(code="error", message=recording.error))
    if recording.assertion:
        return _failed(recording, verdict, Finding(code="assertion", message=recording.assertion))
    if recording.skipped is not None:
        return verdict.but(outcome="skipped", message=recording.skipped)
    unseen = recording.inconclusive or _unseen(recording, verdict)
    if unseen:
        return _inconclusive(verdict, unseen)
    if _due(recording) and not recording.inspections:
        return _fixed(recording, verdict)
    if recording.claims.liveness_only:
        return verdict.but(message="liveness only: not compared with Hugging Face")
    return verdict


def _inspected(recording: Recording, verdict: Verdict) -> Verdict:
    """Adds what needed no request to the verdict on the transcripts, if there were any."""
    if verdict.outcome == "failed":
        return verdict
    known, inspections = KnownFailureMatcher(recording), recording.inspections
    matched = [(f, known.of(f)) for inspection in inspections for f in inspection.findings]
    checks = [
        CheckOutcome(
            name=i.name,
            answer="fails" if i.findings else "holds" if i.count else "cannot tell",
            tokens=i.count,
        )
        for i in inspections
    ]
    notes = [note for inspection in inspections for note in inspection.notes]
    verdict = verdict.but(checks=(*verdict.checks, *checks))
    if not recording.transcripts and not (recording.skipped or recording.inconclusive):
        verdict = verdict.but(outcome="passed", checked="inspected", message="\n".join(notes))
    if matched:
        new = [finding for finding, match in matched if not match]
        findings = new or [finding for finding, _ in matched]
        kinds, codes = ([*{getattr(f, key): None for f in findings}] for key in ("kind", "code"))
        verdict = verdict.but(findings=kinds, codes=codes, inconclusive=False)
        verdict = verdict.but(diagnosis=Diagnosis(area=area_of(findings[0].code)))
        lines = [describe(findings, _SHOWN_OF_AN_INSPECTION), *known.troubles]
        return _told(recording, verdict, lines, None if new else matched[0][1])
    if verdict.outcome != "passed":
        return verdict
    if blind := next((i for i in inspections if not i.count), None):
        return _inconclusive(verdict, "; ".join(blind.notes) or f"there were no {blind.name}")
    return _fixed(recording, verdict) if _due(recording) else verdict


def _with_figures(
    recording: Recording, verdict: Verdict, judgements: list[Judgement], judge: Judge
) -> Verdict:
    counted = [j for j in judgements if j.transcript.role == "scenario" or j.findings]
    errors = [error for judgement in counted for error in judgement.errors]
    findings = [finding for judgement in counted for finding in judgement.findings]
    outputs = [output for judgement in counted for output in judgement.transcript.outputs]
    if findings:
        ran = findings[0].kind not in NOT_STARTED
    else:
        ran = any(output.tokens or output.vector or output.refusal for output in outputs)
    checked = "liveness" if recording.claims.liveness_only else "compared"
    checks = [check for judgement in counted for check in judgement.checks]
    checks += [c for j in judgements if not j.findings for c in j.checks if c.name == "noise"]
    return verdict.but(
        tokens_checked=sum(judgement.tokens_checked for judgement in counted),
        max_error=max(
            [*errors, *filter(None, (j.worst_of_prompts for j in counted))], default=None
        ),
        mean_error=sum(errors) / len(errors) if errors else None,
        limits=judge.limits,
        checked=checked if ran else "nothing",
        checks=_merged(checks),
    )


def _merged(checks: list[CheckOutcome]) -> list[CheckOutcome]:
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


def _unseen(recording: Recording, verdict: Verdict) -> str | None:
    """Why a test in which nothing was wrong has still not been seen to be right."""
    scenarios = [
        transcript for transcript in recording.transcripts if transcript.role == "scenario"
    ]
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


def _due(recording: Recording) -> list[KnownFailure]:
    """The known failures that this test must show."""
    due = [known for known in recording.known_failures if known.tests]
    if recording.claims.liveness_only:
        return [k for k in due if {f.partition(".")[0] for f in k.shows.findings} <= {*CRASHES}]
    return due


def _fixed(recording: Recording, verdict: Verdict) -> Verdict:
    """On a version that it was only carried on to, a fix is to be hoped for, so it is no failure."""
    due = _due(recording)
    verdict = verdict.but(fixed=list({known.id: None for known in due}))
    message = (
        f"This test passes, and is listed as a known failure: {due[0].reason}\n"
        "If you have fixed that, add this line at the top of vllm-spyre-tests.toml:\n"
        f"  {retiring_line(verdict.fixed)}"
    )
    if all(known in recording.carried_failures for known in due):
        return verdict.but(message=message)
    return verdict.but(outcome="failed", message=message)


def _failed(recording: Recording, verdict: Verdict, finding: Finding) -> Verdict:
    """On something that no transcript shows."""
    verdict = verdict.but(findings=[finding.kind], codes=[finding.code])
    return _told(
        recording, verdict, [describe([finding])], KnownFailureMatcher(recording).of(finding)
    )


def _went_wrong(
    recording: Recording, verdict: Verdict, failure: Judgement, match: KnownFailure | None
) -> Verdict:
    kinds = list(dict.fromkeys(finding.kind for finding in failure.findings))
    diagnosis = diagnose(failure, recording.shapes, verdict.limits)
    triage = recording.triage or Triage()
    if triage.area and diagnosis.area == "cannot tell":  # its first line says why it could not
        diagnosis = Diagnosis(area=triage.area, evidence=diagnosis.evidence[1:])
    later = filter(None, [recording.isolation, *triage.evidence])
    diagnosis = diagnosis.but(evidence=(*diagnosis.evidence, *later))
    lines = [describe(failure.findings)]
    if failure.transcript.role == "probe":
        if verdict.limits.relative and "logprob" in kinds:
            lines.insert(0, _LEAK_OR_QUIET)
        else:
            lines.insert(0, _LEAK)
            kinds = [LEAK]
    if kinds[0] not in NOT_STARTED:
        lines += [f"diagnosis: {diagnosis.area}", *(f"  {line}" for line in diagnosis.evidence)]
    if triage.location:
        lines.append(f"location: {triage.location}")
    if triage.files:
        lines.append(f"in the report folder: {' and '.join(triage.files)}")
    verdict = verdict.but(location=triage.location, triage=recording.triage)
    codes = list(dict.fromkeys(finding.code for finding in failure.findings))
    failure = failure.model_copy(update={"repeats": ()})
    verdict = verdict.but(findings=kinds, codes=codes, failure=failure, diagnosis=diagnosis)
    return _told(recording, verdict, lines, match)


def _told(
    recording: Recording, verdict: Verdict, lines: list[str], match: KnownFailure | None
) -> Verdict:
    if match:
        lines.insert(0, f"known failure {match.id}: {match.reason}")
    elif listed := {known.id: None for known in recording.known_failures}:
        lines.append(f"This is not what the known failure {' or '.join(listed)} shows.")
    if recording.rerun:
        lines.append(f"rerun: {recording.rerun}")
    return verdict.but(
        outcome="known_failure" if match else "failed",
        known_failure=match.id if match else None,
        reason=match.reason if match else "",
        message="\n".join(lines),
    )
