"""Find Spyre cards and share them out, without ever opening one."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from vllm_spyre_tests import DevicesBusy, UsageError

_VFIO = Path("/dev/vfio")
LOCKS_VARIABLE = "VLLM_SPYRE_TESTS_LOCKS"
_OURS = "in use by another worker of this run"
_LETTING_GO = 1.0


@dataclass(frozen=True)
class Card:
    """A card's number in `SPYRE_DEVICES`, and its device node."""

    index: int
    device: Path


def why_none() -> str | None:
    if not _devices():
        return f"no Spyre card: there is no device in {_VFIO}"
    if _world_size() < 1:
        return "no Spyre card: AIU_WORLD_SIZE is unset or 0"
    return None


def present() -> list[Card]:
    """The cards of this job. Card n is taken to be the n-th VFIO group in numeric order."""
    if why_none():
        return []
    cards = {str(index): Card(index, device) for index, device in enumerate(_devices())}
    chosen = os.environ.get("SPYRE_DEVICES", "").replace(",", " ").split()
    if unknown := [index for index in chosen if index not in cards]:
        raise UsageError(
            f"SPYRE_DEVICES names {unknown[0]!r}, and the cards are {', '.join(cards)}"
        )
    return [cards[index] for index in dict.fromkeys(chosen)] or [*cards.values()][: _world_size()]


def holders(card: Card) -> list[str]:
    """The processes that have the card open, as far as this user may see them."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if any(_target(fd) == card.device for fd in Path(f"/proc/{process.pid}/fd").iterdir()):
                found.append(f"pid {process.pid} ({process.name()})")
    return found


@contextlib.contextmanager
def claim(count: int, timeout: float, say: Callable[[str], None]) -> Iterator[Mapping[str, str]]:
    """Lock `count` cards that nobody has open. A holder is waited for, never signalled.

    Cards are taken all together or not at all, so two runs cannot each wait for the other's. The
    check for holders also covers the seconds in which an engine of ours is still letting go.
    """
    deadline = time.monotonic() + timeout
    announced = ""
    while True:
        with contextlib.ExitStack() as locks:
            free: list[Card] = []
            busy: list[str] = []
            for card in present():
                if len(free) < count:
                    if reason := _take(card, locks):
                        busy.append(f"card {card.index} is {reason}")
                    else:
                        free.append(card)
            if len(free) == count:
                yield {"SPYRE_DEVICES": ",".join(str(card.index) for card in free)}
                return
        state = "; ".join(busy) or f"there are only {len(free)}"
        if _OURS in state:  # its work is bounded, and takes as long as it takes
            deadline = time.monotonic() + max(timeout, _LETTING_GO)
        if time.monotonic() >= deadline:
            raise DevicesBusy(f"waited {timeout:g} s for {count} card(s): {state}")
        if state != announced:
            say(f"waiting for {count} card(s): {state}")
            announced = state
        time.sleep(0.2 + os.getpid() % 10 / 50)  # runs that collide do not retry in step


def _take(card: Card, locks: contextlib.ExitStack) -> str | None:
    # Not the temporary folder that TMPDIR names: all users and jobs must meet at the same file.
    folder = Path(os.environ.get(LOCKS_VARIABLE, "/tmp"))
    lock = FileLock(folder / f"vllm-spyre-tests-card-{card.device.name}.lock", mode=0o666)
    run = os.environ.get("PYTEST_XDIST_TESTRUNUID")
    note = folder / f"vllm-spyre-tests-card-{card.device.name}-{run}.pid"
    try:
        lock.acquire(blocking=False)
    except (Timeout, PermissionError):
        with contextlib.suppress(OSError, ValueError):
            if run and psutil.pid_exists(int(note.read_text())):
                return _OURS
        return " and ".join(["locked by another run", *(f"open in {h}" for h in holders(card))])
    if held := holders(card):
        lock.release()
        return f"held by {', '.join(held)}"
    locks.callback(lock.release)
    if run:
        with contextlib.suppress(OSError):
            note.write_text(str(os.getpid()))
            locks.callback(note.unlink, missing_ok=True)
    return None


def _target(descriptor: Path) -> Path | None:
    with contextlib.suppress(OSError):
        return descriptor.readlink()
    return None


def _devices() -> list[Path]:
    groups = [path for path in _VFIO.glob("*") if path.name.isdigit()]
    return sorted(groups, key=lambda path: int(path.name))


def _world_size() -> int:
    size = os.environ.get("AIU_WORLD_SIZE", "").strip()
    return int(size) if size.isdigit() else 0
