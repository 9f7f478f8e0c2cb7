"""This module makes the files in `repro/`, for a failure in a test or in the fuzzer."""

from pathlib import Path

from vllm_spyre_tests._base.files import cache_folder
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.verdicts import Judgement
from vllm_spyre_tests._report.repro import Repro, name_for
from vllm_spyre_tests._session.recorder import EngineRecorder
from vllm_spyre_tests._triage.script import Script


def repro_of(recorder: EngineRecorder, recording: Recording, failure: Judgement) -> Repro:
    """Make a scenario file of the requests, and a plain vLLM script if one can show the fault."""
    name, folders = name_for(recording.id), {}

    def path_of(folder: Path) -> str:
        """Return the script's path to a folder. A generated folder is copied next to the script."""
        if not folder.is_relative_to(cache_folder("models").parent):
            return str(folder)
        folders[folder.name] = str(folder)
        return f"./{name}/{folder.name}"

    assert recorder.judge
    script, first = Script(recorder.spec, failure, recorder.judge), failure.findings[0]
    # A start that fails needs no request, but a scenario has at least one.
    scenario = recording.scenario(failure.transcript.requests or [Request([0], max_tokens=1)])
    scenario = scenario.but(
        note=first.message.partition("\n")[0], fails_with=recording.failed_with or first.kind
    )
    # Only an offline engine reports `bounds`, the limits of its scheduler.
    ran_offline = not recorder.spec.server or failure.transcript.bounds is not None
    source = script.source(path_of) if ran_offline and script.shows_the_fault else None
    return Repro(name=name, scenario=scenario, script=source, folders=folders)
