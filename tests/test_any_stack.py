"""What depends on the versions of vLLM and torch. CI runs these in the stacks of vLLM itself too."""

import json
import subprocess
import sys

import pytest

from tests.kit import HEADER, ONE_ENGINE, ROOT
from vllm_spyre_tests import installed_version

_LISTS_LISTENERS = """
import json, os, pathlib
import psutil

def test_listeners(engine, prompts):
    engine.run([Request(prompts.of_length(5))])
    ours = {child.pid for child in psutil.Process().children(recursive=True)}
    hosts = [c.laddr.ip for c in psutil.net_connections() if c.pid in ours and c.status == "LISTEN"]
    pathlib.Path(os.environ["LISTENERS"]).write_text(json.dumps(hosts))
"""


@pytest.mark.long
def test_an_engine_listens_only_on_loopback(kit):
    own, found = kit.write("test_own.py", HEADER + _LISTS_LISTENERS), kit.folder / "listeners.json"
    assert (
        kit("check", own, *ONE_ENGINE, "--dtype", "float32", "-n0", LISTENERS=str(found)).code == 0
    )
    assert set(json.loads(found.read_text())) == {"127.0.0.1"}


@pytest.mark.long
def test_spawned_workers_listen_only_on_loopback(kit):
    own, found = kit.write("test_own.py", HEADER + _LISTS_LISTENERS), kit.folder / "listeners.json"
    model = '[[models]]\nid = "tiny-llama"\ntensor_parallel = [2]\nexecutors = ["mp"]\n'
    kit.write("vllm-spyre-tests.toml", f'{model}env.VLLM_WORKER_MULTIPROC_METHOD = "spawn"')
    assert (
        kit("check", own, *ONE_ENGINE, "--dtype", "float32", "-n0", LISTENERS=str(found)).code == 0
    )
    assert set(json.loads(found.read_text())) == {"127.0.0.1"}


@pytest.mark.long
@pytest.mark.slow
def test_the_script_of_a_finding_runs(kit):
    """No engine keeps this limit, so the first workload is a finding."""
    kit.write("vllm-spyre-tests.toml", '[[models]]\nid = "tiny-llama"\ntolerance.logprob = 1e-12')
    assert kit("fuzz", *ONE_ENGINE, "--dtype", "float32", "--seed", "1").code == 1
    (script,) = kit.folder.glob("report/repro/*.py")
    ran = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert "FAULT: request 0" in ran.stderr


def test_a_request_that_has_ended_was_not_preempted(kit):
    """Under async scheduling its last output comes a step after the scheduler has let it go."""
    if installed_version("vllm") != "0.32.0":
        pytest.skip("only vllm-current schedules asynchronously on CPU")
    config = ROOT / "stacks/vllm-current/async.toml"
    result = kit("check", *ONE_ENGINE, "--dtype", "float32", "-m", "basic", "--config", config)
    (stored,) = (json.loads(path.read_text()) for path in result.folder.glob("transcripts/*"))
    assert (result.code, stored["facts"]["async_scheduling"]) == (0, True)
    steps = stored["transcripts"][0]["steps"]
    assert len(steps) > 10
    assert not [step for step in steps if step.get("preempted") or step.get("paused")]
