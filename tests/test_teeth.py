"""A fault planted in a copy of the real plugin is caught, explained, found and shrunk."""

import json
import os
import signal
import subprocess
import sys

import pytest

from faultbank.planting import bank, copy_plugin, planted
from tests.kit import ONE_ENGINE, Kit, wait_for
from vllm_spyre_tests._backends import registry
from vllm_spyre_tests._runs.services import Services

FAULTS = bank()


@pytest.fixture(scope="module")
def scratch(tmp_path_factory, services):
    plugin = copy_plugin(tmp_path_factory.mktemp("plugin"))
    services.reference().close()
    own = Services(workers=2, lent={"reference": services.addresses["reference"]})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(plugin.parent))
        own.launcher(registry.load("eager"))
    yield plugin, own.addresses
    own.close()


@pytest.fixture
def plugin(scratch):
    return scratch[0]


@pytest.fixture
def run(tmp_path, scratch):
    with Kit(tmp_path, scratch[1]) as runner:
        runner.env["PYTHONPATH"] = str(scratch[0].parent)
        yield runner


def test_every_fault_of_the_bank_still_applies(plugin):
    assert len(FAULTS) >= 20
    for fault in (fault for fault in FAULTS.values() if fault.plugin == "vllm-spyre"):
        original = (plugin / fault.file).read_text()
        with planted(fault, plugin):
            changed = (plugin / fault.file).read_text()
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
        "wrong alone",
    ):
        assert part in message
    assert "vLLM log" in result.output


@pytest.mark.parametrize(
    ("test", "conclusion"),
    [
        ("bad_words-alone", "wrong only after an earlier request"),
        ("bad_phrase-churn", "wrong only in this batch"),
    ],
)
def test_diagnose_tells_what_a_failure_depends_on(run, test, conclusion):
    assert conclusion in run("check", *ONE_ENGINE, "-k", test, "--runxfail", "--diagnose").output


def test_fixing_a_known_failure_tells_the_line_to_add(run, plugin):
    old = "self.allowed_token_ids_mask[req_index][sampling_params.allowed_token_ids] = True"
    new = "self.allowed_token_ids_mask[req_index] = True; " + old.replace("True", "False")
    selection = ("check", *ONE_ENGINE, "-k", "allowed_token_ids")
    with planted(FAULTS["top-k"].but(edits=[(old, new)]), plugin):
        result = run(*selection)
        assert result.code == 1
        run.write("vllm-spyre-tests.toml", result.report["cases"][0]["message"].splitlines()[-1])
        assert [*run(*selection).outcomes.values()] == ["passed"] * 5


def test_the_fuzzer_finds_shrinks_and_saves(run, plugin):
    def script():
        (path,) = run.folder.glob("found/findings/*.py")
        assert "import vllm_spyre_tests" not in path.read_text()
        env = os.environ | run.env
        return subprocess.run([sys.executable, path], env=env, capture_output=True, text=True)

    with planted(FAULTS["decode-position"], plugin):
        assert run("fuzz", *ONE_ENGINE, "--seed", "1", report="found").code == 1
        (path,) = run.folder.glob("found/findings/*.json")
        (request,) = json.loads(path.read_text())["requests"]
        assert request["max_tokens"] == 2
        assert len(request["prompt"]) <= 2
        assert run("replay", path).code == 1
        assert "FAULT: request 0, token 1" in script().stderr
    assert run("replay", path).code == 0


def test_watch_runs_the_edit(run, plugin):
    process = run.start("check", *ONE_ENGINE, "-m", "basic", "--watch")
    wait_for(lambda: "exit code 0" in run.output())
    with planted(FAULTS["decode-position"], plugin):
        wait_for(lambda: "exit code 1" in run.output())
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == 1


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
