"""On a terminal, `check` shows one live line: the tests done, the time left, and the slowest task.

The time left comes from what each test took in the last run. Elsewhere, as in a CI log, pytest
prints a dot for each test, and the kit names a task only once it has taken a minute. With `-v`, each
engine's start gets a line.
"""

import contextlib
import logging
import os
import statistics
import threading
import time
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any

import pytest

from vllm_spyre_tests._base.log import Task, escape_for_terminal, log, shown
from vllm_spyre_tests._pytest.run import Run
from vllm_spyre_tests._report.causes import without_numbers

if TYPE_CHECKING:
    from rich.progress import Progress as Bar

_SECONDS_KEY = "vllm-spyre-tests/seconds"
_SLOW_SECONDS, _TICK_SECONDS = 60, 0.25
_MAX_FAILURES_SHOWN = 5


class Progress(logging.Handler):
    """The hooks of the main process, which also handle the log while the tests run."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run
        self._seconds: dict[str, float] = {}
        self._left: dict[str, float] = {}
        """This maps each test that has not finished to the seconds that it is expected to take."""
        self._count, self._failed, self._done_seconds, self._began = 0, 0, 0.0, time.monotonic()
        self._failures: set[str] = set()
        self._tasks: dict[int | None, tuple[str, float, float]] = {}
        """Each process has its task, the time at which it began, and when to mention it."""
        self._bar: Bar | None = None

    def emit(self, record: logging.LogRecord) -> None:
        if isinstance(change := getattr(record, "task", None), Task):
            self._tasks[record.process] = (
                change.name,
                now := time.monotonic(),
                now + _SLOW_SECONDS,
            )
        elif self._bar:
            self._bar.console.out(shown(record), highlight=False)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        if not self._count:
            self._expect(ids)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        cache = getattr(session.config, "cache", None) if self._run.from_cli else None
        self._seconds = cache.get(_SECONDS_KEY, {}) if cache else {}
        self._expect(item.nodeid for item in session.items)
        usual, stop = log.handlers, threading.Event()
        self._bar = self._live_line()
        log.handlers = [self] if self._bar else [*usual, self]
        ticking = threading.Thread(target=self._tick_until, args=[stop], daemon=True)
        ticking.start()
        try:
            return (yield)
        finally:
            stop.set()
            ticking.join()
            if self._bar:
                self._bar.stop()
            log.handlers, self._bar = usual, None
            if cache and self._done_seconds:
                with contextlib.suppress(OSError):
                    cache.set(_SECONDS_KEY, self._seconds)

    @pytest.hookimpl(wrapper=True)
    def pytest_report_teststatus(self) -> Generator[None, Any, Any]:
        """Take away pytest's dots while the live line shows. The outcome is still counted."""
        status = yield
        return (status[0], "", "") if self._bar else status

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" and "[" in report.nodeid:
            self._seconds[report.nodeid] = round(report.duration, 2)
        if report.when == "teardown":
            self._done_seconds += self._left.pop(report.nodeid, 0)
        if report.failed:
            self._failed += 1
            first_line = report.longreprtext.partition("\n")[0]
            is_new = (cause := without_numbers(first_line)) not in self._failures
            if self._bar and is_new and len(self._failures) < _MAX_FAILURES_SHOWN:
                self._failures.add(cause)
                line = escape_for_terminal(f"FAILED {report.head_line}: {first_line}")
                self._bar.console.print(line, no_wrap=True, overflow="ellipsis", style="red")

    def _expect(self, tests: Iterable[str]) -> None:
        usual = statistics.fmean(self._seconds.values() or [1])
        self._left = {test: 0.02 + self._seconds.get(test, usual) for test in tests}
        self._count, self._began = len(self._left), time.monotonic()

    def _live_line(self) -> "Bar | None":
        run, option = self._run, self._run.config.option
        needs_the_terminal = option.capture == "no" or getattr(option, "usepdb", False)
        needs_the_terminal |= getattr(option, "forked", False) or option.collectonly
        if run.is_verbose or needs_the_terminal or not (run.from_cli and run.terminal.isatty()):
            return None
        if not os.isatty(1) or os.environ.get("TERM") == "dumb":
            return None
        from rich import progress
        from rich.console import Console
        from rich.table import Column

        text = progress.TextColumn(
            "{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=1)
        )
        bar = progress.Progress(
            progress.SpinnerColumn("line"),
            text,
            console=Console(file=run.terminal, markup=False, emoji=False, highlight=False),
            **dict.fromkeys(["auto_refresh", "redirect_stdout", "redirect_stderr"], False),  # type: ignore[arg-type]
            transient=True,
            expand=True,
        )
        bar.add_task(self._line())
        bar.start()
        return bar

    def _tick_until(self, stop: threading.Event) -> None:
        while not stop.wait(_TICK_SECONDS):
            if bar := self._bar:
                bar.update(bar.task_ids[0], description=self._line(), refresh=True)
                continue
            for process, (name, began, due) in list(self._tasks.items()):
                if name and (now := time.monotonic()) > due:
                    self._tasks[process] = (name, began, now + (now - began))
                    log.info(f"still {name} after {now - began:.0f} s")

    def _line(self) -> str:
        if not self._count:
            return "collecting the tests"
        parts = [f"{self._count - len(self._left)}/{self._count} tests"]
        parts += [f"{self._failed} failed"] if self._failed else []
        now, left = time.monotonic(), sum(list(self._left.values()))
        if self._done_seconds > left / 50:
            minutes, seconds = divmod(round(left * (now - self._began) / self._done_seconds), 60)
            parts.append(f"about {minutes}:{seconds:02} left")
        if running := [(began, name) for name, began, _ in list(self._tasks.values()) if name]:
            began, name = min(running)
            parts.append(f"{now - began:.0f} s {name}")
        return escape_for_terminal(", ".join(parts))
