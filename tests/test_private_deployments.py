"""Ray and data-parallel ranks stay on loopback, and end with the run. They need `vllm-current`."""

import json
import signal

import pytest

from tests.kit import HEADER, wait_for
from vllm_spyre_tests import installed_version

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(installed_version("vllm") != "0.32.0", reason="it needs vllm-current"),
]
_WAITS = """
import json, pathlib, time
import psutil

@pytest.mark.{marker}
@pytest.mark.vllm_engine({options})
def test_waits(engine, prompts):
    engine.verify([Request(prompts.of_length(5))])
    ours = {{child.pid: " ".join(child.cmdline()) for child in psutil.Process().children(True)}}
    sockets = [c for c in psutil.net_connections() if c.pid in ours]
    hosts = [address.ip for c in sockets for address in (c.laddr, c.raddr) if address]
    pathlib.Path("seen.part").write_text(json.dumps([hosts, [*ours.values()]]))
    pathlib.Path("seen.part").rename("seen.json")
    time.sleep(600)
"""
_ON_RAY = '[[models]]\nid = "tiny-llama"\ntensor_parallel = [2]\nexecutors = ["ray"]'


def seen_before_sigkill(kit, marker, options="", **env):
    own = kit.write("test_own.py", HEADER + _WAITS.format(marker=marker, options=options))
    engine = ("--model", "tiny-llama", "--mode", "prefix", "--dtype", "float32")
    run = kit.start("check", own, *engine, "-m", "slow or not slow", "-n0", **env)
    wait_for(lambda: (kit.folder / "seen.json").exists() or run.poll() is not None, 600)
    assert run.poll() is None, kit.output()
    run.send_signal(signal.SIGKILL)
    run.wait()
    wait_for(lambda: not kit.processes(), 30)
    hosts, commands = json.loads((kit.folder / "seen.json").read_text())
    assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}
    return " ".join(commands)


def test_ray_is_private(kit):
    """Nothing listens at the user's address, so a run that went there would not start."""
    kit.write("vllm-spyre-tests.toml", _ON_RAY)
    commands = seen_before_sigkill(kit, "multi", RAY_ADDRESS="127.0.0.1:1")
    assert "gcs_server" in commands
    assert "dashboard/dashboard.py" not in commands


def test_data_parallel_ranks_are_private(kit):
    assert "DPCoordinator" in seen_before_sigkill(kit, "server", 'parallel="data"')
