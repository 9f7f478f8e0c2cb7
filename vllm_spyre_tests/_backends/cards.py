"""Find Spyre cards and share them out, without ever opening one."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from vllm_spyre_tests import DevicesBusy, UsageError

LOCKS_VARIABLE = "VLLM_SPYRE_TESTS_LOCKS"
ROOT_VARIABLE = "VLLM_SPYRE_TESTS_DEVICE_ROOT"
"""A folder to take for `/` when looking for `dev/vfio` and `sys`, so that files can play cards."""
_SETUP_SCRIPT = "/etc/profile.d/ibm-aiu-setup.sh"
_DEVICE_HANDLE = Path("anon_inode:[vfio-device]")
_OURS = "in use by another worker of this run"
_LETTING_GO = 1.0


@dataclass(frozen=True)
class Card:
    """A card's number in `SPYRE_DEVICES`, and its device node."""

    index: int
    device: Path


def why_none() -> str | None:
    if not _groups():
        reason = f"there is no device in {_vfio()}"
    elif _world_size() < 1:
        reason = "AIU_WORLD_SIZE is unset or 0"
    elif not _cards():
        reason = f"no address in AIU_WORLD_RANK_n has its group in {_vfio()}"
    else:
        return None
    return f"no Spyre card: {reason}. In IBM's image, first source {_SETUP_SCRIPT}"


def present() -> list[Card]:
    """The cards of this job."""
    if why_none():
        return []
    cards = {str(card.index): card for card in _cards()}
    chosen = _indices(os.environ)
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
            if _holds(process, card):
                found.append(f"pid {process.pid} ({process.name()})")
    return found


def _holds(process: psutil.Process, card: Card) -> bool:
    """A process can hold a card through handles that do not say which one it is.

    It is then taken to hold those that its `SPYRE_DEVICES` names, or else all of them.
    """
    opened = {_target(descriptor) for descriptor in Path(f"/proc/{process.pid}/fd").iterdir()}
    vfio = card.device.parent
    if any(path and path.parent == vfio and path.name.isdigit() for path in opened):
        return card.device in opened
    if vfio / "vfio" in opened or _DEVICE_HANDLE in opened:
        named = _indices(process.environ())
        return not named or str(card.index) in named
    return False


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


def _indices(environment: Mapping[str, str]) -> list[str]:
    return environment.get("SPYRE_DEVICES", "").replace(",", " ").split()


def _cards() -> list[Card]:
    """Card n has the PCI address in `AIU_WORLD_RANK_n`, and sysfs gives that address's group.

    Where either is missing, the best guess is the n-th group in numeric order.
    """
    names = (f"AIU_WORLD_RANK_{index}" for index in itertools.count())
    addresses = itertools.takewhile(bool, (os.environ.get(name, "").strip() for name in names))
    devices = _root() / "sys/bus/pci/devices"
    links = [_target(devices / address.lower() / "iommu_group") for address in addresses]
    nodes = [_vfio() / link.name for link in links if link]
    if not nodes or len(nodes) < len(links):
        nodes = _groups()
    return [Card(index, node) for index, node in enumerate(nodes) if node.exists()]


def _groups() -> list[Path]:
    groups = [path for path in _vfio().glob("*") if path.name.isdigit()]
    return sorted(groups, key=lambda path: int(path.name))


def _root() -> Path:
    return Path(os.environ.get(ROOT_VARIABLE) or "/").resolve()


def _vfio() -> Path:
    return _root() / "dev/vfio"


def _world_size() -> int:
    size = os.environ.get("AIU_WORLD_SIZE", "").strip()
    return int(size) if size.isdigit() else 0
