"""How a child process is seen to end."""

import pytest

from vllm_spyre_tests._processes import CONTAINED, LAUNCHER, Child, ChildEnded, Service

_SLOW_TO_EXIT = """
import sys, time

def main(connection):
    connection.close()
    time.sleep(6)
    sys.exit(3)
"""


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
