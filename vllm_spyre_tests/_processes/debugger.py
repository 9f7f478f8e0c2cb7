"""You can use pdb inside an engine, from the terminal of the run that started it.

- `breakpoint()` in the plugin stops there, also in a server and in tensor-parallel workers, which
  take turns. Warm-up runs the same code as a test's requests, so it may get there first.
- `--pdb` stops where the engine raised. For a known failure, add `--runxfail`.
- `-s` shows the plugin's prints as they happen. Without a terminal, the debugger needs it too.

The kit does not time out while you are at the prompt, and `quit` ends the run. With `-s` or
`--pdb`, vLLM's time-out for a worker becomes a day, but those of `torch.distributed` do not change.
"""

# `pdb.set_trace()` works too, except in a process that vLLM spawns and does not fork, as on a GPU.
# The prompt has no line history. Without a terminal it reads the standard input.

# An engine has no terminal of its own, and its workers have no standard input. So the debugger
# opens your terminal by its path. While it prompts it holds a lock, so that the run does not time
# out.

import contextlib
import fcntl
import io
import json
import logging
import os
import pdb
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

TERMINAL_VARIABLE = "_VLLM_SPYRE_TESTS_TERMINAL"
"""This variable names a JSON file that holds a `Terminal`. The file is in the folder of the
launcher, which is the process that forks engines.
"""
_LOCK = "prompt.lock"
_PROMPT_DELAY_SECONDS = 0.3
"""The prompt waits this many seconds, so that the engine's last output is shown before it."""


@dataclass(frozen=True, kw_only=True)
class Terminal:
    """The paths at which the debugger reads the user's input and writes its output."""

    pid: int
    """This is the process of the run, which `quit` interrupts."""
    keyboard: str | None = None
    screen: str | None = None
    """With None, the debugger writes to the engine's log, which `-s` shows."""
    post_mortem: bool = False


def is_prompting(launcher: Path) -> bool:
    """Say whether any child of this launcher is at a debugger's prompt."""
    try:
        with (launcher / _LOCK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError:
        pass
    return False


def install() -> None:
    """Install the debugger in this process and its forks. Call this after vLLM sets up logging."""
    pdb.set_trace = set_trace
    logging.getLogger("vllm").addHandler(_WorkerExceptions(logging.ERROR))


def set_trace(*, header: str | None = None, **_: Any) -> None:
    """Stop in the caller's frame. `breakpoint()` calls this function."""
    terminal, frame = _terminal(), sys._getframe(1)  # noqa: SLF001
    if not terminal.keyboard:
        place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
        raise RuntimeError(f"the breakpoint at {place} needs a terminal, or the option -s")
    debugger = _Debugger(terminal)
    if header:
        debugger.message(header)
    debugger.set_trace(frame)


def post_mortem(error: BaseException) -> None:
    """Under `--pdb`, stop in the frame that raised the first exception of the chain."""
    while error.__cause__ and error.__cause__.__traceback__:
        error = error.__cause__
    terminal = _terminal()
    if terminal.post_mortem and terminal.keyboard and error.__traceback__:
        debugger = _Debugger(terminal)
        debugger.message("".join(["\n", *traceback.format_exception_only(error)]))
        debugger.reset()
        debugger.interaction(None, error.__traceback__)


def _terminal() -> Terminal:
    try:
        return Terminal(**json.loads(Path(os.environ[TERMINAL_VARIABLE]).read_bytes()))
    except (KeyError, OSError):
        return Terminal(pid=os.getpid())


class _WorkerExceptions(logging.Handler):
    """Debugs a forked worker's exception as it is logged, since vLLM passes on only its text."""

    def __init__(self, level: int) -> None:
        super().__init__(level)
        self._parent = os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        if os.getpid() != self._parent and record.exc_info and record.exc_info[1]:
            post_mortem(record.exc_info[1])


class _Keyboard(io.TextIOBase):
    """The user's input, read unbuffered so that lines typed ahead are left for the next prompt."""

    def __init__(self, path: str) -> None:
        self._file = io.FileIO(os.open(path, os.O_RDONLY | os.O_NOCTTY))

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        return self._file.readline().decode(errors="replace")


class _Debugger(pdb.Pdb):
    """A pdb in which one process prompts at a time, and `quit` ends the whole run."""

    def __init__(self, terminal: Terminal) -> None:
        assert terminal.keyboard
        screen = (
            os.open(terminal.screen, os.O_WRONLY | os.O_NOCTTY) if terminal.screen else os.dup(1)
        )
        keyboard: Any = _Keyboard(terminal.keyboard)
        stdout = os.fdopen(screen, "w", buffering=1, errors="backslashreplace")
        super().__init__(stdin=keyboard, stdout=stdout, nosigint=True)
        self._run_pid = terminal.pid

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        with Path(os.environ[TERMINAL_VARIABLE]).with_name(_LOCK).open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            time.sleep(_PROMPT_DELAY_SECONDS)
            super().interaction(frame, traceback)

    def set_quit(self) -> None:
        with contextlib.suppress(OSError):
            os.kill(self._run_pid, signal.SIGINT)
        super().set_quit()
