"""In the controlling process: gather every record, and write the reports."""

from typing import Any

import pytest

from vllm_spyre_tests._config.files import path_from
from vllm_spyre_tests._data.cases import Case
from vllm_spyre_tests._data.verdicts import Verdict
from vllm_spyre_tests._pytest.run import Run, usage_errors
from vllm_spyre_tests._report import text
from vllm_spyre_tests._report.folder import ReportFolder
from vllm_spyre_tests._report.tally import Tally
from vllm_spyre_tests._runs.recording import blank_case
from vllm_spyre_tests._runs.verdicts import verdict_of

_Exit = pytest.ExitCode


class Reporting:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._tally = Tally()
        self._folder: ReportFolder | None = None

    def pytest_sessionstart(self) -> None:
        config = self._run.config
        if (path := config.getoption("vllm_report")) and not config.option.collectonly:
            with usage_errors():
                _ = self._run.targets  # before an earlier report is set aside
                self._folder = ReportFolder(
                    path_from(path, config.invocation_params.dir), self._run.say
                )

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
        self._tally.add(case, verdict)
        if self._folder:
            self._folder.save(case)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        tally, option = self._tally, session.config.option
        if session.exitstatus == _Exit.OK and tally.rows and not tally.checked_something:
            session.exitstatus = _Exit.NO_TESTS_COLLECTED
        stopped_early = bool(option.maxfail and session.testsfailed >= option.maxfail)
        if session.exitstatus == _Exit.INTERRUPTED and stopped_early:  # xdist's way of doing -x
            session.exitstatus = _Exit.TESTS_FAILED
        if self._folder:
            ended = session.exitstatus in (_Exit.OK, _Exit.TESTS_FAILED, _Exit.NO_TESTS_COLLECTED)
            self._folder.finish(tally, complete=ended and not stopped_early)
            if self._folder.trouble and session.exitstatus == _Exit.OK:
                session.exitstatus = _Exit.INTERNAL_ERROR
        if tally.rows and not option.collectonly:
            text.write_job_summary(tally)

    def pytest_terminal_summary(self, terminalreporter: Any, exitstatus: int) -> None:
        if self._tally.rows:
            terminalreporter.section("vllm-spyre-tests")
            terminalreporter.line(text.terminal(self._tally))
        elif exitstatus == _Exit.NO_TESTS_COLLECTED and self._run.from_front:
            terminalreporter.line(
                "Nothing was checked. `vllm-spyre-tests doctor` shows what can run."
            )
        if self._folder:
            terminalreporter.line(
                self._folder.trouble or f"report: {self._folder.path / 'report.html'}"
            )

    def pytest_unconfigure(self) -> None:
        self._tally.close()
