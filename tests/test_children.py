"""How a child process is seen to end."""

from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import pytest

from tests.kit import wait_for
from vllm_spyre_tests._processes import CONTAINED, LAUNCHER, Child, ChildEnded, Service

_SLOW_TO_EXIT = """
import sys, time

def main(connection):
    connection.close()
    time.sleep(6)
    sys.exit(3)
"""


@pytest.mark.long
def test_a_child_that_is_slow_to_exit_still_gives_its_status(kit):
    """An engine that refuses to start must have a status, or its tests would fail and not skip."""
    kit.write("slow.py", _SLOW_TO_EXIT)
    launcher = Service(LAUNCHER, [], CONTAINED | {"PYTHONPATH": str(kit.folder)})
    child = Child(launcher.folder, "slow:main", {}, grace=0)
    try:
        with pytest.raises(ChildEnded):
            child.receive(400)
        assert child.exit_code == 3
    finally:
        child.close()
        launcher.close()


_HANGS_WITH_SHARED_MEMORY = """
import os, time
from multiprocessing.shared_memory import SharedMemory

def main(connection):
    older = SharedMemory(os.environ["OLDER"])
    time.sleep(0.1)
    own = SharedMemory(create=True, size=8)
    connection.send(own.name)
    time.sleep(600)
"""


_LOSES_SHARED_MEMORY = """
import multiprocessing, os, signal
from multiprocessing.shared_memory import SharedMemory

def lose(connection):
    SharedMemory(os.environ["OLDER"])
    own = SharedMemory(create=True, size=8)
    own.close()
    connection.send(own.name)
    connection.recv()
    os.killpg(0, signal.SIGKILL)

def main(connection):
    worker = multiprocessing.get_context(os.environ["HOW"]).Process(target=lose, args=[connection])
    worker.start()
    worker.join()
"""


@pytest.mark.parametrize(
    ("source", "how", "end"),
    [
        (_LOSES_SHARED_MEMORY, "fork", lambda child: child.send("die")),
        (_LOSES_SHARED_MEMORY, "spawn", lambda child: child.send("die")),
        (_HANGS_WITH_SHARED_MEMORY, "", Child.close),
    ],
    ids=["a forked worker dies", "a spawned worker dies", "the child is killed"],
)
def test_a_child_leaves_no_shared_memory_and_takes_nobody_elses(kit, source, how, end):
    kit.write("shares.py", source)
    older = SharedMemory(create=True, size=8)
    launcher = Service(LAUNCHER, [], CONTAINED | {"PYTHONPATH": str(kit.folder)})
    child = Child(launcher.folder, "shares:main", {"OLDER": older.name, "HOW": how}, grace=0)
    try:
        own = Path("/dev/shm", child.receive(400))
        assert own.exists()
        end(child)
        wait_for(lambda: not own.exists(), seconds=20)
        assert Path("/dev/shm", older.name).exists()
    finally:
        child.close()
        launcher.close()
        older.unlink()
