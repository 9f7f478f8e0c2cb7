"""The device workflow's own shell steps, with files for cards and the stand-in for their compiler."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from vllm_spyre_tests._backends import STAND_IN, cards, locks

ROOT = Path(__file__).parent.parent
_SETUP = """
false
export AIU_WORLD_SIZE=1 FLEX_DEVICE=VF
cd /
false
"""


@pytest.mark.long
def test_the_workflow_finds_a_plugin_in_a_virtual_environment(kit):
    assert sys.prefix != sys.base_prefix, "the plugin should be in a virtual environment"
    checkout = kit.folder / "checkout"
    shutil.copytree(ROOT / "vllm_spyre_tests", checkout / "vllm_spyre_tests")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore", "install.py"):
        shutil.copy(ROOT / name, checkout)
    node = kit.write("machine/dev/vfio/7", "")
    runner = {
        "GITHUB_WORKSPACE": checkout,
        "RUNNER_TEMP": kit.folder / "temp",
        "RUNNER_TOOL_CACHE": kit.folder / "tools",
        "MARKERS": "spyre and basic and prefix_caching",
        "MINUTES": 30,
        "PLUGIN_PYTHON": sys.executable,
        "SETUP_SCRIPT": kit.write("setup.sh", _SETUP),
    }
    no_card = {
        cards.ROOT_VARIABLE: kit.folder / "machine",
        locks.LOCKS_VARIABLE: kit.folder,
        "PYTHONPATH": STAND_IN,
        "TORCH_DEVICE_BACKEND_AUTOLOAD": 0,
        "VLLM_SPYRE_TEST_MODEL_LIST": "tiny-llama",
        "VLLM_SPYRE_SIMPLE_COMPILE_BACKEND": "eager",
    }
    of_cards = ("AIU_", "FLEX_", "SPYRE_", "TORCH_SENDNN_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(of_cards)}
    env |= kit.env | {name: str(value) for name, value in (runner | no_card).items()}

    job = yaml.safe_load((ROOT / ".github/workflows/device.yml").read_text())["jobs"]["spyre"]
    assert job["env"].keys() <= runner.keys(), "each of the job's variables needs a value here"
    for script in (step["run"] for step in job["steps"] if "run" in step):
        command = ["bash", "--noprofile", "--norc", "-eo", "pipefail", kit.write("step.sh", script)]
        step = subprocess.run(
            command, cwd=checkout, env=env, text=True, capture_output=True, timeout=900
        )
        assert step.returncode == 0, step.stdout + step.stderr

    for line in (f"card 0: {node}", "FLEX_DEVICE=VF", "TORCH_SENDNN_CACHE_ENABLE=1", "NO CARD RAN"):
        assert line in step.stdout
    assert list(kit.folder.glob("temp/kit/lib/*/site-packages/*/_backends/stand_in/torch_sendnn"))
    report = checkout / job["steps"][-1]["with"]["path"]
    cases = json.loads((report / "report.json").read_text())["cases"]
    assert {(case["backend"], case["outcome"]) for case in cases} == {("sendnn", "passed")}
    assert (report / "junit.xml").exists()
    for name in ("report.json", "report.html"):
        assert "NO CARD RAN" in (report / name).read_text()
