"""An engine that crashed or was killed cannot delete its shared memory, so the launcher does.

What is left takes memory until the machine restarts. If a plugin gives it a fixed name, as
sendnn-inference does during warm-up, it also keeps every later engine from starting.

Files are known by their inodes, because a semaphore is mapped under another name than its own, and
because another engine may since have taken a name.
"""

import contextlib
import os
import stat
from collections.abc import Iterable
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path
from typing import Any

NOTES_VARIABLE = "_VLLM_SPYRE_TESTS_SEGMENTS"  # vLLM warns of each unknown `VLLM_*`.
"""This names the file in which an engine's processes note the segments that they create."""
_FOLDER = Path("/dev/shm")
_PRIVATE = 0o600
"""Python creates its segments and semaphores with this mode. A device's runtime shares its own."""


def note_from_now_on() -> None:
    """Note each segment that Python creates, since it may no longer be mapped when the engine ends."""
    notes, plain = Path(os.environ.get(NOTES_VARIABLE, os.devnull)), SharedMemory.__init__

    def noting(
        self: SharedMemory, name: str | None = None, create: bool = False, *rest: Any, **more: Any
    ) -> None:
        plain(self, name, create, *rest, **more)
        if create:
            with contextlib.suppress(OSError), notes.open("a") as file:
                file.write(f"{(_FOLDER / self.name.lstrip('/')).stat().st_ino}\n")

    SharedMemory.__init__ = noting  # type: ignore[method-assign]


def delete_noted(notes: Path) -> None:
    """Delete the segments that are left, and then their notes."""
    with contextlib.suppress(OSError):
        for file in _files(set(map(int, notes.read_text().split()))):
            file.unlink(missing_ok=True)
        notes.unlink()


def mapped_by(pids: Iterable[int], since: float) -> list[Path]:
    """Return the private files that these processes have mapped, and that are newer than `since`.

    This also finds semaphores, and what native code has created.
    """
    inodes = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            lines = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
            inodes |= {int(line.split()[4]) for line in lines if bytes(_FOLDER) in line}
    found = []
    for file in _files(inodes):
        with contextlib.suppress(OSError):
            status = file.stat()
            if status.st_ctime >= since and stat.S_IMODE(status.st_mode) == _PRIVATE:
                found.append(file)
    return found


def _files(inodes: set[int]) -> list[Path]:
    entries = os.scandir(_FOLDER) if inodes else ()
    return [Path(entry) for entry in entries if entry.inode() in inodes]
