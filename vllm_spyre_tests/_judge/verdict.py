"""From a test's recording to its verdict. A live run and `judge` both come through here."""

from collections.abc import Sequence

from vllm_spyre_tests._base.errors import NoReference
from vllm_spyre_tests._base.terms import POOLING_KINDS, Reading
from vllm_spyre_tests._judge.declaring import area_of
from vllm_spyre_tests._judge.directions import Sight
from vllm_spyre_tests._judge.failures import (
    describe,
    failed_on,
    seen_before,
    went_wrong,
    with_message,
)
from vllm_spyre_tests._judge.hooks import JudgeHooks
from vllm_spyre_tests._judge.known import KnownFailureMatcher
from vllm_spyre_tests._judge.limits import hides_a_gross_fault
from vllm_spyre_tests._judge.transcript import Judge
from vllm_spyre_tests._judge.uses import uses_in
from vllm_spyre_tests._records import acceptance
from vllm_spyre_tests._records.findings import CRASHES, DIRECTIONS, NOT_STARTED, Finding
from vllm_spyre_tests._records.known_failures import KnownFailure
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._records.verdicts import (
    CheckOutcome,
    Diagnosis,
    Judgement,
    Verdict,
)

_SHOWN_OF_AN_INSPECTION = 100
"""Each of those is a fault of its own."""


def verdict_of(
    recording: Recording, judge: Judge | None, features: Sequence[JudgeHooks]
) -> Verdict:
    """Without a judge the test is only recorded, and fails only on what needs no reference."""
    try:
        return decide(recording, judge, features)
    except NoReference as error:
        return unjudgeable(recording, str(error))


def decide(recording: Recording, judge: Judge | None, features: Sequence[JudgeHooks]) -> Verdict:
    """The same, but it raises `NoReference`, for a caller that can do something about that."""
    if recording.transcripts and recording.transcripts[0].role == "probe":
        return unjudgeable(recording, "the record has lost its scenario, and holds only the probe")
    if judge and recording.transcripts:
        verdict = _judged(recording, _blank(recording), judge)
    else:
        verdict = _unjudged(recording, _blank(recording))
    verdict = verdict.but(uses=uses_in(recording, verdict, features))
    verdict = _held_to_its_refusals(recording, verdict)
    verdict = _inspected(recording, verdict) if recording.inspections else verdict
    return (
        verdict.but(unreadable=_undeclared(recording, verdict)) if verdict.inconclusive else verdict
    )


def unjudgeable(recording: Recording, cause: str) -> Verdict:
    return failed_on(recording, _blank(recording), Finding(code="error", message=cause))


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
                return failed_on(recording, verdict, finding)
            return recorded.but(checked="nothing") if finding.kind == "start" else recorded
    if recording.error:
        return failed_on(recording, verdict, Finding(code="error", message=recording.error))
    if recording.transcripts and recording.skipped is None:
        return recorded
    if recording.assertion:
        return failed_on(recording, verdict, Finding(code="assertion", message=recording.assertion))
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
            failure = judgement.but(findings=new)
            sight = _located(recording, judge, failure)
            noise = _noise(recording, judge)
            verdict = went_wrong(recording, verdict, failure, judge.features, None, sight, noise)
            return verdict.but(message="\n".join([verdict.message, *known.troubles]))
        if match:
            explained.append((judgement, match))
    verdict = _with_figures(recording, verdict, judgements, judge)

    if explained:
        failure, match = explained[0]
        return went_wrong(recording, verdict, failure, judge.features, match)
    verdict = _with_directions(recording, verdict, judgements, judge)
    if verdict.outcome == "failed":
        return verdict
    if recording.error:
        return failed_on(recording, verdict, Finding(code="error", message=recording.error))
    if recording.assertion:
        return failed_on(recording, verdict, Finding(code="assertion", message=recording.assertion))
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


