"""The client's handle on a child of a launcher."""

import contextlib
import os
import signal
import sys
import time
import uuid
from collections.abc import Mapping, Sequence
from multiprocessing import Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

import psutil

from vllm_spyre_tests._processes import debugger, services
from vllm_spyre_tests._processes.logs import EngineLogs

LAUNCHER = "vllm_spyre_tests._processes.launcher"
WATCH = "watch"
_TIME_TO_FOLLOW = 30.0
"""Seconds for a process to notice that its parent has gone."""


class ChildEnded(Exception):
    """The child is gone. The message says how it ended."""


class Child:
    """Runs `main`, a `module:function` that takes a `Connection`, in a process of its own."""

    def __init__(
        self,
        launcher: Path,
        main: str,
        env: Mapping[str, str],
        grace: float,
        preload: Sequence[str] = (),
        logs: EngineLogs | None = None,
        name: str = "",
    ) -> None:
        """The launcher imports `preload` first, so that later children have it too."""
        self._launcher, self._grace, self._logs = launcher, grace, logs or EngineLogs()
        self._log = launcher / f"{uuid.uuid4().hex}.log"
        env = {**env, **self._logs.follow(self._log, name)}
        self._control = services.connect(launcher)
        self._ending: str | None = None
        self.exit_code: int | None = None
        """Once it has ended, unless a signal did that."""
        self.status: int | None = None
        """The same, or minus the signal."""
        self.pid: int | None = None
        self._wire, theirs = Pipe()
        with theirs:
            send_handle(self._control, theirs.fileno(), 0)
        order = {"main": main, "env": env, "grace": grace, "preload": preload}
        self._control.send(order | {"log": str(self._log)})

    def send(self, message: Any) -> None:
        with contextlib.suppress(ConnectionError):  # the next receive says why
            self._wire.send(message)

    def receive(self, timeout: float) -> Any:
        """The child's next message. Raises `TimeoutError` or `ChildEnded`.

        The time starts again when a debugger leaves its prompt.
        """
        deadline = time.monotonic() + timeout
        while True:
            # A dead child's own children can hold the wire open, so also ask the launcher.
            ending = self.ending()
            try:
                if self._wire.poll(min(0.2, max(timeout, 0.05))):
                    return self._wire.recv()
            except (EOFError, OSError):
                raise ChildEnded(self.ending(wait=5) or "closed its connection") from None
            if ending:
                raise ChildEnded(ending)
            if timeout and self.is_paused():
                deadline = time.monotonic() + timeout
            elif time.monotonic() >= deadline:
                raise TimeoutError

    def is_paused(self) -> bool:
        return debugger.is_prompting(self._launcher)

    def ending(self, wait: float = 0) -> str | None:
        """How the child ended, or None while it runs."""
        try:
            if self._ending is None and self.pid is None and self._control.poll(wait):
                self.pid = self._control.recv()
            if self._ending is None and self.pid is not None and self._control.poll(wait):
                self._ended(self._control.recv())
        except (EOFError, OSError):
            self._ending = "ended with the process that launched it"
        return self._ending

    def log_size(self) -> int:
        return self._log.stat().st_size if self._log.exists() else 0

    def log(self, start: int = 0, whole: bool = False) -> str:
        """From the byte `start` on. Unless `whole`, only the end of that."""
        if not self._log.exists():  # the launcher died while importing
            return services.tail(services.log_of(self._launcher))
        if whole:
            return services.tail(self._log, start, size=sys.maxsize)
        return services.tail(self._log, start)

    def shut_down(self, by_signal: bool, timeout: float) -> list[str]:
        """Ask it to end, with SIGTERM or by hanging up, and name the descendants that outlive it."""
        if self.ending() or self.pid is None:
            return []
        with contextlib.suppress(psutil.Error, OSError, EOFError):
            family = psutil.Process(self.pid).children(recursive=True)
            self._control.send(WATCH)
            if (reply := self._control.recv()) != WATCH:
                self._ended(reply)
                return []
            os.kill(self.pid, signal.SIGTERM) if by_signal else self._wire.close()
            if self.ending(wait=timeout):
                return [p.name() for p in psutil.wait_procs(family, _TIME_TO_FOLLOW)[1]]
        return []

    def _ended(self, status: int) -> None:
        self.status = status
        self._ending, self.exit_code = _describe(status), status if status >= 0 else None

    def close(self) -> None:
        """End the child and its descendants, and wait for that."""
        self._wire.close()
        with contextlib.suppress(OSError):
            self._control.send("stop")
        if self.pid is not None:
            self.ending(wait=self._grace + 2)
        self._control.close()
        self._ending = self._ending or "was closed"
        self._logs.release(self._log)
        self._log.unlink(missing_ok=True)


def _describe(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", which usually means that memory ran out" if -status == signal.SIGKILL else ""
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names.get(-status, f'signal {-status}')}{hint}"
