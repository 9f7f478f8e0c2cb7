"""Share a machine's devices between runs, with a lock file for each."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from vllm_spyre_tests._backends.base import DevicesBusy

LOCKS_VARIABLE = "VLLM_SPYRE_TESTS_LOCKS"
_HELD_BY_THIS_RUN = "in use by another worker of this run"
_MIN_SECONDS_FOR_RELEASE = 1.0


@dataclass(frozen=True)
class Device:
    """A device to lock. An engine selects it by `index`, and its lock file is called by `name`."""

    index: str
    name: str
    holders: Callable[[], Sequence[str]] = tuple
    """This lists the processes that have the device open."""


@contextlib.contextmanager
def claim(
    noun: str, devices: Sequence[Device], count: int, timeout: float, say: Callable[[str], None]
) -> Iterator[str]:
    """Lock `count` devices, and give their indices. `noun` is the word for one, such as "card".

    They are taken all together or not at all, so two runs cannot each wait for the other's. A
    device is also busy while any process has it open, such as an engine of the kit that is still
    closing it. That process is waited for, never signalled.
    """
    deadline = time.monotonic() + timeout
    announced = ""
    while True:
        with contextlib.ExitStack() as held:
            free: list[Device] = []
            busy: list[str] = []
            for device in devices:
                if len(free) < count:
                    if reason := _try_to_lock(noun, device, held):
                        busy.append(f"{noun} {device.index} is {reason}")
                    else:
                        free.append(device)
            if len(free) == count:
                yield ",".join(device.index for device in free)
                return
        state = "; ".join(busy) or f"there are only {len(free)}"
        if _HELD_BY_THIS_RUN in state:  # that xdist worker's tests will end, so keep waiting
            deadline = time.monotonic() + max(timeout, _MIN_SECONDS_FOR_RELEASE)
        if time.monotonic() >= deadline:
            raise DevicesBusy(f"waited {timeout:g} s for {count} {noun}(s): {state}")
        if state != announced:
            say(f"waiting for {count} {noun}(s): {state}")
            announced = state
        time.sleep(0.2 + os.getpid() % 10 / 50)  # runs that collide do not retry in step


def _try_to_lock(noun: str, device: Device, held: contextlib.ExitStack) -> str | None:
    """Lock the device until `held` closes, and return None. If it is busy, return the reason."""
    # TMPDIR is ignored, because all users and jobs must meet at the same file.
    folder, name = Path(os.environ.get(LOCKS_VARIABLE, "/tmp")), f"{noun}-{device.name}"
    lock = FileLock(folder / f"vllm-spyre-tests-{name}.lock", mode=0o666)
    run = os.environ.get("PYTEST_XDIST_TESTRUNUID")
    pid_file = folder / f"vllm-spyre-tests-{name}-{run}.pid"
    try:
        lock.acquire(blocking=False)
    except (Timeout, PermissionError):
        with contextlib.suppress(OSError, ValueError):
            if run and psutil.pid_exists(int(pid_file.read_text())):
                return _HELD_BY_THIS_RUN
        return " and ".join(["locked by another run", *(f"open in {h}" for h in device.holders())])
    if holders := device.holders():
        lock.release()
        return f"held by {', '.join(holders)}"
    held.callback(lock.release)
    if run:
        with contextlib.suppress(OSError):
            pid_file.write_text(str(os.getpid()))
            held.callback(pid_file.unlink, missing_ok=True)
    return None