def _with_directions(
    recording: Recording, verdict: Verdict, judgements: list[Judgement], judge: Judge
) -> Verdict:
    """Adds the check that pools the tests of an engine, for a test that has passed all others."""
    kind = recording.weights.kind if recording.weights else "decoder"
    if hides_a_gross_fault(verdict.limits, kind):
        reason = "the engine is so noisy that its limits would hide a gross fault"
        blind = CheckOutcome(
            name="noise", answer="cannot tell", reason=reason, unreadable="arithmetic"
        )
        return verdict.but(checks=(blind, *(own for own in verdict.checks if own.name != "noise")))
    if not verdict.limits.relative or any(k.is_of_arithmetic for k in recording.known_failures):
        return verdict
    transcripts = [*filter(None, [recording.calibration]), *recording.transcripts]
    if not (sight := judge.directions.check(recording.id, lambda: judge.samples(transcripts))):
        return verdict
    answer = "fails" if sight.share > 1 else "holds"
    check = CheckOutcome(name="directions", answer=answer, tokens=sight.tokens, share=sight.share)
    verdict = verdict.but(checks=(*verdict.checks, check), smallest_fault=sight.smallest_fault)
    if answer == "holds":
        return verdict
    finding = Finding(code=DIRECTIONS[kind in POOLING_KINDS], message=sight.text)
    if judge.pool.tests > 1:  # the test alone may have too few tokens
        recording = recording.but(rerun=recording.rerun.rpartition(" -k ")[0])
    failure = judgements[0].but(findings=[finding])
    return went_wrong(recording, verdict, failure, judge.features, sight=sight)


def _located(recording: Recording, judge: Judge, failure: Judgement) -> Sight | None:
    """By directions, where the arithmetic is wrong and hooks have not shown where."""
    claims, hooked = recording.claims, recording.triage and recording.triage.errors
    if not any(finding.kind in ("logprob", "vector") for finding in failure.findings):
        return None
    if hooked and any(share > 1 for row in hooked.rows.values() for share in row):
        return None
    if not claims.own_weights or any(k.is_of_arithmetic for k in recording.known_failures):
        return None
    transcripts = [
        failure.transcript,
        *filter(None, [recording.calibration]),
        *recording.transcripts,
    ]
    return judge.directions.locate(recording.id, lambda: judge.samples(transcripts))


def _noise(recording: Recording, judge: Judge) -> list[Finding]:
    """The finding that the engine is over the cap on noise, whatever else has failed first."""
    findings = judge.judge(recording.calibration).findings if recording.calibration else ()
    return [finding for finding in findings if finding.code.endswith(".noise")]


def _held_to_its_refusals(recording: Recording, verdict: Verdict) -> Verdict:
    """A backend that lists its refusals must not turn down any other request or call."""
    listed = recording.claims.may_refuse
    if listed is None or recording.refused or verdict.outcome in ("failed", "known_failure"):
        return verdict
    refused = {name for use in verdict.uses if use.state == "refused" for name in use.features}
    for name in sorted(refused.difference(listed)):
        text = (
            f"the engine refused {name}. {acceptance.to_accept_a_refusal(recording.section, name)}"
        )
        finding = Finding(code="refusal.unexpected", message=text, words=name)
        return failed_on(recording, verdict.but(inconclusive=False), finding)
    return verdict


def _undeclared(recording: Recording, verdict: Verdict) -> list[Reading]:
    """What could not be read in an inconclusive test, less what the backend and the user declare."""
    names: set[Reading | None] = {recording.unreadable, *(own.unreadable for own in verdict.checks)}
    if recording.inconclusive:  # the test's own reason may follow from any observer
        names.update(name for transcript in recording.transcripts for name in transcript.unreadable)
    if any(inspection.notes and not inspection.count for inspection in recording.inspections):
        names.add("inspections")
    return sorted(name for name in names if name and name not in recording.claims.unreadable)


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
        lines += seen_before(recording, new[0], None) if new else []
        return with_message(recording, verdict, lines, None if new else matched[0][1])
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
    """A fix fails its test until the entry is retired, or the fault could return unnoticed."""
    due = _due(recording)
    fixed = list({known.id: None for known in due})
    message = f"This test passes, and is listed as a known failure: {due[0].reason}"
    return verdict.but(
        outcome="failed", fixed=fixed, message=f"{message}\n{acceptance.to_retire(fixed)}"
    )
