"""Turns findings into a failed verdict, with the message that a user reads."""

from collections.abc import Sequence

from vllm_spyre_tests._judge.diagnosis import diagnose
from vllm_spyre_tests._judge.directions import Sight
from vllm_spyre_tests._judge.hooks import JudgeHooks
from vllm_spyre_tests._judge.known import KnownFailureMatcher
from vllm_spyre_tests._records import acceptance
from vllm_spyre_tests._records.findings import DIRECTIONS, LEAK, NOT_STARTED, Finding
from vllm_spyre_tests._records.known_failures import KnownFailure
from vllm_spyre_tests._records.locations import Triage
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._records.transcripts import Transcript
from vllm_spyre_tests._records.verdicts import (
    Diagnosis,
    Judgement,
    Verdict,
)

_SHOWN_FINDINGS = 3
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


def failed_on(recording: Recording, verdict: Verdict, finding: Finding) -> Verdict:
    """On something that no transcript shows."""
    verdict = verdict.but(findings=[finding.kind], codes=[finding.code])
    return with_message(
        recording, verdict, [describe([finding])], KnownFailureMatcher(recording).of(finding)
    )


def went_wrong(
    recording: Recording,
    verdict: Verdict,
    failure: Judgement,
    features: Sequence[JudgeHooks],
    match: KnownFailure | None = None,
    sight: Sight | None = None,
    noise: Sequence[Finding] = (),
) -> Verdict:
    kinds = list(dict.fromkeys(finding.kind for finding in failure.findings))
    diagnosis = diagnose(failure, recording.shapes, verdict.limits, features)
    triage = recording.triage or Triage()
    if triage.area and diagnosis.area == "cannot tell":  # its first line says why it could not
        diagnosis = Diagnosis(area=triage.area, evidence=diagnosis.evidence[1:])
    location, evidence = triage.location, triage.evidence
    if sight and not location:
        location, is_the_finding = sight.location, failure.findings[0].code in DIRECTIONS
        evidence = tuple(e for e in evidence if not (location and e.startswith("not located")))
        evidence += () if is_the_finding else (sight.text,)
    later = filter(None, [recording.isolation, *evidence])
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
    if location:
        lines.append(f"location: {location}")
    if noise and verdict.limits.noise_ratio:
        lines += [describe(noise)] if noise[0] not in failure.findings[:_SHOWN_FINDINGS] else []
        model = recording.planned_model or recording.model
        lines.append(
            acceptance.to_accept_noise(recording.section, model, verdict.limits.noise_ratio)
        )
    if triage.files:
        lines.append(f"in the report folder: {' and '.join(triage.files)}")
    verdict = verdict.but(location=location, triage=recording.triage)
    codes = list(dict.fromkeys(finding.code for finding in (*failure.findings, *noise)))
    failure = failure.model_copy(update={"repeats": ()})
    verdict = verdict.but(findings=kinds, codes=codes, failure=failure, diagnosis=diagnosis)
    if not match:
        lines += seen_before(recording, failure.findings[0], failure.transcript)
    return with_message(recording, verdict, lines, match)


def seen_before(recording: Recording, finding: Finding, transcript: Transcript | None) -> list[str]:
    """A hint, if the finding is what a known failure of another version shows."""
    others = recording.failures_of_other_versions
    like = [k.but(shows=k.shows.but(as_if={}, always=False, config={})) for k in others]
    matcher = KnownFailureMatcher(recording.model_copy(update={"known_failures": like}))
    if not (known := matcher.of(finding, transcript)):
        return []
    where = f"{known.where.plugin}{known.where.versions}"
    return [f"It looks like {known.id}, a known failure of {where}.", acceptance.to_carry(known.id)]


def with_message(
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
