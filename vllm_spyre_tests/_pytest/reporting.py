"""The hooks of the main pytest process, which collect the verdicts and print the results.

Each test gives a recording of what it ran, and a verdict on that. The tally sums those up, and
groups the failures by their likely cause.
"""

from collections.abc import Generator
from typing import Any

import pytest

from vllm_spyre_tests._base.log import escape_for_terminal
from vllm_spyre_tests._config.files import path_from
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge.verdict import verdict_of
from vllm_spyre_tests._plan.targets import Target
from vllm_spyre_tests._pytest.items import spec_of
from vllm_spyre_tests._pytest.run import Run, usage_errors
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._records.verdicts import Verdict
from vllm_spyre_tests._report import text
from vllm_spyre_tests._report.causes import Cause
from vllm_spyre_tests._report.repro import Repro
from vllm_spyre_tests._session.blank_recordings import blank_recording
from vllm_spyre_tests._session.results import Results

_Exit = pytest.ExitCode
_ENDED = (_Exit.OK, _Exit.TESTS_FAILED, _Exit.NO_TESTS_COLLECTED)
"""With one of these exit codes, pytest reached the end of the run."""
_NO_TESTS = (
    "Nothing was checked: no test is selected. `vllm-spyre-tests doctor` shows what can run."
)


class Reporting:
    """The hooks that begin and end a run."""

    def __init__(self, run: Run) -> None:
        self._run, self._results = run, Results(run.session)

    def pytest_sessionstart(self) -> None:
        run, config = self._run, self._run.config
        if (given := config.getoption("vllm_report")) and not config.option.collectonly:
            with usage_errors():
                path = path_from(given, config.invocation_params.dir)
                self._results.open(path, resume=config.getoption("vllm_resume"))
            # `finished` has the tests that ran before `--resume`. Reading `targets` plans the run.
            run.finished, _ = self._results.finished, run.targets

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> None:
        config = session.config
        if config.option.collectonly or config.pluginmanager.has_plugin("dsession"):
            return  # with xdist ("dsession"), the next hook begins the results
        selected = {item.nodeid: spec for item in session.items if (spec := spec_of(item))}
        self._begin(selected, here=True)
        if selected:
            self._run.session.start_services(selected.values())

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any, ids: list[str]) -> None:
        if self._results.planned is None:
            with usage_errors():
                selected = {
                    name: s for name in ids if (s := self._run.session.target_named_in(name))
                }
            self._begin(selected, here=bool(node.gateway.spec.popen))

    def _begin(self, selected: dict[str, Target], here: bool) -> None:
        """Start the results. `here` is False if the workers are on other machines."""
        if here and not all(spec.skip_reason for spec in selected.values()):
            self._run.take_signals()
        with usage_errors():
            runxfail = self._run.config.getoption("runxfail")
            self._results.begin(
                selected, here, runxfail, self._run.whole_backends, self._run.combines
            )

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        input_file, name = vars(report).pop("vllm_input", None), report.nodeid
        if (repro := vars(report).pop("vllm_repro", None)) and self._results.folder:
            self._results.folder.write(Repro.model_validate_json(repro).write)
        if record := vars(report).pop("vllm_record", None):
            recording_json, verdict_json = record
            recording = Recording.model_validate_json(recording_json)
            self._results.add(recording, Verdict.model_validate_json(verdict_json), input_file)
        elif report.failed and "[" in name and (spec := self._run.session.target_named_in(name)):
            # A worker or a fork died, or a fixture failed in its teardown.
            recording = blank_recording(spec, name).but(error=report.longreprtext)
            self._results.add(recording, verdict_of(recording, None, FEATURES), input_file)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        """Write the reports and set the exit code.

        pytest writes `--junitxml` and its cache at the `yield`, and a full disk would end it there.
        """
        write_error = None
        try:
            yield
        except OSError as error:
            write_error = error
        began = self._results.planned is not None
        status = self._exit_status(session) if began else session.exitstatus
        session.exitstatus = self._results.finish(status, ended=began and status in _ENDED)
        if write_error:
            junit = session.config.getoption("xmlpath", None)
            what = f"{junit} or pytest's cache" if junit else "pytest's cache"
            self._results.closing_lines.append(f"cannot write {what}: {write_error.strerror}")
            if session.exitstatus == _Exit.OK:
                session.exitstatus = _Exit.INTERNAL_ERROR

    def _exit_status(self, session: pytest.Session) -> int:
        """Choose the exit code. pytest's own ignores the verdicts, and tests before `--resume`."""
        run, results, status = self._run, self._results, session.exitstatus
        option, tally, not_run = session.config.option, results.tally, results.left
        if status == _Exit.INTERRUPTED and option.maxfail and session.testsfailed >= option.maxfail:
            return _Exit.TESTS_FAILED  # xdist's way of doing -x
        if status not in _ENDED:
            return status
        if out_of_time := not_run and run.time_is_up:
            run.session.notices["the time of --budget ran out. `check --resume` runs the rest"] = (
                None
            )
        if status == _Exit.TESTS_FAILED or tally.has_failed:
            return _Exit.TESTS_FAILED
        if not_run and not (out_of_time or option.setuponly):
            return _Exit.INTERRUPTED
        if status == _Exit.NO_TESTS_COLLECTED and not tally.rows and run.from_cli:
            results.closing_lines.append(_NO_TESTS)
        why_unchecked = list(results.unchecked())
        if option.setuponly and (run.from_cli or tally.rows or not_run):
            flag = "--setup-plan" if option.setupplan else "--setup-only"
            why_unchecked = [f"Nothing was checked: {flag} runs no test."]
        results.closing_lines += why_unchecked
        if why_unchecked or tally.blind_spots:  # a blind spot is what the kit could not read
            return _Exit.NO_TESTS_COLLECTED
        return _Exit.OK if tally.rows else status

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        """Have pytest print one failure for each cause but count them all, then add the summary."""
        verbose = self._run.is_verbose
        stats, results = terminalreporter.stats, self._results
        all_failures = {
            key: stats[key] for key in ("failed", "error") if key in stats and not verbose
        }
        causes = results.tally.causes.smallest_first()
        stats |= {
            key: _one_for_each_cause(reports, causes) for key, reports in all_failures.items()
        }
        try:
            yield
        finally:
            stats |= all_failures
        if results.tally.rows and results.planned is not None:
            terminalreporter.section("vllm-spyre-tests")
            terminalreporter.line(text.terminal(results.tally, verbose))
        for line in results.closing_lines:
            terminalreporter.line(escape_for_terminal(line))
        if results.folder:
            terminalreporter.line(
                results.folder.write_error or f"report: {results.folder.path / 'report.html'}"
            )

    def pytest_unconfigure(self) -> None:
        self._results.tally.close()


def _one_for_each_cause(reports: list[Any], causes: list[Cause]) -> list[Any]:
    """Keep one report for each cause.

    Reports of tests that are not the kit's all stay. So do those of a cause whose chosen failure
    ran before `--resume`.
    """
    by_id = {getattr(report, "nodeid", ""): report for report in reports}
    chosen, covered = [], set[str]()
    for cause in causes:
        if report := by_id.get(cause.shown.id):
            if others := cause.others():
                report.sections.append(("the same cause", escape_for_terminal(others)))
            chosen.append(report)
            covered.update(cause.ids)
    return [
        *chosen,
        *(report for report in reports if getattr(report, "nodeid", "") not in covered),
    ]
