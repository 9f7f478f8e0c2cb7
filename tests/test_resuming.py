"""The order of the tests, `--budget` and `--resume`."""

import importlib.util
import itertools
import shutil
from pathlib import Path

import pytest

from tests.kit import HEADER, ONE_ENGINE
from vllm_spyre_tests._models import locate

TWO_ENGINES = ("--model", "tiny-llama", "--mode", "static,continuous")
NO_TIME = ("--budget", "0.00001")


def collected(kit, *arguments):
    lines = kit("check", "--co", *arguments, report=None).output.splitlines()
    return [line.partition("::")[2] for line in lines if "::" in line]


def test_known_failures_come_last_on_their_engine(kit):
    tests = collected(kit, *TWO_ENGINES, "-k", "allowed_token_ids-alone or random_workload")
    assert ["allowed_token_ids" in test for test in tests] == ([False] * 6 + [True]) * 2


def test_a_default_run_begins_with_the_likely_catchers_of_each_main_engine(kit):
    tests = collected(kit)
    early = " ".join(tests[: len(tests) // 8])
    for engine in ("prefix-tiny-llama]", "continuous-tiny-llama]", "static-tiny-llama]", "MiniLM"):
        assert engine in early
    assert "tiny-llama-server" in early
    assert "SmolLM2" in early
    assert "test_setting[" not in early
    assert len(set(tests)) == len(tests)


def test_a_budget_puts_basic_on_each_engine_before_breadth(kit):
    selection = ("-m", "not server and not multi", "-k", "not test_combination")
    tests = collected(kit, *TWO_ENGINES, *selection, "--budget", "1")
    assert all("natural_prompts" in test for test in tests[:2])
    turns = [mode for mode, _ in itertools.groupby(test.split("-")[1] for test in tests)]
    assert turns == ["continuous", "static", "continuous"]


@pytest.mark.long
@pytest.mark.parametrize("how", ["-n0", "-n1"])
def test_a_budget_lists_what_it_left_and_can_be_resumed(warm, how):
    selection = ("check", *ONE_ENGINE, "-k", "test_basic or one_request", how)
    part = warm(*selection, *NO_TIME)
    assert (part.code, part.report["complete"]) == (0, False)
    assert "1 test(s) left: test_one_request[" in part.output
    assert "not a whole run" in (part.folder / "report.html").read_text()
    assert warm("judge", "report", report=None).code == 2
    whole = warm(*selection, "--resume")
    assert (whole.code, whole.report["complete"], whole.report["left"]) == (0, True, [])
    assert [*whole.outcomes.values()] == ["passed", "passed"]
    again = warm(*selection, "--resume", "-v")
    assert (again.code, again.report["summary"]["passed"]) == (0, 2)
    assert "starting" not in again.output


_KILLED = """
import os, pathlib, signal

def test_it(engine, request):
    with open("ran.txt", "a") as log:
        print(request.node.name, file=log)
    engine.run([Request([1, 2])])
    if "continuous" in request.node.name and os.environ.get("DIE"):
        os.kill(os.getpid(), signal.SIGKILL)
    assert "continuous" in request.node.name, "the first one fails"
"""


@pytest.mark.long
def test_a_killed_run_that_is_resumed_gives_the_report_of_an_unbroken_one(warm):
    command = ("check", *TWO_ENGINES, warm.write("test_it.py", HEADER + _KILLED), "-n0")
    unbroken = warm(*command, report="unbroken")
    assert warm(*command, DIE="1").code == -9
    warm.write("ran.txt", "")
    resumed = warm(*command, "--resume", "-v")
    assert (resumed.code, resumed.report) == (1, unbroken.report)
    assert resumed.manifest == unbroken.manifest
    assert (warm.folder / "ran.txt").read_text() == "test_it[eager-continuous-tiny-llama]\n"
    assert "starting eager-static" not in resumed.output
    assert "the first one fails" in resumed.output


def test_a_file_that_was_checked_before_counts_after_resume(warm):
    prompts = warm.write("prompts.txt", "One")
    command = ("check", *ONE_ENGINE, "--prompts", prompts, "-k", "own_prompts or one_request")
    assert warm(*command, *NO_TIME).code == 0
    assert warm(*command, "--resume").code == 0


def test_resume_refuses_another_plugin_other_weights_and_other_settings(warm):
    """The tests only skip, since no engine is needed to tell."""
    installed = Path(importlib.util.find_spec("vllm_spyre").origin).parent
    plugin = shutil.copytree(installed, warm.folder / "copy" / "vllm_spyre")
    model = shutil.copytree(locate.on_disk("tiny-llama", None, None), warm.folder / "model")
    warm.env["PYTHONPATH"] = str(plugin.parent)
    tests = "def test_a(engine): pytest.skip()\ndef test_b(engine): pytest.skip()"
    command = ("check", "--model", model, "--mode", "static", warm.write("t.py", HEADER + tests))
    before = warm(*command, *NO_TIME).manifest

    def refusal(*extra):
        result = warm(*command, "--resume", *extra)
        assert (result.code, result.manifest) == (4, before)
        return result.output

    assert "the selection of tests differ" in refusal("-k", "test_a")
    warm.write("vllm-spyre-tests.toml", "hardware.cpu.shapes.slots = 2")
    for path in (plugin / "platform.py", model / "config.json"):
        path.write_text(path.read_text() + "\n")
    output = refusal()
    for changed in ("the settings of", "the weights of", "the files of the plugin"):
        assert changed in output
