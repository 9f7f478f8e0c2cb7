"""Have an engine's processes print where each of their threads is, and see whether they run."""

import contextlib
import faulthandler
import re
import signal
from pathlib import Path

import psutil

SIGNAL = signal.SIGURG
"""A process that has no handler for this signal ignores it."""
MARK = "(most recent call first)"
"""Each stack begins with these words."""
_STANDARD_ERROR = 2


def print_on_request() -> None:
    """Make this process and its forks log their stacks on `SIGNAL`, and at a segmentation fault."""
    faulthandler.enable(_STANDARD_ERROR)
    faulthandler.register(SIGNAL, _STANDARD_ERROR)


def prints_on_request(process: psutil.Process) -> bool:
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{process.pid}/status").read_bytes()
        if caught := re.search(rb"SigCgt:\s*(\w+)", status):
            return bool(int(caught[1], 16) >> (SIGNAL - 1) & 1)
    return False


def is_asleep(process: psutil.Process) -> bool:
    """Say whether no thread runs, waits for a core or a disk, or has been stopped."""
    with contextlib.suppress(psutil.Error):
        states = {psutil.Process(thread.id).status() for thread in process.threads()}
        return states <= {psutil.STATUS_SLEEPING, psutil.STATUS_ZOMBIE}
    return False


def processor_seconds(process: psutil.Process) -> float:
    with contextlib.suppress(psutil.Error):
        return sum(process.cpu_times()[:2])
    return 0.0
