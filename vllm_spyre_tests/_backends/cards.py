"""The kit finds Spyre cards and shares them out among engines, without ever opening one itself.

The cards are the IOMMU groups under `/dev/vfio`, if `AIU_WORLD_SIZE` is above 0. Set
`SPYRE_DEVICES` to use only some of them.

One engine has a card at a time, under a file lock that also holds between runs. Containers that
share cards need a shared folder in `VLLM_SPYRE_TESTS_LOCKS`. With `-n`, each worker takes free
cards as it needs them, and waits for the run's other workers without a time limit.

If another process has a card open, the kit waits for up to `timeouts.cards`, and names the process
if you may see it. It never signals that process. Once a wait has run out, later tests do not wait
again. A start that dies with "Device or resource busy" is tried again after 2, 10 and 30 seconds.
"""

# Card n has the PCI address in `AIU_WORLD_RANK_n`, and sysfs gives its group. Without that address
# or group, card n is the n-th group.
# A process that is blocked in opening a card ignores signals, so the kit looks for holders first. A
# holder is a process that has a card's group open. One that has only `/dev/vfio/vfio` or a device
# handle open counts for the cards in its `SPYRE_DEVICES`, or else for all.
# `VLLM_SPYRE_TESTS_DEVICE_ROOT` names a folder that stands in for `/`. If a card there is a plain
# file, every report says that no card ran.

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from vllm_spyre_tests._backends import locks
from vllm_spyre_tests._base.errors import UsageError

ROOT_VARIABLE = "VLLM_SPYRE_TESTS_DEVICE_ROOT"
"""This names a folder that stands in for `/`, so that plain files can play cards."""
_REAL_DEVICES = ("PF", "VF")  # a PCI physical or virtual function
_SETUP_SCRIPT = "/etc/profile.d/ibm-aiu-setup.sh"
_DEVICE_HANDLE = Path("anon_inode:[vfio-device]")


@dataclass(frozen=True)
class Card:
    """A card's number in `SPYRE_DEVICES`, and its device node."""

    index: int
    device: Path


def why_none() -> str | None:
    """Say why this machine has no card to use, or return None if it has one."""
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
    """Return the cards that this job may use."""
    if why_none():
        return []
    cards = {str(card.index): card for card in _cards()}
    chosen = _indices(os.environ)
    if unknown := [index for index in chosen if index not in cards]:
        raise UsageError(
            f"SPYRE_DEVICES names {unknown[0]!r}, and the cards are {', '.join(cards)}"
        )
    return [cards[index] for index in dict.fromkeys(chosen)] or [*cards.values()][: _world_size()]


def notices() -> list[str]:
    """Return a notice if the engines would not compute on real cards."""
    compute, device = os.environ.get("FLEX_COMPUTE"), os.environ.get("FLEX_DEVICE")
    needed = "Real hardware needs FLEX_COMPUTE=SENTIENT, and FLEX_DEVICE=PF or VF."
    if files := [card.device for card in present() if not card.device.is_char_device()]:
        return [f"NO CARD RAN: {files[0]} is not a device node."]
    if compute != "SENTIENT":
        state = compute or "unset"
        return [f"THE SIMULATOR WOULD RUN, NOT THE CARD: FLEX_COMPUTE is {state}. {needed}"]
    if device not in _REAL_DEVICES:
        return [f"FLEX_DEVICE is {device or 'unset'}. {needed}"]
    return []


def was_busy(log: str) -> bool:
    return "device or resource busy" in log.lower()


def holders(card: Card) -> list[str]:
    """List the processes that have the card open, as far as this user may see them."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if _holds(process, card):
                found.append(f"pid {process.pid} ({process.name()})")
    return found


def _holds(process: psutil.Process, card: Card) -> bool:
    """Say whether the process has the card open.

    Some handles do not say which card they are for. The process is then taken to hold the cards
    that its `SPYRE_DEVICES` names, or else all of them.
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
    """Lock `count` cards that nobody has open, and give the variable that selects them."""
    devices = [
        locks.Device(str(card.index), card.device.name, functools.partial(holders, card))
        for card in present()
    ]
    with locks.claim("card", devices, count, timeout, say) as indices:
        yield {"SPYRE_DEVICES": indices}


def _target(descriptor: Path) -> Path | None:
    with contextlib.suppress(OSError):
        return descriptor.readlink()
    return None


def _indices(environment: Mapping[str, str]) -> list[str]:
    return environment.get("SPYRE_DEVICES", "").replace(",", " ").split()


def _cards() -> list[Card]:
    """Return the machine's cards, each with the device node of its IOMMU group.

    Card n has the PCI address in `AIU_WORLD_RANK_n`, and sysfs gives that address's group. Where
    either is missing, the best guess is the n-th group in numeric order.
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
