"""Turns a test's recording, which holds all that the test ran, into its verdict.

A live run and the command `judge` both come through here. A transcript is some requests with all
that came back, and a finding is one thing that is wrong. Besides the test's own transcripts, a
recording may have a calibration, which measures the engine's noise, and a probe: a few plain
requests after the test, which go wrong if the test left the engine in a bad state.
"""

from collections.abc import Sequence

from vllm_spyre_tests._base.errors import NoReference
from vllm_spyre_tests._base.terms import POOLING_KINDS, Reading
from vllm_spyre_tests._judge.declaring import area_of
from vllm_spyre_tests._judge.directions import DirectionsResult
from vllm_spyre_tests._judge.failures import (
    describe,
    failed_on,
    failed_on_transcript,
    other_version_hint,
    with_message,
)
from vllm_spyre_tests._judge.hooks import JudgeHooks
from vllm_spyre_tests._judge.known import KnownFailureMatcher
from vllm_spyre_tests._judge.limits import hides_a_gross_fault
from vllm_spyre_tests._judge.measuring import samples_of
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

_SHOWN_INSPECTION_FINDINGS = 100
"""An inspection, as of the plugin's source, shows this many findings. Each is its own fault."""


def verdict_of(
    recording: Recording, judge: Judge | None, features: Sequence[JudgeHooks]
) -> Verdict:
    """Return the test's verdict.

    Without a judge the test is only recorded, and fails only on what needs no reference (Hugging
    Face's model).
    """
    try:
        return verdict_or_raise(recording, judge, features)
    except NoReference as error:
        return unjudgeable(recording, str(error))


