"""A run that did not check what it was asked to check is not green."""

import json
import shlex
from pathlib import Path

import pytest

from tests.kit import HEADER, ONE_ENGINE
from vllm_spyre_tests import Shapes

CASES = Path(__file__).with_name("cases")


def test_a_scenario_that_generates_nothing_exits_5(warm):
    result = warm("replay", CASES / "nothing-generated.json")
    assert result.code == 5
    assert "no token was checked" in result.output
    assert warm("judge", "report", report=None).code == 5


@pytest.mark.parametrize("flag", ["--setup-only", "--setup-plan"])
def test_setting_up_checks_nothing(warm, flag):
    result = warm("check", *ONE_ENGINE, "-m", "basic", flag)
    assert (result.code, result.report["complete"]) == (5, False)
    assert f"{flag} runs no test" in result.output


def test_a_named_backend_or_file_that_was_not_checked_exits_5(warm):
    prompts = warm.write("prompts.txt", "One")
    scenario = warm.write("mine.json", '{"format": 1, "requests": [{"prompt": [1]}]}')
    asked = ("--backend", "eager,sendnn", "--prompts", prompts, "--scenario", scenario)
    result = warm("check", *ONE_ENGINE, "-m", "basic", *asked, AIU_WORLD_SIZE="0")
    assert (result.code, result.report["summary"]["passed"]) == (5, 1)
    for cause in ("--backend sendnn cannot run", f"--prompts {prompts}", f"--scenario {scenario}"):
        assert f"Not checked: {cause}" in result.output


_ONE_BACKEND_SKIPS = """
@pytest.fixture(autouse=True)
def only_eager(request):
    if "eager" not in request.node.name:
        pytest.skip("not today")

def test_it(engine):
    engine.run([Request([1, 2])])

def test_without_a_reason(engine):
    engine.run([Request([1, 2])])
    engine.inconclusive("")
"""


def test_a_named_backend_whose_tests_all_skip_exits_5(warm):
    tests = warm.write("test_it.py", HEADER + _ONE_BACKEND_SKIPS)
    result = warm("check", *ONE_ENGINE, "--backend", "eager,inductor", tests, "-n0")
    summary = result.report["summary"]
    assert (result.code, summary["passed"], summary["inconclusive"]) == (5, 1, 1)
    assert "Not checked: --backend inductor" in result.output


@pytest.mark.long
def test_a_named_backend_whose_tests_are_deselected_exits_5(warm):
    result = warm("check", *ONE_ENGINE, "--backend", "eager,inductor", "-k", "test_basic and eager")
    assert (result.code, result.report["summary"]["passed"]) == (5, 1)
    assert "Not checked: --backend inductor" in result.output


def test_a_named_model_whose_tests_all_skip_exits_5(warm):
    result = warm("check", *ONE_ENGINE, "--model", "tiny-mixtral", "-m", "basic", "-n0")
    assert (result.code, result.report["summary"]["passed"]) == (5, 1)
    assert "Not checked: --model tiny-mixtral" in result.output


_ENDS_IN_A_SKIP = """
from vllm_spyre_tests import Capability, requires

def test_sound(engine):
    engine.run([Request([1, 2])])

@requires(Capability.ENCODER_DECODER)
def test_skipped(engine):
    engine.run([Request([1, 2])])
"""


def test_every_slot_is_probed_though_the_last_test_skips(warm):
    result = warm("check", *ONE_ENGINE, warm.write("test_it.py", HEADER + _ENDS_IN_A_SKIP))
    assert [*result.outcomes.values()] == ["passed", "skipped"]
    case = json.loads(next(result.folder.glob("transcripts/*test_sound*")).read_text())
    assert len(case["transcripts"][-1]["requests"]) == Shapes().slots


@pytest.mark.long
def test_a_rerun_command_names_only_the_file_of_its_own_test(warm):
    scenario = '{"format": 1, "requests": [{"prompt": [1]}]}'
    asked = ["--prompts", warm.write("prompts.txt", "One")]
    for folder in ("a", "b"):
        asked += ["--scenario", warm.write(f"{folder}/same.json", scenario)]
    warm.write("vllm-spyre-tests.toml", "hardware.cpu.tolerance.logprob = 1e-30")
    failed = warm("check", *ONE_ENGINE, "-k", "test_basic or scenario", *asked).report["cases"]
    reruns = [shlex.split(case["message"].rpartition("rerun: ")[2]) for case in failed]
    assert not {"--prompts", "--scenario"} & set(reruns[0])
    assert str(warm.folder / "b" / "same.json") in reruns[2]
    warm.write("vllm-spyre-tests.toml", "")
    result = warm(*reruns[2][1:])
    assert (result.code, len(result.outcomes)) == (0, 1)


_ENDS_EARLY = """
def test_first(engine):
    engine.run([Request([1, 2])])

def test_second(engine):
    pytest.exit("all is well", returncode=0)
"""


def test_a_run_that_ends_early_with_status_0_is_not_complete(warm):
    result = warm("check", *ONE_ENGINE, warm.write("test_it.py", HEADER + _ENDS_EARLY))
    assert (result.code, result.report["complete"]) == (2, False)
    assert result.report["left"] == result.manifest["planned"][1:]


_SIGNALLED_TWICE = """
import os, signal, time

def test_first(engine):
    engine.run([Request([1, 2])])

def test_second(engine):
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)
"""
_SECOND_SIGNAL = """
import os, signal

def pytest_keyboard_interrupt():
    os.kill(os.getpid(), signal.SIGTERM)
"""


def test_a_run_that_is_signalled_twice_is_not_complete(warm):
    """The second signal comes before pytest has noted the first, as it can with `timeout`."""
    warm.write("conftest.py", _SECOND_SIGNAL)
    test = warm.write("test_it.py", HEADER + _SIGNALLED_TWICE)
    result = warm("check", *ONE_ENGINE, "--record-only", test)
    assert (result.code, result.report["complete"]) == (2, False)
    assert warm("judge", "report", report=None).code == 2


_DROPS_A_TEST = """
import pytest

@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    return True if "second" in item.name else None
"""


def test_a_case_that_a_worker_never_reports_is_missed(warm):
    warm.write("conftest.py", _DROPS_A_TEST)
    result = warm("check", *ONE_ENGINE, warm.write("test_it.py", HEADER + _ENDS_EARLY), "-n1")
    assert (result.code, result.report["complete"], len(result.report["left"])) == (2, False, 1)
