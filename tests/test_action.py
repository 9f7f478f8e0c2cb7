"""The GitHub action's own shell steps, beside the default stack's plugin."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parent.parent


@pytest.mark.long
def test_the_action_installs_the_kit_and_checks_the_plugin(kit):
    subprocess.run([sys.executable, "-m", "venv", kit.folder / ".venv"], check=True)
    (site,) = kit.folder.glob(".venv/lib/*/site-packages")
    (site / "plugin.pth").write_text(sysconfig.get_path("purelib"))
    action = yaml.safe_load((ROOT / "action.yml").read_text())
    values = {f"inputs.{name}": spec["default"] for name, spec in action["inputs"].items()}
    values["inputs.arguments"] = (
        "--model tiny-llama\n--mode static -k 'test_natural or one_request'"
    )
    outputs = kit.write("outputs", "")
    runner = {"GITHUB_ACTION_PATH": ROOT, "GITHUB_OUTPUT": outputs, "RUNNER_TEMP": kit.folder}
    runner["PATH"] = "/usr/bin:/bin"  # without uv, which would not see the plugin's packages

    assert "run_id" not in action["runs"]["steps"][1]["with"]["key"], "each run would save a cache"

    for step in (step for step in action["runs"]["steps"] if "run" in step):
        assert "${{" not in step["run"], "inputs should reach a script as variables"
        given = {name: values[value.strip("${} ")] for name, value in step["env"].items()}
        result = subprocess.run(
            ["bash", "--noprofile", "--norc", "-eo", "pipefail", kit.write("step.sh", step["run"])],
            cwd=kit.folder,
            env=os.environ | kit.env | {name: str(v) for name, v in (runner | given).items()},
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        for name, value in (line.split("=", 1) for line in outputs.read_text().splitlines()):
            values[f"steps.install.outputs.{name}"] = value

    assert (site / "vllm_spyre_tests/_report/head.html").exists()
    report = kit.folder / values[action["runs"]["steps"][-1]["with"]["path"].strip("${} ")]
    assert json.loads((report / "report.json").read_text())["summary"]["passed"] == 2
