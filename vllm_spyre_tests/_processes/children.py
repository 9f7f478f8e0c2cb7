"""The handle on a child process of a launcher, which is the helper process that forks engines."""

import contextlib
import os
import signal
import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from multiprocessing import Pipe
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

import psutil

from vllm_spyre_tests._processes import debugger, services, stacks
from vllm_spyre_tests._processes.logs import EngineLogs

LAUNCHER = "vllm_spyre_tests._processes.launcher"
WATCH = "watch"
"""This message asks the launcher not to kill the child's descendants until `Child.close`."""
_EXIT_SECONDS = 60
"""A child that has closed its connection gets this long to exit. On a busy machine torch's exit
handlers take many seconds, and without the exit status a refusal would count as a crash.
"""
_STACK_SECONDS = 3.0
_ORPHAN_EXIT_SECONDS = 30.0
"""A process gets this many seconds to notice that its parent has gone."""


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
        """Ask the launcher whose folder is `launcher` to fork the child.

        The launcher imports `preload` first, so that later children have those modules too. `grace`
        is the seconds between the request to stop and SIGKILL.
        """
        self._launcher, self._grace, self._logs = launcher, grace, logs or EngineLogs()
        self._log = launcher / f"{uuid.uuid4().hex}.log"
        env = {**env, **self._logs.follow(self._log, name)}
        self._control = services.connect(launcher)
        """On this connection the launcher sends the child's pid, and later its exit status."""
        self._ending: str | None = None
        self.exit_code: int | None = None
        """This is set once the child has ended, unless a signal killed it."""
        self.status: int | None = None
        """This is the child's exit code, or the negated number of the signal that killed it."""
        self.pid: int | None = None
        self._connection, child_end = Pipe()
        with child_end:
            send_handle(self._control, child_end.fileno(), 0)  # only Windows needs the pid
        launch = {"main": main, "env": env, "grace": grace, "preload": preload}
        self._control.send(launch | {"log": str(self._log)})

    def send(self, message: Any) -> None:
        with contextlib.suppress(ConnectionError):  # the next receive says why
            self._connection.send(message)

    def receive(self, timeout: float, gives_up: Callable[[], bool] = bool) -> Any:
        """Return the child's next message, or raise `TimeoutError` or `ChildEnded`.

        The wait also ends when `gives_up` says so. It starts again when a debugger leaves its prompt.
        """
        deadline = time.monotonic() + timeout
        while True:
            # A dead child's own children can hold the pipe open, so also ask the launcher.
            ending = self.ending()
            try:
                if self._connection.poll(min(0.2, max(timeout, 0.05))):
                    return self._connection.recv()
            except (EOFError, OSError):
                ending = self.ending(wait=_EXIT_SECONDS)
                raise ChildEnded(ending or "closed its connection") from None
            if ending:
                raise ChildEnded(ending)
            if timeout and self.is_paused():
                deadline = time.monotonic() + timeout
            elif time.monotonic() >= deadline or gives_up():
                raise TimeoutError

    def family(self) -> list[psutil.Process]:
        """Return the child and its descendants, or none if it has not begun or has ended."""
        if not self.ending() and self.pid is not None:
            with contextlib.suppress(psutil.Error):
                child = psutil.Process(self.pid)
                return [child, *child.children(recursive=True)]
        return []

    def print_stacks(self) -> str:
        """Have the family's processes log their stacks in turn. Return "" if one does not answer."""
        start = self.log_size()
        for process in filter(stacks.prints_on_request, self.family()):
            printed, deadline = self.log_size(), time.monotonic() + _STACK_SECONDS
            with contextlib.suppress(psutil.Error):
                process.send_signal(stacks.SIGNAL)
            size = -1
            while size != (size := self.log_size()) or stacks.MARK not in self.log(printed):
                if time.monotonic() > deadline:
                    return ""
                time.sleep(0.02)
        return self.log(start, whole=True)

    def is_paused(self) -> bool:
        """Say whether any child of the same launcher is at a debugger's prompt."""
        return debugger.is_prompting(self._launcher)

    def ending(self, wait: float = 0) -> str | None:
        """Say how the child ended, or return None while it runs."""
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
        """Return the child's log from the byte `start` on, or only its end unless `whole`."""
        if not self._log.exists():  # the launcher died while importing
            return services.tail(services.log_of(self._launcher))
        if whole:
            return services.tail(self._log, start, size=sys.maxsize)
        return services.tail(self._log, start)

    def shut_down(self, by_signal: bool, timeout: float) -> list[str]:
        """End the child by SIGTERM or by closing its pipe. Name the descendants that outlive it."""
        if self.ending() or self.pid is None:
            return []
        with contextlib.suppress(psutil.Error, OSError, EOFError):
            descendants = psutil.Process(self.pid).children(recursive=True)
            self._control.send(WATCH)
            if (reply := self._control.recv()) != WATCH:
                self._ended(reply)  # the child ended first, and this is its status
                return []
            os.kill(self.pid, signal.SIGTERM) if by_signal else self._connection.close()
            if self.ending(wait=timeout):
                _, alive = psutil.wait_procs(descendants, _ORPHAN_EXIT_SECONDS)
                return [process.name() for process in alive]
        return []

    def _ended(self, status: int) -> None:
        self.status = status
        self._ending, self.exit_code = _describe(status), status if status >= 0 else None

    def close(self) -> None:
        """End the child and its descendants, and wait for that."""
        self._connection.close()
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
