"""Services are helper processes that listen on a private Unix socket, and end with their owner.

The owner is the process that starts a service. It binds the socket, so a client can connect while
the service is still importing. A service has a Unix session of its own, which keeps Ctrl-C from
cutting its clean-up short.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import NoReturn

from vllm_spyre_tests._base.secrets import hidden

_MAX_SOCKET_FOLDER_BYTES = 50
"""A Unix socket's path must be short, so a longer temporary folder is not used for sockets."""


class Service:
    """The owner's handle on a service, which it starts."""

    def __init__(self, module: str, arguments: Sequence[str], env: Mapping[str, str]) -> None:
        short = len(tempfile.gettempdirb()) <= _MAX_SOCKET_FOLDER_BYTES
        self.folder = Path(tempfile.mkdtemp(prefix="vllm-tests-", dir=None if short else "/tmp"))
        # vLLM leaves a file behind for each of its sockets. Here they go when the service ends.
        sockets = {"VLLM_RPC_BASE_PATH": str(self.folder)}
        if not short:  # a link gives other sockets a short path to the user's temporary folder
            (self.folder / "tmp").symlink_to(tempfile.gettempdir())
            env = {"TMPDIR": str(self.folder / "tmp"), **env}
        self._owner = os.getpid()
        with socket.socket(socket.AF_UNIX) as listener, log_of(self.folder).open("wb") as log:
            listener.bind(str(self.folder / "socket"))
            listener.listen(64)
            context = [str(self._owner), str(listener.fileno()), str(self.folder)]
            # -P: a folder named like the plugin in the working directory must not shadow it.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *context, *arguments],
                env=sockets | dict(os.environ) | dict(env) | {"PYTHONUNBUFFERED": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )

    def close(self) -> None:
        if os.getpid() != self._owner:  # a forked copy of the owner
            return
        self._process.terminate()
        try:
            self._process.wait(8)
        except subprocess.TimeoutExpired:
            self._process.kill()
        shutil.rmtree(self.folder, ignore_errors=True)


def connect(folder: Path) -> Connection:
    return Client(str(folder / "socket"))


def log_of(folder: Path) -> Path:
    return folder / "service.log"


def tail(log: Path, start: int = 0, size: int = 60_000) -> str:
    """Return at most the last `size` bytes of a log after the byte `start`, with secrets hidden."""
    with contextlib.suppress(OSError), log.open("rb") as file:
        file.seek(max(start, log.stat().st_size - size))
        return hidden(file.read().decode(errors="replace"))
    return ""


class ServiceContext:
    """A service's own view of how it was started."""

    def __init__(self) -> None:
        owner, listener, folder, *self.arguments = sys.argv[1:]
        self.owner = int(owner)
        self.listener = socket.socket(fileno=int(listener))
        self.folder = Path(folder)
        self._dismissed = False

    def accept(self) -> Connection:
        return Connection(self.listener.accept()[0].detach())

    def dismiss(self, *_: object) -> None:
        """Make `abandoned` true. A service that must clean up uses this as its signal handler."""
        self._dismissed = True

    def abandoned(self) -> bool:
        """Say whether the owner has died, or has told the service to stop."""
        return self._dismissed or os.getppid() != self.owner

    def leave(self) -> NoReturn:
        """Delete the service's folder and exit at once."""
        shutil.rmtree(self.folder, ignore_errors=True)
        os._exit(0)


def when_orphaned(parent: int, act: Callable[[], object]) -> None:
    """Call `act` from a thread as soon as `parent` is no longer this process's parent."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        act()

    threading.Thread(target=watch, daemon=True).start()
