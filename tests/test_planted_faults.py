"""A fault planted in a copy of the real plugin is caught, explained, found and shrunk."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

from faultbank.__main__ import _is_enough
from faultbank.bench import Catch, Setting
from faultbank.planting import Patch, bank, copy_plugin, planted
from tests.kit import ONE_ENGINE, Result, wait_for
from tests.manual import assert_shown

FAULTS = bank()
_DEV = "1.10.1.dev3+gabc"
_MASK = "self.allowed_token_ids_mask[req_index][sampling_params.allowed_token_ids] = "
_MENDED_MASK = FAULTS["top-k"].but(
    edits=[(f"{_MASK}True", f"self.allowed_token_ids_mask[req_index] = True; {_MASK}False")]
)


def test_every_fault_of_the_bank_still_applies(plugin):
    assert len(FAULTS) >= 20
    for fault in (fault for fault in FAULTS.values() if fault.plugin == "vllm-spyre"):
        source = Path(find_spec(fault.library).origin).parent if fault.library else plugin
        original = (source / fault.file).read_text()
        with planted(fault, plugin):
            changed = (plugin.with_name(fault.library or plugin.name) / fault.file).read_text()
            assert changed != original
            compile(changed, fault.file, "exec")


def test_a_position_off_by_one_is_pinned_to_the_first_decoded_token(run, plugin):
    with planted(FAULTS["decode-position"], plugin):
        result = run("check", *ONE_ENGINE, "-m", "basic", "--diagnose")
    assert (result.code, result.report["versions"]["plugin_path"]) == (1, str(plugin))
    message = result.report["cases"][0]["message"]
    assert message.startswith("[logprob] request 0, token 1:")
    for part in (
        "engine token:",
        "reference token:",
        "model arithmetic",
        "in decode",
        "wrong even with no other request",
    ):
        assert part in message
    start_up = "Initializing a V1 LLM engine"
    assert start_up in min(result.folder.glob("engine-logs/*")).read_text()
    assert start_up not in result.output, "the start-up log says nothing about wrong tokens"


@pytest.mark.long
@pytest.mark.parametrize(
    ("test", "conclusion"),
    [
        ("bad_words-alone", "wrong only after an earlier request"),
        ("bad_phrase-churn", "wrong only in this batch"),
    ],
)
def test_diagnose_tells_what_a_failure_depends_on(run, test, conclusion):
    output = run("check", *ONE_ENGINE, "-k", test, "--runxfail", "--diagnose").output
    assert conclusion in output
    assert re.search(r"its smallest case has \d request.* with .*bad_words=", output)
    if "churn" in test:
        assert_shown("how-to/failure.md", 0, output)


def test_a_new_fault_beside_a_known_one_is_looked_into(run, plugin):
    with planted(FAULTS["min-p-of-one"], plugin):
        case = run("check", *ONE_ENGINE, "-k", "test_crossed and min_p").case("min_p")
    assert (case["findings"], case["diagnosis"]["area"]) == (["token"], "sampler")
    assert "on a fresh engine: wrong even with no other request" in case["message"]


@pytest.mark.long
def test_a_failure_outlives_an_interrupted_diagnosis(run):
    selection = ("-k", "bad_phrase-churn or test_clean_shutdown", "--runxfail", "--diagnose", "-n0")
    process = run.start("check", *ONE_ENGINE, *selection, "--report", "report")
    wait_for(lambda: "looking into" in run.output())
    time.sleep(0.5)
    process.terminate()
    result = Result(process.wait(60), run.output(), run.folder / "report")
    assert (result.code, result.case("bad_phrase")["outcome"]) == (2, "failed")
    assert "the experiments were interrupted" in result.output
    (scenario,) = run.folder.glob("report/repro/*.json")
    assert "own_" not in run("replay", scenario, report="again").output


@pytest.mark.long
def test_fixing_a_known_failure_tells_the_line_to_add(run, plugin):
    selection = ("check", *ONE_ENGINE, "-k", "allowed_token_ids")
    with planted(_MENDED_MASK, plugin):
        result = run(*selection)
        assert result.code == 1
        run.write("vllm-spyre-tests.toml", result.report["cases"][0]["message"].splitlines()[-1])
        assert [*run(*selection).outcomes.values()] == ["passed"] * 5


@pytest.mark.long
def test_the_fuzzer_finds_shrinks_and_saves(run, plugin):
    def script():
        (path,) = run.folder.glob("found/repro/*.py")
        assert "import vllm_spyre_tests" not in path.read_text()
        env = os.environ | run.env
        return subprocess.run([sys.executable, path], env=env, capture_output=True, text=True)

    with planted(FAULTS["decode-position"], plugin):
        assert run("fuzz", *ONE_ENGINE, "--seed", "1", report="found").code == 1
        (path,) = run.folder.glob("found/repro/*.json")
        (request,) = json.loads(path.read_text())["requests"]
        assert request["max_tokens"] == 2
        assert len(request["prompt"]) <= 2
        assert run("replay", path).code == 1
        assert "FAULT: request 0, token 1" in script().stderr
    assert run("replay", path).code == 0


@pytest.mark.parametrize(
    ("name", "requests", "enough"),
    [
        ("top-k", 3, True),
        ("top-k", 4, False),
        ("slot-left-empty", 4, True),
        ("slot-left-empty", 5, False),
    ],
)
def test_a_finding_has_three_requests_unless_its_fault_needs_more(name, requests, enough):
    catch = Catch(FAULTS[name], caught_by="the fuzzer", diagnosis="cannot tell", requests=requests)
    assert _is_enough([catch], Setting("vllm-spyre"), fuzzing=True) == enough


def test_watch_runs_the_edit(run, plugin):
    process = run.start("check", *ONE_ENGINE, "-m", "basic", "--watch")
    wait_for(lambda: "exit code 0" in run.output())
    with planted(FAULTS["decode-position"], plugin):
        wait_for(lambda: "exit code 1" in run.output())
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 1


@pytest.mark.long
def test_watch_runs_an_edit_to_a_library_under_the_plugin(kit):
    library = copy_plugin(kit.folder / "copy", "fms")
    scaled = Patch(
        id="scaled", file="modules/layernorm.py", edits=[("return x\n", "return x * 1.1\n")]
    )
    kit.start("check", *ONE_ENGINE, "-m", "basic", "--watch", PYTHONPATH=str(library.parent))
    wait_for(lambda: "exit code 0" in kit.output())
    with planted(scaled, library):
        wait_for(lambda: kit.output().count("exit code") == 2)
    assert ("changed: layernorm.py" in kit.output(), "exit code 1" in kit.output()) == (True, True)


@pytest.mark.long
def test_watch_recovers_from_a_file_that_failed_on_import(kit):
    plugin = copy_plugin(kit.folder / "copy")
    typo = FAULTS["server-room"].but(edits=[("class SpyrePlatform", "clas SpyrePlatform")])
    with planted(typo, plugin):
        kit.start("check", *ONE_ENGINE, "-m", "basic", "--watch", PYTHONPATH=str(plugin.parent))
        wait_for(lambda: "exit code" in kit.output())
        assert "SyntaxError" in kit.output()
    wait_for(lambda: kit.output().count("exit code") == 2)
    assert "imported again" in kit.output()
    assert "exit code 0" in kit.output()


@pytest.fixture
def as_version(plugin):
    def named(version):
        patch = Patch(id="version", file="_version.py", edits=[("'1.10.0'", repr(version))])
        patches.enter_context(planted(patch, plugin))
        return "check", *ONE_ENGINE, "-k", "allowed_token_ids-alone"

    with contextlib.ExitStack() as patches:
        yield named


@pytest.mark.long
def test_on_a_development_build_a_fix_is_red_until_its_entry_is_retired(run, plugin, as_version):
    selection = as_version(_DEV)
    result = run(*selection)
    assert (result.code, [*result.outcomes.values()]) == (0, ["known_failure"])
    assert f"vllm-spyre==1.10.0 are carried on to {_DEV}" in result.output
    line = 'retired_failures = ["allowed-token-ids"]'
    with planted(_MENDED_MASK, plugin):
        result = run(*selection)
        assert (result.code, line in result.output) == (1, True)
        run.write("vllm-spyre-tests.toml", line)
        assert run(*selection).code == 0
    assert run(*selection).code == 1


def test_in_a_later_release_a_fault_that_was_known_is_red(run, as_version):
    selection = as_version("1.11.0")
    result, line = run(*selection), 'carried_failures = ["allowed-token-ids"]'
    assert (result.code, line in result.output) == (1, True)
    run.write("vllm-spyre-tests.toml", line)
    assert [*run(*selection).outcomes.values()] == ["known_failure"]


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_failure_outlasts_an_interrupt_while_a_worker_looks_into_it(run, plugin, number):
    with planted(FAULTS["mask-leak"], plugin):
        options = ("-m", "basic", "-n2", "--diagnose", "--report", "report")
        process = run.start("check", *ONE_ENGINE, *options)
        wait_for(lambda: "looking into" in run.output())
        os.killpg(process.pid, number)
        assert process.wait(60) == 2
    assert "1 failed" in run.output()
    assert "[logprob]" in run.output()
    assert run("judge", "report", report=None).code == 1
