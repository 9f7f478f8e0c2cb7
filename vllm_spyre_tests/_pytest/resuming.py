"""`--resume`: go on with the run in the report folder, if this is the same run."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from vllm_spyre_tests._data import files
from vllm_spyre_tests._data.cases import Case
from vllm_spyre_tests._data.errors import UsageError
from vllm_spyre_tests._data.verdicts import Verdict
from vllm_spyre_tests._judge.transcript import Judge
from vllm_spyre_tests._pytest.run import Run
from vllm_spyre_tests._report.folder import ReportFolder
from vllm_spyre_tests._report.ownership import MANIFEST, transcripts_in
from vllm_spyre_tests._runs.verdicts import verdict_of

_ADVICE = "Give the options of the first run, or leave --resume out to start again"
_SHOWN = 4


def reopen(run: Run, path: Path) -> ReportFolder:
    """Lock the folder, and tell the run which tests have finished. Nothing is written yet."""
    if not (path / MANIFEST).is_file():
        raise UsageError(f"{path}: there is no run to resume here, since {MANIFEST} is missing")
    folder = ReportFolder(path, run.say, set_aside=False)
    folder.read_back()
    run.finished = frozenset(case.id for case in _cases(folder))
    began = run.finished or folder.manifest.planned is not None
    if began and not folder.manifest.identity:
        raise UsageError(f"{path}: cannot resume: {MANIFEST} does not say what the run tested")
    return folder


def confirm_selection(run: Run, folder: ReportFolder, selected: Sequence[str]) -> None:
    """`selected` is without the tests that have finished."""
    left = set(folder.manifest.missing(run.finished))
    if others := sorted(left ^ set(selected)):
        raise UsageError(
            f"{folder.path}: cannot resume: the settings or the selection of tests differ, "
            f"in {len(others)} test(s) such as {others[0]}. {_ADVICE}"
        )


def confirm_identity(folder: ReportFolder, now: Mapping[str, str]) -> None:
    before = folder.manifest.identity
    if changed := [name for name in {**before, **now} if before.get(name) != now.get(name)]:
        raise UsageError(
            f"{folder.path}: cannot resume, since these differ from the first run: "
            f"{', '.join(changed[:_SHOWN])}. {_ADVICE}"
        )


def finished_cases(run: Run, folder: ReportFolder) -> Iterator[tuple[Case, Verdict]]:
    """Judged again, which starts no engine. The reference has its answers in the cache."""
    for case in _cases(folder):
        judge = None
        if case.weights and not run.host.record_only:
            trust = _trusts(run, case)
            judge = Judge(case.criteria, run.host.references.recorded(case.weights, None, trust))
        yield case, verdict_of(case, judge)


def _trusts(run: Run, case: Case) -> bool:
    """Only the settings can allow a model's own code. A stored file cannot."""
    return any(t.model.id == case.model and t.model.trust_remote_code for t in run.targets)


def _cases(folder: ReportFolder) -> Iterator[Case]:
    for path in transcripts_in(folder.path):
        try:
            yield files.load(Case, path, "transcript")
        except UsageError as error:
            raise UsageError(f"{error}\nDelete this file, and its test runs again") from None
