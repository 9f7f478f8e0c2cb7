"""The launcher is a process that imports modules once, and then forks a child for each connection.

A client (`children.Child`) sends the socket that the child will talk on, and a dict that says what
to run. It gets back the child's pid and later its exit status. When the client says stop or hangs
up, or the process that started the launcher dies, the child and all its descendants are ended. The
launcher never computes anything, because a fork hangs after torch has run its thread pool.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import pkgutil
import selectors
import signal
import sys
import threading
import time
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any, NoReturn

import psutil

from vllm_spyre_tests._processes import measuring, read_variables, shared_memory, sources, stacks
from vllm_spyre_tests._processes.children import WATCH
from vllm_spyre_tests._processes.containment import SPAWN_HOOK
from vllm_spyre_tests._processes.services import ServiceContext

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_FINAL_GRACE_SECONDS = 2.5
"""Children that are still running when the run is over get this many seconds to end."""
_preload_attempts: set[str] = set()
"""The launcher has tried to preload these modules."""


@dataclass
class _Child:
    """A running child, and the client that it lives for."""

    pid: int
    client: Connection
    grace: float
    """The child gets this many seconds between the request to stop and SIGKILL."""
    notes: Path
    """The child and its descendants note here the shared memory that they create."""
    deadline: float | None = None
    family: list[psutil.Process] = field(default_factory=list)
    """These are the child's descendants, as noted when it was watched or told to stop."""
    watched: bool = False
    """If True, descendants are spared until the client hangs up, so it can see any survivors."""
    began: float = field(default_factory=time.time)
    segments: list[Path] = field(default_factory=list)
    """They had mapped this shared memory when they were told to stop."""


class _Launcher:
    """The loop that starts, stops and reaps children."""

    def __init__(self, service: ServiceContext) -> None:
        self._service = service
        self._children: dict[int, _Child] = {}
        self._selector = selectors.DefaultSelector()
        self._selector.register(service.listener, selectors.EVENT_READ)

    def serve(self) -> NoReturn:
        signal.signal(signal.SIGTERM, self._service.dismiss)
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphaned grandchildren come here, not to init
        while not self._service.abandoned():
            self._poll_once()
        self._selector.unregister(self._service.listener)
        self._service.listener.close()
        for child in self._children.values():
            self._stop(child)
        deadline = time.monotonic() + _FINAL_GRACE_SECONDS
        while self._children and time.monotonic() < deadline:
            self._poll_once()
        _kill(psutil.Process().children(recursive=True))
        self._service.leave()

    def _poll_once(self) -> None:
        stopping = any(child.deadline for child in self._children.values())
        for key, _ in self._selector.select(0.01 if stopping else 0.1):
            if key.data is None:  # the listener
                self._accept()
            else:
                self._on_message(key.data)
        for child in self._children.values():
            if child.deadline and time.monotonic() >= child.deadline:
                _kill_family(child)
        self._reap()

    def _accept(self) -> None:
        client = self._service.accept()
        try:
            connection = Connection(recv_handle(client))  # a liveness check sends no handle
            if not client.poll(10):
                raise TimeoutError
            launch = client.recv()
        except (OSError, EOFError):
            client.close()
            return
        _preload(self._service, launch["preload"])
        notes = Path(launch["log"]).with_suffix(".segments")
        launch["env"][shared_memory.NOTES_VARIABLE] = str(notes)
        pid = os.fork()
        if pid == 0:
            self._service.listener.close()
            for other in (client, *(child.client for child in self._children.values())):
                other.close()
            _become_child(launch, connection)
        connection.close()
        self._children[pid] = child = _Child(pid, client, launch["grace"], notes)
        self._selector.register(client, selectors.EVENT_READ, child)
        with contextlib.suppress(OSError):
            client.send(pid)

    def _on_message(self, child: _Child) -> None:
        """Handle a client's message. Anything but `WATCH`, even a hang-up, ends the child."""
        with contextlib.suppress(OSError, EOFError):
            if child.client.recv() == WATCH:
                child.watched, child.family = True, _descendants(child.pid)
                child.client.send(WATCH)
                return
        if child.pid in self._children:
            self._stop(child)
        else:
            self._release(child)

    def _release(self, child: _Child) -> None:
        if child.deadline is None:
            self._selector.unregister(child.client)
        _kill_family(child)
        shared_memory.delete_noted(child.notes)
        child.client.close()

    def _stop(self, child: _Child) -> None:
        if child.deadline is None:
            self._selector.unregister(child.client)
            child.deadline = time.monotonic() + child.grace
            child.family += _descendants(child.pid)
            pids = [child.pid, *(process.pid for process in child.family)]
            child.segments = shared_memory.mapped_by(pids, child.began)
            os.kill(child.pid, signal.SIGTERM if child.grace else signal.SIGKILL)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, wait_status = ended
                if child := self._children.pop(pid, None):
                    spared = child.watched and child.deadline is None
                    if not spared:
                        _kill_family(child)
                    with contextlib.suppress(OSError):
                        child.client.send(os.waitstatus_to_exitcode(wait_status))
                    if not spared:
                        self._release(child)


def _descendants(pid: int) -> list[psutil.Process]:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).children(recursive=True)
    return []


def _kill_family(child: _Child) -> None:
    with contextlib.suppress(OSError):
        os.killpg(child.pid, signal.SIGKILL)
    _kill(child.family)
    while child.segments:
        with contextlib.suppress(OSError):
            child.segments.pop().unlink()


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _become_child(launch: dict[str, Any], connection: Connection) -> NoReturn:
    """Run the child's `main` in the new fork, with its output in its log, and then exit."""
    status = 1
    try:
        os.setsid()
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        os.set_inheritable(connection.fileno(), False)
        with Path(launch["log"]).open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        stacks.print_on_request()
        os.environ.update(launch["env"])
        shared_memory.note_from_now_on()
        pkgutil.resolve_name(launch["main"])(connection)
        status = 0
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            print(stop.code, file=sys.stderr)
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException:
        traceback.print_exc()
    finally:
        # With nothing preloaded, every exit handler, even a device runtime's, is the child's own.
        if not _preload_attempts:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            sys.exit(status)  # so that exit handlers run
        os._exit(status)


def _preload(service: ServiceContext, modules: list[str]) -> None:
    """Import what can be imported. A child that needs the rest fails with its own traceback."""
    if not (modules := [module for module in modules if module not in _preload_attempts]):
        return
    _preload_attempts.update(modules)
    loaded = threading.Event()

    def leave_if_abandoned() -> None:
        while not loaded.wait(0.2):
            if service.abandoned():
                _kill(psutil.Process().children(recursive=True))
                service.leave()

    watcher = threading.Thread(target=leave_if_abandoned)
    watcher.start()
    gc.disable()  # imports only allocate, and frozen objects stay shared with the children
    for module in modules:
        with contextlib.suppress(Exception), read_variables.noted():
            importlib.import_module(module)
    gc.freeze()
    gc.enable()
    loaded.set()
    watcher.join()


if __name__ == "__main__":
    _service = ServiceContext()
    sources.note_from_now_on(in_a_launcher=True)
    measuring.measure_from_now_on()
    _preload(_service, _service.arguments)
    _Launcher(_service).serve()
elif __name__ == "__mp_main__":  # multiprocessing runs this in each process that an engine spawns
    stacks.print_on_request()
    shared_memory.note_from_now_on()
    sources.note_from_now_on(in_a_launcher=False)
    measuring.measure_from_now_on()
    for _hook in os.environ.get(SPAWN_HOOK, "").split():
        pkgutil.resolve_name(_hook)()
