"""What the workflows use, and what they allow."""

import re
import tomllib

import yaml
from packaging.requirements import Requirement

from tests.kit import ROOT

_FIRST_ON_NODE_24 = {
    "actions/cache": 5,
    "actions/checkout": 5,
    "actions/upload-artifact": 6,
    "astral-sh/setup-uv": 7,
    "mamba-org/setup-micromamba": 3,
}


def test_no_action_runs_on_a_retired_node():
    paths = [ROOT / "action.yml", *ROOT.glob(".github/workflows/*"), *ROOT.glob("docs/**/*.md")]
    used = {pair for path in paths for pair in re.findall(r"uses: (\S+)@v(\d+)", path.read_text())}
    assert {name for name, _ in used} == _FIRST_ON_NODE_24.keys()
    assert [name for name, major in used if int(major) < _FIRST_ON_NODE_24[name]] == []


def test_a_card_job_ends_by_its_budget_before_github_ends_it():
    job = yaml.safe_load((ROOT / ".github/workflows/device.yml").read_text())["jobs"]["spyre"]
    (default,) = re.findall(r"\d+", job["env"]["MINUTES"])
    assert int(default) <= job["timeout-minutes"] - 120  # a start that has begun may take that long
    assert any('--budget "$MINUTES"' in step.get("run", "") for step in job["steps"])


def test_every_dependency_has_a_lower_bound_that_ci_installs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    listed = [need for group in groups for need in group]
    assert [need for need in listed if not Requirement(need).specifier] == []
    assert "--resolution lowest-direct" in (ROOT / ".ci/run").read_text()
