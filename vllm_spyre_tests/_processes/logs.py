"""Copy each engine's log as it grows, to the terminal and to a file that outlasts the run.

A launcher, the process that forks engines, has a log of its own with the output of its imports.
"""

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

_POLL_SECONDS = 0.1
_MAX_TEST_LOG_CHARS = 500_000
"""The kit keeps this many characters from the end of what engines print during a test."""


@dataclass
class _Followed:
    """The log of one running engine."""

    path: Path
    copy: Path | None
    reader: TextIO | None = None
    unfinished: str = ""
    """The last line is held back here for as long as it may end inside a secret."""

    def keep(self, text: str) -> None:
        """Append to the lasting copy. A write that fails, as on a full disk, is ignored."""
        if self.copy and text:
            with contextlib.suppress(OSError), self.copy.open("a", encoding="utf-8") as file:
                file.write(text)


class EngineLogs:
    """Follows the logs of the running engines, and knows which test is running."""

    def __init__(self) -> None:
        self.echo: Callable[[str], None] | None = None
        self.folder: Path | None = None
        """This folder gets a log file for each engine that starts."""
        self.copy: Path | None = None
        """This is the log file of the engine that started last."""
        self._terminal = Terminal(pid=os.getpid())
        self._test, self._part = "", ""  # the running test's id, and its part of the logs
        self._followed: dict[Path, _Followed] = {}
        self._echoed_launchers: set[Path] = set()
        self._lock = threading.RLock()

    def begin(self, test: str, terminal: Terminal) -> None:
        """Attribute what the engines print from now on to this test."""
        self._test, self._terminal = test, terminal
        self.mark()

    def follow(self, path: Path, name: str) -> dict[str, str]:
        """Follow the log of an engine that is about to start.

        Return the environment variables that make `breakpoint()` work in that engine.
        """
        self.copy = _new_file(self.folder, name) if self.folder else None
        with self._lock:
            followed = self._followed[path] = _Followed(path, self.copy)
        followed.keep(f"===== starting {name} =====\n")
        self._write_terminal_file(path)
        if self.echo or self.copy:
            threading.Thread(target=self._poll_while_followed, args=[path], daemon=True).start()
        variables = {debugger.TERMINAL_VARIABLE: str(path.with_suffix(".terminal"))}
        if os.environ.get("PYTHONBREAKPOINT") != "0":
            variables["PYTHONBREAKPOINT"] = f"{debugger.__name__}.set_trace"
        return variables

    def mark(self) -> None:
        """Begin the test's part of the logs now, and again once an engine has started."""
        with self._lock:
            self.part()
            self._part = ""
            for path, followed in self._followed.items():
                followed.keep(f"\n===== {self._test} =====\n")
                self._write_terminal_file(path)

    def part(self) -> str:
        """Return the end of what the engines have printed during this test."""
        with self._lock:
            for followed in self._followed.values():
                self._catch_up(followed)
            return self._part

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Keep the output of this block out of the test's part. The log files still get it."""
        kept = self.part(), self.copy
        try:
            yield
        finally:
            self._part, self.copy = kept

    def release(self, path: Path | None = None) -> None:
        """Read the rest of a log and stop following it, before its deletion. None means all."""
        with self._lock:
            for followed in [f for f in self._followed.values() if path in (None, f.path)]:
                self._catch_up(self._followed.pop(followed.path))
                if followed.reader:
                    self._forward(followed, followed.unfinished)
                    followed.reader.close()
                else:  # the launcher died while importing
                    self._forward(followed, services.tail(services.log_of(followed.path.parent)))

    def _write_terminal_file(self, path: Path) -> None:
        """Tell the engine's debugger which terminal to use, through a file beside the log."""
        with contextlib.suppress(OSError):
            write_atomically(path.with_suffix(".terminal"), json.dumps(asdict(self._terminal)))

    def _poll_while_followed(self, path: Path) -> None:
        while path in self._followed:
            self.part()
            time.sleep(_POLL_SECONDS)

    def _catch_up(self, followed: _Followed) -> None:
        if not followed.reader and followed.path.exists():
            followed.reader = followed.path.open(encoding="utf-8", errors="replace")
            self._forward_launcher_log(followed, followed.path.parent)
        if followed.reader:
            text = followed.unfinished + followed.reader.read()
            end = secrets.length_safe_to_forward(text)
            followed.unfinished = text[end:]
            self._forward(followed, text[:end])

    def _forward_launcher_log(self, followed: _Followed, launcher: Path) -> None:
        """Copy the launcher's log too, because a forked engine shares its import of vLLM."""
        followed.keep(text := services.tail(services.log_of(launcher)))
        if self.echo and text and launcher not in self._echoed_launchers:
            self._echoed_launchers.add(launcher)
            self.echo(text)

    def _forward(self, followed: _Followed, text: str) -> None:
        if not text:
            return
        text = secrets.hidden(text)
        self._part = (self._part + text)[-_MAX_TEST_LOG_CHARS:]
        followed.keep(text)
        if self.echo:
            self.echo(text)


def _new_file(folder: Path, name: str) -> Path | None:
    """Create a log file with an unused number. xdist's workers may start the same engine."""
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            with contextlib.suppress(FileExistsError):
                path = folder / f"{name[:200]}.{number}.log"
                path.touch(exist_ok=False)
                return path
    return None
