"""A killed engine cannot delete its shared memory, so the launcher does.

What is left takes memory until the machine restarts. If a plugin gives it a fixed name, as
sendnn-inference does during warm-up, it also keeps every later engine from starting.
"""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

_FOLDER = Path("/dev/shm")
_PRIVATE = 0o600
"""Python creates its segments and semaphores with this mode. A device's runtime shares its own."""


def made_by(pids: Iterable[int], since: float) -> list[Path]:
    """Return the private files that these processes have mapped, and that are newer than `since`.

    They are found by their inodes, because a semaphore is mapped under another name than its own.
    """
    inodes = set()
    for pid in pids:
        with contextlib.suppress(OSError):
            lines = Path(f"/proc/{pid}/maps").read_bytes().splitlines()
            inodes |= {int(line.split()[4]) for line in lines if bytes(_FOLDER) in line}
    found = []
    for entry in os.scandir(_FOLDER) if inodes else ():
        with contextlib.suppress(OSError):
            status = entry.stat() if entry.inode() in inodes else None
            if status and status.st_ctime >= since and stat.S_IMODE(status.st_mode) == _PRIVATE:
                found.append(Path(entry))
    return found
