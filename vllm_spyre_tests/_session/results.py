"""A run's verdicts come together here, for its tally, report folder, `--resume` and exit code.

A recording is all that one test ran and saw, and a verdict is that test's outcome.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from vllm_spyre_tests._base import exits, files
from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.log import log
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge.transcript import Judge
from vllm_spyre_tests._judge.verdict import verdict_of
from vllm_spyre_tests._models import layouts
from vllm_spyre_tests._plan.planning import engines_among
from vllm_spyre_tests._plan.targets import Target
from vllm_spyre_tests._records.recordings import PLUGIN_MODE, Recording
from vllm_spyre_tests._records.verdicts import Verdict
from vllm_spyre_tests._report import text
from vllm_spyre_tests._report.folder import ReportFolder
from vllm_spyre_tests._report.ownership import MANIFEST, transcripts_in
from vllm_spyre_tests._report.tally import Tally, is_checked
from vllm_spyre_tests._session import scenario_fit
from vllm_spyre_tests._session.identity import identity_of
from vllm_spyre_tests._session.session import Session

_RESUME_ADVICE = "Give the options of the first run, or leave --resume out to start again"
_MAX_DIFFERENCES_SHOWN = 4


class Results:
    """This class knows which tests were planned, and which of them have a verdict."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.tally = Tally()
        self.folder: ReportFolder | None = None
        self.planned: Sequence[str] | None = None
        """These are the ids of the run's tests. It is None until the tests are about to run."""
        self.finished: frozenset[str] = frozenset()
        """These are the ids of the tests that ran before `--resume`."""
        self.closing_lines: list[str] = []
        """The terminal shows these lines after the summary."""
        self._resumes = False
        self._with_verdict: set[str] = set()
        self._checked_inputs: set[str] = set()

    def open(self, path: Path, resume: bool = False) -> None:
        """Lock the report folder. With `resume`, read it back and write nothing yet."""
        self._resumes = resume
        if not resume:
            self.folder = ReportFolder(path, inputs=self._session.settings.scenarios)
            return
        if not (path / MANIFEST).is_file():
            raise UsageError(f"{path}: there is no run to resume here, since {MANIFEST} is missing")
        folder = ReportFolder(path, set_aside=False)
        folder.read_back()
        self.finished = frozenset(recording.id for recording in _stored_recordings(folder))
        if (self.finished or folder.manifest.planned is not None) and not folder.manifest.identity:
            raise UsageError(f"{path}: cannot resume: {MANIFEST} does not say what the run tested")
        self.folder = folder

    def begin(
        self,
        selected: Mapping[str, Target],
        here: bool,
        runxfail: bool,
        whole: Collection[str],
        combines: bool,
    ) -> None:
        """Fix the list of planned tests, and raise every usage error that can be known by now.

        `selected` maps each test's id to what it runs on, usually an engine.
        `here` is false if xdist's workers are remote, and then the models are on their machines.
        `whole` names the backends on which no option has left a test out.
        `combines` says whether a test of the covering array is selected.
        """
        session, folder = self._session, self.folder
        names_models_or_modes = session.settings.named_models or session.settings.modes
        self.tally.whole = dict.fromkeys(
            sorted(whole), "named" if names_models_or_modes else "default"
        )
        stored = folder.manifest.combinations if folder else ()
        self.tally.combinations = session.combinations if combines else list(stored)
        planned_before = folder.manifest.planned if folder else None
        planned = list(selected) if planned_before is None else planned_before
        if folder and planned_before is not None:
            _confirm_selection(folder, {*folder.manifest.missing(self.finished)} ^ {*selected})
        if here:
            session.fetch_models(selected.values())
            scenario_fit.refuse_invalid(session, engines_among(dict.fromkeys(selected.values())))
        if folder:
            specs = dict.fromkeys(filter(None, map(session.target_named_in, planned)))
            # The identity says what the run tests, which `--resume` must find unchanged.
            identity = identity_of(session, specs, runxfail) if here else {}
            if planned_before is not None:
                _confirm_identity(folder, identity)
                self._rejudge_finished(folder)
            folder.update(
                planned=planned,
                identity=identity,
                complete=False,
                whole=self.tally.whole,
                combinations=self.tally.combinations,
            )
        self.planned = planned

    def add(self, recording: Recording, verdict: Verdict, source: str | None = None) -> None:
        """Store and count a test. `source` is the user's prompt or scenario file that it ran."""
        if self.folder:
            if source:
                self.folder.update(inputs=self.folder.manifest.inputs | {recording.id: source})
            self.folder.save(recording)
        self._count(recording, verdict, source)

    @property
    def left(self) -> list[str]:
        """These are the ids of the planned tests that have no verdict yet."""
        return [name for name in self.planned or () if name not in self._with_verdict]

    def unchecked(self) -> Iterator[str]:
        """Yield a line for each thing that the command line named, and that was not checked."""
        tally, settings = self.tally, self._session.settings
        if tally.rows and not tally.checked_something:
            yield f"Nothing was checked: {tally.why_nothing_was_checked()}."
        elif settings.named_models:
            models = {row.model for row in tally.rows if row.mode != PLUGIN_MODE}
            # A layout is a model that a test brings along, so the user did not name it.
            unchecked_models = {m for m in models if not m.startswith(layouts.PREFIX)}
            unchecked_models -= {model for _, model in tally.checked}
            for model in sorted(unchecked_models):
                yield f"Not checked: --model {model}. None of its tests judged a token."
        for backend in () if settings.base_url else settings.named_backends:
            reasons = [
                spec.skip_reason for spec in self._session.targets if spec.backend is backend
            ]
            if all(reasons):
                reason = reasons[0] if reasons else "it has no model"
                yield f"Not checked: --backend {backend.name} cannot run: {reason}."
            elif tally.rows and backend.name not in {name for name, _ in tally.checked}:
                yield f"Not checked: --backend {backend.name}. None of its tests judged a token."
        for path, flag in settings.named_inputs.items():
            if str(path) not in self._checked_inputs:
                yield (
                    f"Not checked: {flag} {path}. Its tests were deselected, skipped or left, "
                    "or no token came of them."
                )

    def finish(self, code: int, ended: bool) -> int:
        """Write the reports, and return the exit code. `ended` is false for an interrupted run."""
        tally, folder = self.tally, self.folder
        if self.planned is None and self._resumes:
            self.folder = None  # The run was refused or never began, so its folder stays as it is.
            return code
        tally.notices |= self._session.notices
        tally.left = self.left
        if folder:
            folder.finish(tally, complete=ended and not tally.left)
        if tally.rows:
            text.write_job_summary(tally)
        return (
            exits.REPORT_NOT_WRITTEN
            if folder and folder.write_error and code == exits.PASSED
            else code
        )

    def _rejudge_finished(self, folder: ReportFolder) -> None:
        """Judge the finished tests again. No engine starts, and Hugging Face's side is cached."""
        session = self._session
        log.info(f"resuming: {len(self.finished)} test(s) have finished already")
        folder.delete_reports()
        # Only the settings can allow a model's own code. A stored file cannot.
        trusted = {spec.model.id for spec in session.specs if spec.model.trust_remote_code}
        for recording in _stored_recordings(folder):
            judge = None
            if recording.weights and not session.record_only:
                trust = recording.model in trusted
                reference = session.references.recorded(recording.weights, None, trust)
                errors_so_far = session.pools[recording.engine]
                judge = Judge(recording.claims, reference, FEATURES, errors_so_far)
            source = folder.manifest.inputs.get(recording.id)
            self._count(recording, verdict_of(recording, judge, FEATURES), source)
        for cause in self.tally.causes.smallest_first():
            self.closing_lines.append(text.describe_cause(cause, "FAILED before --resume:"))

    def _count(self, recording: Recording, verdict: Verdict, source: str | None) -> None:
        self.tally.add(recording, verdict)
        self._with_verdict.add(recording.id)
        if source and is_checked(verdict):
            self._checked_inputs.add(source)


def _confirm_selection(folder: ReportFolder, differing: Collection[str]) -> None:
    if differing:
        raise UsageError(
            f"{folder.path}: cannot resume: the settings or the selection of tests differ, "
            f"in {len(differing)} test(s) such as {min(differing)}. {_RESUME_ADVICE}"
        )


def _confirm_identity(folder: ReportFolder, now: Mapping[str, str]) -> None:
    before = folder.manifest.identity
    if changed := [name for name in {**before, **now} if before.get(name) != now.get(name)]:
        raise UsageError(
            f"{folder.path}: cannot resume, since these differ from the first run: "
            f"{', '.join(changed[:_MAX_DIFFERENCES_SHOWN])}. {_RESUME_ADVICE}"
        )


def _stored_recordings(folder: ReportFolder) -> Iterator[Recording]:
    for path in transcripts_in(folder.path):
        try:
            yield files.load(Recording, path, "transcript")
        except UsageError as error:
            raise UsageError(f"{error}\nDelete this file, and its test runs again") from None
