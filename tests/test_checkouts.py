"""A run names the code that it imported, and says first if that code is not made for its vLLM."""

import os
import subprocess

import pytest

from faultbank.planting import copy_plugin
from tests import honest
from tests.kit import ONE_ENGINE
from vllm_spyre_tests._config import files
from vllm_spyre_tests._records import Crash


@pytest.fixture
def checkout(kit):
    """A clone with the tag v1.8.0, on PYTHONPATH."""
    folder = copy_plugin(kit.folder / "clone").parent
    kit.env["PYTHONPATH"] = str(folder)

    def git(*words):
        command = ["git", "-c", "user.name=x", "-c", "user.email=x@example.com", *words]
        return subprocess.check_output(command, cwd=folder, text=True).strip()

    for words in (["init"], ["add", "."], ["commit", "-m", "one"], ["tag", "v1.8.0"]):
        git(*words)
    return git


def version(kit):
    code = "from vllm_spyre_tests._base.checkouts import *; print(imported_version('vllm-spyre'))"
    return subprocess.check_output(
        [kit.python, "-c", code], env=os.environ | kit.env, text=True
    ).strip()


def test_a_checkout_has_its_own_version_and_commit(kit, checkout):
    assert version(kit) == f"1.8.0+g{checkout('rev-parse', 'HEAD')[:7]}"
    checkout("commit", "--allow-empty", "-m", "two")
    kit.write("clone/vllm_spyre/envs.py", "")
    assert version(kit) == f"1.8.1.dev1+g{checkout('rev-parse', 'HEAD')[:7]}.dirty"
    checkout("rm", "-rf", "--cached", ".")
    assert version(kit) == "1.10.0"  # as its `_version.py` says
    (kit.folder / "clone/vllm_spyre/_version.py").unlink()
    assert version(kit) == "0.1.dev0"


@pytest.mark.long
def test_a_commit_for_another_vllm_is_said_to_be_so_and_is_skipped(kit, checkout):
    kit.write(
        "clone/pyproject.toml", '[project]\nname = "vllm-spyre"\ndependencies = ["vllm<0.12"]'
    )
    kit.write("clone/vllm_spyre/v1/core/scheduler.py", "from vllm import gone")
    unmet = "requires vllm<0.12, and vLLM 0.18.0 is installed"
    kit.write("one.json", '{"format": 1, "model": "tiny-llama", "requests": [{"prompt": [1]}]}')
    skipped = kit("replay", "--bisect", "one.json", report=None)
    assert (skipped.code, unmet in skipped.output) == (125, True)
    result = kit("check", *ONE_ENGINE, "-k", "test_one_request", "-v")
    case = result.case("test_one_request")
    assert unmet in result.output.partition("starting")[0]
    assert unmet in case["message"].splitlines()[0]
    assert (result.code, case["diagnosis"]["area"]) == (1, "interface")
    assert result.report["versions"]["vllm-spyre"].startswith("1.8.0+g")


def test_a_known_failure_of_another_plugin_is_named_and_stays_red(tiny):
    shipped = files.shipped("known_failures").content.known_failures
    others = [known for known in shipped if known.id == "classify-has-a-row-too-many"]
    crash = Crash(kind="crash", cause="pooled_data should be a 1-D probability vector")
    crashed = honest.transcript(tiny).but(crash=crash)
    verdict = honest.verdict(tiny, crashed, failures_of_other_versions=others)
    assert verdict.outcome == "failed"
    assert "It looks like classify-has-a-row-too-many" in verdict.message
    assert "carried_failures" not in verdict.message
