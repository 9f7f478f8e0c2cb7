"""Turns findings into a failed verdict, with the message that a user reads.

A finding is one thing that a check found wrong. A recording is all that a test ran, and each of its
transcripts is some requests with their outputs. The probe is a few plain requests after the test.
"""

from collections.abc import Sequence

from vllm_spyre_tests._judge.diagnosis import diagnose
from vllm_spyre_tests._judge.directions import DirectionsResult
from vllm_spyre_tests._judge.hooks import JudgeHooks
from vllm_spyre_tests._judge.known import KnownFailureMatcher
from vllm_spyre_tests._records import acceptance
from vllm_spyre_tests._records.findings import CRASHES, DIRECTIONS, LEAK, NOT_STARTED, Finding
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


def describe(findings: Sequence[Finding], max_shown: int = _SHOWN_FINDINGS) -> str:
    """Return a line for each of the first findings, and a count of the rest."""
    lines = [f"[{finding.kind}] {finding.message}" for finding in findings[:max_shown]]
    if len(findings) > len(lines):
        lines.append(f"... and {len(findings) - len(lines)} more finding(s)")
    return "\n".join(lines)


def failed_on(recording: Recording, verdict: Verdict, finding: Finding) -> Verdict:
    """Return the verdict on a finding that comes with no judged transcript."""
    verdict = verdict.but(findings=[finding.kind], codes=[finding.code])
    return with_message(
        recording, verdict, [describe([finding])], KnownFailureMatcher(recording).of(finding)
    )


def failed_on_transcript(
    recording: Recording,
    verdict: Verdict,
    failure: Judgement,
    features: Sequence[JudgeHooks],
    match: KnownFailure | None = None,
    directions_result: DirectionsResult | None = None,
    noise: Sequence[Finding] = (),
) -> Verdict:
    """Return the verdict on a transcript with findings, with its diagnosis and location.

    `match` is the known failure that explains them, if any. `noise` holds the finding that the
    engine is noisier than its number format explains. `directions_result` names the part of the
    model that acts as if it were scaled.
    """
    kinds = list(dict.fromkeys(finding.kind for finding in failure.findings))
    diagnosis = diagnose(failure, recording.shapes, verdict.limits, features)
    triage = recording.triage or Triage()  # This is what reruns on fresh engines showed.
    # Weights that were loaded wrongly look like wrong arithmetic, until a rerun tells them apart.
    if triage.area == "start-up" or (triage.area and diagnosis.area == "cannot tell"):
        # The first line of evidence, which gives the reason for the earlier area, no longer holds.
        diagnosis = Diagnosis(area=triage.area, evidence=diagnosis.evidence[1:])
    if recording.unmet_requirement and kinds[0] in CRASHES:
        diagnosis = Diagnosis(area="interface", evidence=("the plugin is not made for this vLLM",))
    location, evidence = triage.location, triage.evidence
    if directions_result and not location:
        location = directions_result.location
        is_already_shown = failure.findings[0].code in DIRECTIONS
        evidence = tuple(e for e in evidence if not (location and e.startswith("not located")))
        evidence += () if is_already_shown else (directions_result.text,)
    # `isolation` says which other requests the failure needed in those reruns.
    later = filter(None, [recording.isolation, *evidence])
    diagnosis = diagnosis.but(evidence=(*diagnosis.evidence, *later))
    lines = [describe(failure.findings)]
    if failure.transcript.role == "probe":
        limits_come_from_noise = verdict.limits.relative
        if limits_come_from_noise and "logprob" in kinds:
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
            acceptance.advice_to_accept_noise(recording.section, model, verdict.limits.noise_ratio)
        )
    if triage.files:
        lines.append(f"in the report folder: {' and '.join(triage.files)}")
    verdict = verdict.but(location=location, triage=recording.triage)
    codes = list(dict.fromkeys(finding.code for finding in (*failure.findings, *noise)))
    failure = failure.model_copy(update={"repeats": ()})  # an output's later wrong tokens
    verdict = verdict.but(findings=kinds, codes=codes, failure=failure, diagnosis=diagnosis)
    if not match:
        lines += other_version_hint(recording, failure.findings[0], failure.transcript)
    return with_message(recording, verdict, lines, match)


def other_version_hint(
    recording: Recording, finding: Finding, transcript: Transcript | None
) -> list[str]:
    """Return the lines of a hint if the finding fits a known failure of another version or plugin."""
    others = recording.failures_of_other_versions
    # Drop the conditions that only the reference (Hugging Face's model) could check.
    loosened = [k.but(shows=k.shows.but(as_if={}, always=False, config={})) for k in others]
    matcher = KnownFailureMatcher(recording.model_copy(update={"known_failures": loosened}))
    if not (known := matcher.of(finding, transcript)):
        return []
    where = f"{known.where.plugin}{known.where.versions}"
    hint = f"It looks like {known.id}, a known failure of {where}."
    if not recording.version_of(known.where.plugin):  # It is another plugin's.
        return [hint]
    return [hint, acceptance.advice_to_carry_failure(known.id)]


def with_message(
    recording: Recording, verdict: Verdict, lines: list[str], match: KnownFailure | None
) -> Verdict:
    """Set the message, and the outcome: "known_failure" with a `match`, and otherwise "failed"."""
    if match:
        lines.insert(0, f"known failure {match.id}: {match.reason}")
    elif listed := {known.id: None for known in recording.known_failures}:
        lines.append(f"This is not what the known failure {' or '.join(listed)} shows.")
    if recording.unmet_requirement and not match:
        lines.insert(0, f"{recording.unmet_requirement}.")
    if recording.combination and not match:
        values = (
            f"{k}={v}" for k, v in recording.combination.items() if v not in ("default", "off")
        )
        lines.append(f"combination: {', '.join(values)}")
    if recording.rerun:
        lines.append(f"rerun: {recording.rerun}")
    return verdict.but(
        outcome="known_failure" if match else "failed",
        known_failure=match.id if match else None,
        reason=match.reason if match else "",
        message="\n".join(lines),
    )
