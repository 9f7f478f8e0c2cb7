"""Passes an engine's log on as it grows: to the terminal, and to a file that outlasts the run."""

import contextlib
import itertools
import json
import os
import threading
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TextIO

from vllm_spyre_tests._data.files import write_atomically
from vllm_spyre_tests._processes import debugger, services
from vllm_spyre_tests._processes.debugger import Seat

_POLL = 0.1
_KEPT = 20_000
"""Characters of a test's part."""


class Journal:
    """Follows one engine at a time, and knows which test is running."""

    def __init__(self) -> None:
        self.echo: Callable[[str], None] | None = None
        self.folder: Path | None = None
        """Gets a file for each engine that starts."""
        self.copy: Path | None = None
        """That of the last engine."""
        self._seat = Seat(pid=os.getpid())
        self._test, self._part = "", ""
        self._log: Path | None = None
        self._reader: TextIO | None = None
        self._echoed_launchers: set[Path] = set()
        self._lock = threading.RLock()
        self._released = threading.Event()

    def begin(self, test: str, seat: Seat) -> None:
        """What the engine prints from now on belongs to this test."""
        self._test, self._seat = test, seat
        self._mark(test)
        self._tell_the_seat()

    def follow(self, log: Path, name: str) -> dict[str, str]:
        """For an engine that is about to start. The result is what its debugger needs."""
        self.release()
        self._log, self._released = log, threading.Event()
        self.copy = _new_file(self.folder, name) if self.folder else None
        self._keep(f"===== starting {name} =====\n")
        self._tell_the_seat()
        if self.echo or self.copy:
            threading.Thread(target=self._keep_up, args=[self._released], daemon=True).start()
        variables = {debugger.SEAT_VARIABLE: str(log.with_suffix(".seat"))}
        if os.environ.get("PYTHONBREAKPOINT") != "0":
            variables["PYTHONBREAKPOINT"] = f"{debugger.__name__}.set_trace"
        return variables

    def started(self) -> None:
        """The start-up log is no part of the test, once the start has gone well."""
        self._mark(self._test)

    def part(self) -> str:
        """The end of what the engine has printed during this test."""
        self._catch_up()
        return self._part

    def release(self) -> None:
        """Before the log is deleted."""
        with self._lock:
            self._released.set()
            self._catch_up()
            if self._reader:
                self._reader.close()
            elif self._log:  # the launcher died while importing
                self._pass_on(services.tail(services.log_of(self._log.parent)))
            self._log = self._reader = None

    def _mark(self, test: str) -> None:
        with self._lock:
            self._catch_up()
            self._part = ""
            if self._log:
                self._keep(f"\n===== {test} =====\n")

    def _tell_the_seat(self) -> None:
        if self._log:
            with contextlib.suppress(OSError):
                write_atomically(self._log.with_suffix(".seat"), json.dumps(asdict(self._seat)))

    def _keep_up(self, released: threading.Event) -> None:
        while not released.wait(_POLL):
            self._catch_up()

    def _catch_up(self) -> None:
        with self._lock:
            if self._log and not self._reader and self._log.exists():
                self._reader = self._log.open(encoding="utf-8", errors="replace")
                self._pass_on_the_import(self._log.parent)
            if self._reader:
                self._pass_on(self._reader.read())

    def _pass_on_the_import(self, launcher: Path) -> None:
        """A forked engine shares its launcher's import of vLLM, and so what that printed."""
        text = services.tail(services.log_of(launcher))
        self._keep(text)
        if self.echo and text and launcher not in self._echoed_launchers:
            self._echoed_launchers.add(launcher)
            self.echo(text)

    def _pass_on(self, text: str) -> None:
        self._part = (self._part + text)[-_KEPT:]
        self._keep(text)
        if self.echo and text:
            self.echo(text)

    def _keep(self, text: str) -> None:
        """A full disk is for the report to tell of."""
        if self.copy and text:
            with contextlib.suppress(OSError), self.copy.open("a", encoding="utf-8") as file:
                file.write(text)


def _new_file(folder: Path, name: str) -> Path | None:
    """Workers share the folder, and may start the same engine."""
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                path = folder / f"{name[:200]}.{number}.log"
                path.touch(exist_ok=False)
                return path
    return None
