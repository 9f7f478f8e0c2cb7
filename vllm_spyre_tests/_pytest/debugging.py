"""The hooks that let `-s`, `breakpoint()` and `--pdb` reach the engine, and keep its logs."""

import os
from collections.abc import Generator
from dataclasses import replace

import psutil
import pytest

from vllm_spyre_tests._base.log import escape_for_terminal
from vllm_spyre_tests._config.files import path_from
from vllm_spyre_tests._processes.debugger import Terminal
from vllm_spyre_tests._pytest.items import FINDING_KINDS, spec_of, test_of
from vllm_spyre_tests._pytest.run import Run
from vllm_spyre_tests._report.ownership import LOGS
from vllm_spyre_tests._vllm.tracebacks import excerpt

_RAISED_IN_THE_ENGINE = {"start", "crash"}
"""With these kinds of failure the exception is in the engine's process, so `--pdb` stops there."""


class Debugging:
    """The hooks that set up the engines' logs, and mark in them where each test begins."""

    def __init__(self, run: Run) -> None:
        engines, config = run.session.engines, run.config
        self._logs = engines.logs
        live = config.getoption("capture") == "no"
        self._terminal = _terminal(live and not run.is_worker, config.getoption("usepdb", False))
        engines.starter.debugging = live or self._terminal.post_mortem  # longer time-outs
        if live:
            self._logs.echo = run.echo
        if report := config.getoption("vllm_report"):
            self._logs.folder = path_from(report, config.invocation_params.dir) / LOGS

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Begin the test's log. As in pytest, `--pdb` does not stop for an expected failure."""
        if not (spec := spec_of(item)):
            return
        terminal = self._terminal
        if terminal.post_mortem and not item.config.getoption("runxfail"):
            known = test_of(item).known_failures(spec)
            if any(_RAISED_IN_THE_ENGINE & {*failure.shows.findings} for failure in known):
                terminal = replace(terminal, post_mortem=False)
        self._logs.begin(item.nodeid, terminal)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not (report.failed and spec_of(item)):
            return report
        kind_of_first_failure = item.stash.get(FINDING_KINDS, ())[:1]
        raised_in_engine = bool(_RAISED_IN_THE_ENGINE.intersection(kind_of_first_failure))
        lines = excerpt(self._logs.part(), of_a_crash=raised_in_engine)
        if lines and (log_file := self._logs.copy):
            lines.append(f"(the whole log: {log_file})")
        if lines and not self._logs.echo:
            report.sections.append(("vLLM log", escape_for_terminal("\n".join(lines))))
        if self._terminal.post_mortem and raised_in_engine:
            call.excinfo = None  # pytest's own pdb would stop in the kit's code
        return report


def _terminal(reads_stdin: bool, post_mortem: bool) -> Terminal:
    """Find the terminal for an engine's debugger.

    The standard input may not do, since pytest's capture hides it and a worker of xdist has none.
    """
    pid = os.getpid()
    if reads_stdin and not os.isatty(0):  # commands come from a pipe or a file
        return Terminal(pid=pid, keyboard=f"/proc/{pid}/fd/0", post_mortem=post_mortem)
    terminals = (os.ttyname(descriptor) for descriptor in (0, 2) if os.isatty(descriptor))
    terminal = next(terminals, None) or psutil.Process().terminal()
    return Terminal(pid=pid, keyboard=terminal, screen=terminal, post_mortem=post_mortem)
