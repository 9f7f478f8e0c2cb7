"""This module makes the files in `repro/`, for a failure in a test or in the fuzzer."""

from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.scenarios import Scenario
from vllm_spyre_tests._records.verdicts import Judgement
from vllm_spyre_tests._report.repro import Repro, name_for
from vllm_spyre_tests._session.recorder import EngineRecorder
from vllm_spyre_tests._triage.literals import Literals
from vllm_spyre_tests._triage.script import Script


def repro_of(recorder: EngineRecorder, recording: Recording, failure: Judgement) -> Repro:
    """Make a scenario file of a decoder's requests, and a vLLM script if one can show the fault."""
    assert recorder.judge
    spec, literals = recorder.spec, Literals(name_for(recording.id))
    script = Script(spec, failure, recorder.judge)
    # A transcript that is not the test's own is from an experiment, and those run offline.
    ran_offline = not spec.server or failure.transcript not in recording.all_transcripts
    source = script.source(literals) if ran_offline and script.shows_the_fault else None
    return Repro(
        name=literals.name,
        scenario=_scenario(recording, failure) if spec.setup.kind == "decoder" else None,
        script=source,
        folders=literals.folders,
        images={file: image for image, file in literals.images.items()},
    )


def _scenario(recording: Recording, failure: Judgement) -> Scenario:
    first = failure.findings[0]
    # A start that fails needs no request, but a scenario has at least one.
    scenario = recording.scenario(failure.transcript.requests or [Request([0], max_tokens=1)])
    return scenario.but(
        note=first.message.partition("\n")[0], fails_with=recording.failed_with or first.kind
    )
