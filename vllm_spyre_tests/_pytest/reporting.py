"""In the controlling process: fix the plan, gather every record, and write the reports."""

from collections.abc import Generator, Sequence
from typing import Any

import pytest

from vllm_spyre_tests._config.files import path_from
from vllm_spyre_tests._data.cases import Case
from vllm_spyre_tests._data.verdicts import Verdict
from vllm_spyre_tests._pytest import resuming, scenario_fit, unchecked
from vllm_spyre_tests._pytest.identity import identity_of
from vllm_spyre_tests._pytest.items import target_of
from vllm_spyre_tests._pytest.run import Run, usage_errors
from vllm_spyre_tests._report import text
from vllm_spyre_tests._report.causes import Cause
from vllm_spyre_tests._report.folder import ReportFolder
from vllm_spyre_tests._report.tally import Tally, is_checked
from vllm_spyre_tests._runs.recording import blank_case
from vllm_spyre_tests._runs.targets import Target
from vllm_spyre_tests._runs.verdicts import verdict_of

_Exit = pytest.ExitCode
_ENDED = (_Exit.OK, _Exit.TESTS_FAILED, _Exit.NO_TESTS_COLLECTED)


class Reporting:
    """Knows which cases were planned and which came in, and sets the exit code by that."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._resumes = bool(run.config.getoption("vllm_resume"))
        self._tally = Tally()
        self._folder: ReportFolder | None = None
        self._planned: Sequence[str] | None = None
        """None until the tests are about to run."""
        self._present: set[str] = set()
        self._checked_inputs: set[str] = set()
        self._last_words: list[str] = []

    def pytest_sessionstart(self) -> None:
        run, config = self._run, self._run.config
        if (given := config.getoption("vllm_report")) and not config.option.collectonly:
            with usage_errors():
                path = path_from(given, config.invocation_params.dir)
                if self._resumes:
                    self._folder = resuming.reopen(run, path)
                else:
                    self._folder = ReportFolder(path, run.say, inputs=run.settings.scenarios)
                _ = run.targets

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        config = session.config
        if config.option.collectonly or config.pluginmanager.has_plugin("dsession"):
            return
        selected = {item.nodeid: target for item in session.items if (target := target_of(item))}
        self._begin(selected, here=True)
        if selected:
            self._run.start_services(selected.values())

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any, ids: list[str]) -> None:
        if self._planned is None:
            selected = {name: target for name in ids if (target := self._run.target_of(name))}
            self._begin(selected, here=bool(node.gateway.spec.popen))

    def _begin(self, selected: dict[str, Target], here: bool) -> None:
        """All that can be refused is refused now. Workers that are not `here` have the models."""
        run, folder = self._run, self._folder
        earlier = folder.manifest.planned if folder else None
        planned = list(selected) if earlier is None else earlier
        with usage_errors():
            if folder and earlier is not None:
                resuming.confirm_selection(run, folder, list(selected))
            if here:
                run.get_ready(selected.values())
                scenario_fit.refuse_invalid(run.host, dict.fromkeys(selected.values()))
            if folder:
                targets = dict.fromkeys(filter(None, map(run.target_of, planned)))
                identity = identity_of(run, targets) if here else {}
                if earlier is not None:
                    resuming.confirm_identity(folder, identity)
                    self._take_up(folder)
                folder.update(planned=planned, identity=identity, complete=False)
        self._planned = planned

    def _take_up(self, folder: ReportFolder) -> None:
        self._run.say(f"resuming: {len(self._run.finished)} test(s) have finished already")
        folder.withdraw_reports()
        for case, verdict in resuming.finished_cases(self._run, folder):
            self._count(case, verdict, folder.manifest.inputs.get(case.id))
        for cause in self._tally.causes.smallest_first():
            self._last_words.append(text.told(cause, "FAILED before --resume:"))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if record := vars(report).pop("vllm_record", None):
            case, verdict = (
                Case.model_validate_json(record[0]),
                Verdict.model_validate_json(record[1]),
            )
        elif (
            report.failed
            and "[" in report.nodeid
            and (target := self._run.target_of(report.nodeid))
        ):
            # A worker or a fork died, or a fixture failed on the way out.
            case = blank_case(self._run.host, target, report.nodeid).but(error=report.longreprtext)
            verdict = verdict_of(case, None)
        else:
            return
        source = vars(report).pop("vllm_input", None)
        if self._folder:
            if source:
                self._folder.update(inputs=self._folder.manifest.inputs | {case.id: source})
            self._folder.save(case)
        self._count(case, verdict, source)

    def _count(self, case: Case, verdict: Verdict, source: str | None) -> None:
        self._tally.add(case, verdict)
        self._present.add(case.id)
        if source and is_checked(verdict):
            self._checked_inputs.add(source)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        """pytest writes `--junitxml` and its own cache now, and would end on a full disk."""
        refused = None
        try:
            yield
        except OSError as error:
            refused = error
        self._finish(session)
        if refused:
            junit = session.config.getoption("xmlpath", None)
            what = f"{junit} or pytest's cache" if junit else "pytest's cache"
            self._last_words.append(f"cannot write {what}: {refused.strerror}")
            if session.exitstatus == _Exit.OK:
                session.exitstatus = _Exit.INTERNAL_ERROR

    def _finish(self, session: pytest.Session) -> None:
        tally, folder = self._tally, self._folder
        if self._planned is None and self._resumes:
            self._folder = None  # it was refused, or never began, so the folder stays as it is
            return
        tally.notices |= self._run.notices
        if self._planned is not None:
            tally.left = [name for name in self._planned if name not in self._present]
            session.exitstatus = self._exit_status(session)
        if folder:
            ended = self._planned is not None and session.exitstatus in _ENDED
            folder.finish(tally, complete=ended and not tally.left)
            if folder.trouble and session.exitstatus == _Exit.OK:
                session.exitstatus = _Exit.INTERNAL_ERROR
        if tally.rows:
            text.write_job_summary(tally)

    def _exit_status(self, session: pytest.Session) -> int:
        """pytest's own knows nothing of the cases, nor of those from before `--resume`."""
        run, tally, status = self._run, self._tally, session.exitstatus
        most = session.config.option.maxfail
        if status == _Exit.INTERRUPTED and most and session.testsfailed >= most:
            return _Exit.TESTS_FAILED  # xdist's way of doing -x
        if status not in _ENDED:
            return status
        out_of_time = bool(tally.left) and run.time_is_up
        if out_of_time:
            tally.notices["the time of --budget ran out. `check --resume` runs the rest"] = None
        if status == _Exit.TESTS_FAILED or tally.summary["failed"]:
            return _Exit.TESTS_FAILED
        if tally.left and not (out_of_time or session.config.option.setuponly):
            return _Exit.INTERRUPTED
        causes = list(unchecked.causes(run, tally, self._checked_inputs))
        if status == _Exit.NO_TESTS_COLLECTED and not tally.rows and run.from_front:
            self._last_words.append(unchecked.NO_TESTS)
        self._last_words += causes
        if causes:
            return _Exit.NO_TESTS_COLLECTED
        return _Exit.OK if tally.rows else status

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        """pytest prints one failure for each cause, and then counts them all."""
        verbose = terminalreporter.verbosity > (-1 if self._run.from_front else 0)
        stats = terminalreporter.stats
        every = {key: stats[key] for key in ("failed", "error") if key in stats and not verbose}
        causes = self._tally.causes.smallest_first()
        stats |= {key: _one_for_each_cause(reports, causes) for key, reports in every.items()}
        try:
            yield
        finally:
            stats |= every
        if self._tally.rows and self._planned is not None:
            terminalreporter.section("vllm-spyre-tests")
            terminalreporter.line(text.terminal(self._tally, verbose))
        for line in self._last_words:
            terminalreporter.line(text.harmless(line))
        if self._folder:
            terminalreporter.line(
                self._folder.trouble or f"report: {self._folder.path / 'report.html'}"
            )

    def pytest_unconfigure(self) -> None:
        self._tally.close()


def _one_for_each_cause(reports: list[Any], causes: list[Cause]) -> list[Any]:
    """Tests that are not the kit's stay, and so does a cause whose smallest ran before `--resume`."""
    by_id = {getattr(report, "nodeid", ""): report for report in reports}
    chosen, told = [], set[str]()
    for cause in causes:
        if report := by_id.get(cause.smallest.id):
            if others := cause.others():
                report.sections.append(("the same cause", text.harmless(others)))
            chosen.append(report)
            told.update(cause.ids)
    return [*chosen, *(report for report in reports if getattr(report, "nodeid", "") not in told)]
