"""Passes each engine's log on as it grows: to the terminal, and to a file that outlasts the run."""

import contextlib
import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TextIO

from vllm_spyre_tests._base import secrets
from vllm_spyre_tests._base.files import write_atomically
from vllm_spyre_tests._processes import debugger, services
from vllm_spyre_tests._processes.debugger import Terminal

_POLL = 0.1
_KEPT = 20_000
"""Characters of a test's part."""


@dataclass
class _Followed:
    """The log of one running engine."""

    path: Path
    copy: Path | None
    reader: TextIO | None = None
    unfinished: str = ""
    """The last line, for as long as it may end inside a secret."""

    def keep(self, text: str) -> None:
        """A full disk is for the report to tell of."""
        if self.copy and text:
            with contextlib.suppress(OSError), self.copy.open("a", encoding="utf-8") as file:
                file.write(text)


class EngineLogs:
    """Follows the engines that run, and knows which test is running."""

    def __init__(self) -> None:
        self.echo: Callable[[str], None] | None = None
        self.folder: Path | None = None
        """Gets a file for each engine that starts."""
        self.copy: Path | None = None
        """That of the last engine."""
        self._terminal = Terminal(pid=os.getpid())
        self._test, self._part = "", ""
        self._followed: dict[Path, _Followed] = {}
        self._echoed_launchers: set[Path] = set()
        self._lock = threading.RLock()

    def begin(self, test: str, terminal: Terminal) -> None:
        """What the engines print from now on belongs to this test."""
        self._test, self._terminal = test, terminal
        self.mark()

    def follow(self, path: Path, name: str) -> dict[str, str]:
        """For an engine that is about to start. The result is what its debugger needs."""
        self.copy = _new_file(self.folder, name) if self.folder else None
        with self._lock:
            followed = self._followed[path] = _Followed(path, self.copy)
        followed.keep(f"===== starting {name} =====\n")
        self._tell_the_terminal(path)
        if self.echo or self.copy:
            threading.Thread(target=self._keep_up, args=[path], daemon=True).start()
        variables = {debugger.TERMINAL_VARIABLE: str(path.with_suffix(".terminal"))}
        if os.environ.get("PYTHONBREAKPOINT") != "0":
            variables["PYTHONBREAKPOINT"] = f"{debugger.__name__}.set_trace"
        return variables

    def mark(self) -> None:
        """The test's part begins here. So it does again once a start has gone well."""
        with self._lock:
            self.part()
            self._part = ""
            for path, followed in self._followed.items():
                followed.keep(f"\n===== {self._test} =====\n")
                self._tell_the_terminal(path)

    def part(self) -> str:
        """The end of what the engines have printed during this test."""
        with self._lock:
            for followed in self._followed.values():
                self._catch_up(followed)
            return self._part

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """What engines print meanwhile goes only to their files, and is no part of the test's."""
        kept = self.part(), self.copy
        try:
            yield
        finally:
            self._part, self.copy = kept

    def release(self, path: Path | None = None) -> None:
        """Before this log is deleted. Without a path, all of them."""
        with self._lock:
            for followed in [f for f in self._followed.values() if path in (None, f.path)]:
                self._catch_up(self._followed.pop(followed.path))
                if followed.reader:
                    self._pass_on(followed, followed.unfinished)
                    followed.reader.close()
                else:  # the launcher died while importing
                    self._pass_on(followed, services.tail(services.log_of(followed.path.parent)))

    def _tell_the_terminal(self, path: Path) -> None:
        with contextlib.suppress(OSError):
            write_atomically(path.with_suffix(".terminal"), json.dumps(asdict(self._terminal)))

    def _keep_up(self, path: Path) -> None:
        while path in self._followed:
            self.part()
            time.sleep(_POLL)

    def _catch_up(self, followed: _Followed) -> None:
        if not followed.reader and followed.path.exists():
            followed.reader = followed.path.open(encoding="utf-8", errors="replace")
            self._pass_on_the_import(followed, followed.path.parent)
        if followed.reader:
            text = followed.unfinished + followed.reader.read()
            end = secrets.whole_lines(text)
            followed.unfinished = text[end:]
            self._pass_on(followed, text[:end])

    def _pass_on_the_import(self, followed: _Followed, launcher: Path) -> None:
        """A forked engine shares its launcher's import of vLLM, and so what that printed."""
        followed.keep(text := services.tail(services.log_of(launcher)))
        if self.echo and text and launcher not in self._echoed_launchers:
            self._echoed_launchers.add(launcher)
            self.echo(text)

    def _pass_on(self, followed: _Followed, text: str) -> None:
        text = secrets.hidden(text)
        self._part = (self._part + text)[-_KEPT:]
        followed.keep(text)
        if self.echo and text:
            self.echo(text)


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