def verdict_or_raise(
    recording: Recording, judge: Judge | None, features: Sequence[JudgeHooks]
) -> Verdict:
    """Return the test's verdict, or raise `NoReference` for a caller that can handle it."""
    if recording.transcripts and recording.transcripts[0].role == "probe":
        return unjudgeable(recording, "the record has lost its scenario, and holds only the probe")
    if judge and recording.transcripts:
        verdict = _judged(recording, _blank(recording), judge)
        verdict = verdict.but(samples=samples_of(recording, judge))
    else:
        verdict = _unjudged(recording, _blank(recording))
    verdict = verdict.but(uses=uses_in(recording, verdict, features))
    verdict = _with_unlisted_refusals(recording, verdict)
    verdict = _with_inspections(recording, verdict) if recording.inspections else verdict
    return (
        verdict.but(unreadable=_undeclared_unreadable(recording, verdict))
        if verdict.inconclusive
        else verdict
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
    """Judge each transcript, and return the first of the outcomes below that applies."""
    judge.calibrate(recording.calibration)
    known = KnownFailureMatcher(recording, judge)
    judgements: list[Judgement] = []
    explained: list[tuple[Judgement, KnownFailure]] = []
    for transcript in filter(None, [*recording.transcripts, recording.calibration]):
        judgement = judge.judge(transcript)
        judgements.append(judgement)
        new, match = known.split(judgement)
        if new:  # What follows a wrong transcript proves nothing.
            verdict = _with_figures(recording, verdict, judgements, judge)
            failure = judgement.but(findings=new)
            directions_result = _locate_by_directions(recording, judge, failure)
            noise = _noise_findings(recording, judge)
            verdict = failed_on_transcript(
                recording, verdict, failure, judge.features, None, directions_result, noise
            )
            # `troubles` names the known failures whose expressions could not be evaluated.
            return verdict.but(message="\n".join([verdict.message, *known.troubles]))
        if match:
            explained.append((judgement, match))
    verdict = _with_figures(recording, verdict, judgements, judge)

    if explained:
        failure, match = explained[0]
        return failed_on_transcript(recording, verdict, failure, judge.features, match)
    verdict = _with_directions(recording, verdict, judgements, judge)
    if verdict.outcome == "failed":
        return verdict
    if recording.error:
        return failed_on(recording, verdict, Finding(code="error", message=recording.error))
    if recording.assertion:
        return failed_on(recording, verdict, Finding(code="assertion", message=recording.assertion))
    if recording.skipped is not None:
        return verdict.but(outcome="skipped", message=recording.skipped)
    reason = recording.inconclusive or _why_inconclusive(recording, verdict)
    if reason:
        return _inconclusive(verdict, reason)
    if _expected_failures(recording) and not recording.inspections:
        return _fixed(recording, verdict)
    if recording.claims.liveness_only:
        return verdict.but(message="liveness only: not compared with Hugging Face")
    return verdict


def _with_directions(
    recording: Recording, verdict: Verdict, judgements: list[Judgement], judge: Judge
) -> Verdict:
    """Add the check of directions, for a test that has passed all other checks.

    A direction is how the logits would move if one part of the model were scaled. The check looks
    for one in the errors of all the engine's tests so far.
    """
    kind = recording.kind
    if hides_a_gross_fault(verdict.limits, kind):
        reason = "the engine is so noisy that its limits would hide a gross fault"
        blind = CheckOutcome(
            name="noise", answer="cannot tell", reason=reason, unreadable="arithmetic"
        )
        return verdict.but(
            checks=(blind, *(outcome for outcome in verdict.checks if outcome.name != "noise"))
        )
    if not verdict.limits.relative or any(k.is_of_arithmetic for k in recording.known_failures):
        return verdict
    transcripts = recording.all_transcripts
    if not (
        directions_result := judge.directions.check(
            recording.id, lambda: judge.samples(transcripts)
        )
    ):
        return verdict
    answer = "fails" if directions_result.share > 1 else "holds"  # a share of the limit
    check = CheckOutcome(
        name="directions",
        answer=answer,
        tokens=directions_result.tokens,
        share=directions_result.share,
    )
    verdict = verdict.but(
        checks=(*verdict.checks, check), smallest_fault=directions_result.smallest_fault
    )
    if answer == "holds":
        return verdict
    finding = Finding(code=DIRECTIONS[kind in POOLING_KINDS], message=directions_result.text)
    # If the errors of several tests were pooled, rerun them all. One alone may have too few tokens.
    if judge.pool.tests > 1:
        recording = recording.but(rerun=recording.rerun.rpartition(" -k ")[0])
    failure = judgements[0].but(findings=[finding])
    return failed_on_transcript(
        recording, verdict, failure, judge.features, directions_result=directions_result
    )


def _locate_by_directions(
    recording: Recording, judge: Judge, failure: Judgement
) -> DirectionsResult | None:
    """Locate wrong arithmetic by the directions of its errors, unless hidden states located it."""
    claims, layer_errors = recording.claims, recording.triage and recording.triage.errors
    if not any(finding.kind in ("logprob", "vector") for finding in failure.findings):
        return None
    if recording.measurement:  # It takes minutes, which `qualify` leaves to `check`.
        return None
    if layer_errors and any(share > 1 for row in layer_errors.rows.values() for share in row):
        return None
    # Without `own_weights`, the reference has another checkpoint than the engine.
    if not claims.own_weights or any(k.is_of_arithmetic for k in recording.known_failures):
        return None
    transcripts = [
        failure.transcript,
        *recording.all_transcripts,
    ]
    return judge.directions.locate(recording.id, lambda: judge.samples(transcripts))


def _noise_findings(recording: Recording, judge: Judge) -> list[Finding]:
    """Return the finding that the engine is too noisy, even if another finding came first."""
    findings = judge.judge(recording.calibration).findings if recording.calibration else ()
    return [finding for finding in findings if finding.code.endswith(".noise")]


def _with_unlisted_refusals(recording: Recording, verdict: Verdict) -> Verdict:
    """Fail the test if the backend lists what it may refuse, and the engine refused more."""
    listed = recording.claims.may_refuse
    if listed is None or recording.refused or verdict.outcome in ("failed", "known_failure"):
        return verdict
    refused = {name for use in verdict.uses if use.state == "refused" for name in use.features}
    for name in sorted(refused.difference(listed)):
        text = f"the engine refused {name}. {acceptance.advice_to_accept_refusal(recording.section, name)}"
        finding = Finding(code="refusal.unexpected", message=text, words=name)
        return failed_on(recording, verdict.but(inconclusive=False), finding)
    return verdict


def _undeclared_unreadable(recording: Recording, verdict: Verdict) -> list[Reading]:
    """Name the parts of the engine that a test could not read, except those listed `unreadable`."""
    names: set[Reading | None] = {
        recording.unreadable,
        *(outcome.unreadable for outcome in verdict.checks),
    }
    if recording.inconclusive:  # The test gave up by itself, perhaps for lack of any of these.
        names.update(name for transcript in recording.transcripts for name in transcript.unreadable)
    if any(inspection.notes and not inspection.count for inspection in recording.inspections):
        names.add("inspections")
    return sorted(name for name in names if name and name not in recording.claims.unreadable)


def _with_inspections(recording: Recording, verdict: Verdict) -> Verdict:
    """Add the inspections, such as of the plugin's source or the log, which need no request."""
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
        lines = [describe(findings, _SHOWN_INSPECTION_FINDINGS), *known.troubles]
        lines += other_version_hint(recording, new[0], None) if new else []
        return with_message(recording, verdict, lines, None if new else matched[0][1])
    if verdict.outcome != "passed":
        return verdict
    if blind := next((i for i in inspections if not i.count), None):
        return _inconclusive(verdict, "; ".join(blind.notes) or f"there were no {blind.name}")
    return _fixed(recording, verdict) if _expected_failures(recording) else verdict


def _with_figures(
    recording: Recording, verdict: Verdict, judgements: list[Judgement], judge: Judge
) -> Verdict:
    """Add the token count, the errors, the limits and each check's outcome to the verdict."""
    # The test's own transcripts have the role "scenario". The others count only if they are wrong.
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
    """Merge the outcomes of each check. It fails if it ever failed, and else holds if it ever held.

    But if a check gave a reason why it could not tell, holding elsewhere does not make up for that.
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


def _why_inconclusive(recording: Recording, verdict: Verdict) -> str | None:
    """Say why a test in which nothing was wrong has still not been seen to be right, if so."""
    scenarios = [
        transcript for transcript in recording.transcripts if transcript.role == "scenario"
    ]
    if not scenarios:  # A baseline only shows what happens without the setting under test.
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


def _expected_failures(recording: Recording) -> list[KnownFailure]:
    """Return the known failures that this test must show."""
    expected = [known for known in recording.known_failures if known.tests]
    if recording.claims.liveness_only:  # With nothing compared, only a breakdown can show.
        return [
            k for k in expected if {f.partition(".")[0] for f in k.shows.findings} <= {*CRASHES}
        ]
    return expected


def _fixed(recording: Recording, verdict: Verdict) -> Verdict:
    """Fail a test that passes although it is listed as a known failure.

    It fails until the entry is retired, because otherwise the fault could return unnoticed.
    """
    expected = _expected_failures(recording)
    fixed = list({known.id: None for known in expected})
    message = f"This test passes, and is listed as a known failure: {expected[0].reason}"
    return verdict.but(
        outcome="failed",
        fixed=fixed,
        message=f"{message}\n{acceptance.advice_to_retire_failures(fixed)}",
    )
