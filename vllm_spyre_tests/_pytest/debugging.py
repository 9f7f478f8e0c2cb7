"""Makes `-s`, `breakpoint()` and `--pdb` reach into the engine, and keeps its log by test."""

import os
from collections.abc import Generator
from dataclasses import replace

import psutil
import pytest

from vllm_spyre_tests._config.files import path_from
from vllm_spyre_tests._processes.debugger import Seat
from vllm_spyre_tests._pytest.items import KINDS_FOUND, known_failures_of, target_of
from vllm_spyre_tests._pytest.run import Run
from vllm_spyre_tests._report.ownership import LOGS
from vllm_spyre_tests._report.text import harmless

_RAISED_IN_THE_ENGINE = {"start", "crash"}
_LOG_LINES = 30


class Debugging:
    """Sets up the host's journal, and tells it of each test."""

    def __init__(self, run: Run) -> None:
        self._run, self._journal, config = run, run.host.journal, run.config
        live = config.getoption("capture") == "no"
        self._seat = _seat(live and not run.is_worker, config.getoption("usepdb", False))
        run.host.debugging = live or self._seat.post_mortem
        if live:
            self._journal.echo = run.echo
        if report := config.getoption("vllm_report"):
            self._journal.folder = path_from(report, config.invocation_params.dir) / LOGS

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """As in pytest, `--pdb` does not stop for a failure that is expected."""
        if not target_of(item):
            return
        seat = self._seat
        if seat.post_mortem and not item.config.getoption("runxfail"):
            known = known_failures_of(item, self._run.settings)
            if any(_RAISED_IN_THE_ENGINE & {*failure.shows.findings} for failure in known):
                seat = replace(seat, post_mortem=False)
        self._journal.begin(item.nodeid, seat)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not (report.failed and target_of(item)):
            return report
        lines = self._journal.part().strip().splitlines()[-_LOG_LINES:]
        if lines and self._journal.copy:
            lines.append(f"(the whole log: {self._journal.copy})")
        if lines and not self._journal.echo:
            report.sections.append(("vLLM log", harmless("\n".join(lines))))
        had_its_prompt = _RAISED_IN_THE_ENGINE.intersection(item.stash.get(KINDS_FOUND, ())[:1])
        if self._seat.post_mortem and had_its_prompt:
            call.excinfo = None  # pytest's own prompt would stand in the kit
        return report


def _seat(reads_stdin: bool, post_mortem: bool) -> Seat:
    """pytest's capture hides the standard input, and a worker of xdist has none."""
    pid = os.getpid()
    if reads_stdin and not os.isatty(0):
        return Seat(pid=pid, keyboard=f"/proc/{pid}/fd/0", post_mortem=post_mortem)
    terminals = (os.ttyname(descriptor) for descriptor in (0, 2) if os.isatty(descriptor))
    terminal = next(terminals, None) or psutil.Process().terminal()
    return Seat(pid=pid, keyboard=terminal, screen=terminal, post_mortem=post_mortem)
