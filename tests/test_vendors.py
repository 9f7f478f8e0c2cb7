"""A vendor's first run, on the platforms in `vendors/`. They need the stack vllm-current."""

import json

import pytest

from tests.kit import ROOT
from tests.manual import assert_shown
from vllm_spyre_tests import installed_version

pytestmark = pytest.mark.skipif(
    installed_version("vllm") != "0.32.0", reason="run it with stacks/run vllm-current"
)
PLATFORMS = ["HalfOnly", "ListsTooMuch", "NoSeeds"]
ONE_MODEL = ("--model", "tiny-llama", "-m", "basic")


@pytest.fixture
def on(kit, monkeypatch):
    monkeypatch.delenv("VLLM_TARGET_DEVICE", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/vendors"), prepend=":")
    return lambda platform, *arguments, **env: kit(*arguments, ACME_PLATFORM=platform, **env)


def support(result):
    (matrix,) = json.loads((result.folder / "support.json").read_text())["matrices"]
    assert matrix["plugin"] == "acme 1.0"
    tables = (matrix[name].items() for name in ("features", "architectures"))
    return {name: cell["state"] for table in tables for name, cell in table}


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_healthy_platform_is_green_with_no_configuration(on, platform):
    result = on(platform, "check", "-m", "basic or architecture")
    assert result.code == 0
    states = support(result)
    assert {states[name] for name in ("llama", "qwen3", "quantized", "mistral3")} == {"works"}
    assert states["mixtral"] == ("refused" if platform == "ListsTooMuch" else "works")


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_fault_on_it_is_red(on, platform):
    result = on(platform, "check", "-m", "basic or architecture", "-x", ACME_FAULT="1")
    assert result.code == 1
    assert "[logprob]" in result.output
    assert support(result)["generation"] == "fails"


def test_doctor_shows_what_the_platform_runs(on):
    assert_shown("how-to/platform.md", 0, on("ListsTooMuch", "doctor").output)


def test_a_platform_with_three_slots_and_a_short_context_is_tested_at_those(on):
    tests = "test_natural_prompts or wide or (test_bare_start and not tp2 and bare])"
    engine = ("--model", "tiny-llama", "--mode", "prefix", "--dtype", "float32")
    result = on("ThreeSlots", "check", *engine, "-m", "e2e or startup", "-k", tests)
    assert (result.code, result.case("test_natural_prompts")["outcome"]) == (0, "passed")
    (shapes,) = [engine["shapes"] for engine in result.report["settings"].values()]
    assert (shapes["slots"], shapes["context"]) == (3, 256)


def test_the_kits_own_sizes_give_way(on):
    result = on("ListsTooMuch", "check", "--model", "tiny-llama", "--mode", "prefix", "-k", "wide")
    assert result.code == 0
    assert {engine["shapes"]["slots"] for engine in result.report["settings"].values()} == {8}


@pytest.mark.parametrize(
    ("platform", "wish", "words"),
    [
        ("ListsTooMuch", 'dtypes = ["float32"]', "dtype float32 was asked for, and bfloat16 ran"),
        ("HalfOnly", "shapes.block = 32", "block size 32 was asked for, and 64 ran"),
    ],
)
def test_the_users_wishes_do_not(on, kit, platform, wish, words):
    kit.write("vllm-spyre-tests.toml", f'[[models]]\nid = "tiny-llama"\n{wish}')
    result = on(platform, "check", *ONE_MODEL, "--mode", "prefix")
    assert result.code == 1
    assert words in result.output


def test_a_claim_that_the_run_contradicts_fails(on, kit):
    seed = ("--model", "tiny-llama", "--mode", "prefix", "-k", "taken_or_refused and float32")
    result = on("NoSeeds", "check", *seed)
    assert (result.code, support(result)["seeds"]) == (0, "refused")
    kit.write("vllm-spyre-tests.toml", 'claims.features.seeds = "works"')
    result = on("NoSeeds", "check", *seed)
    assert result.code == 1
    assert "CLAIM CONTRADICTED: on native, seeds is claimed as 'works'" in result.output
    assert on("NoSeeds", "judge", "report", report=None).code == 1


@pytest.mark.parametrize(
    ("platform", "env", "cause"),
    [
        ("NoDriver", {}, "acme:register raised OSError: libacme.so"),
        ("NoDevice", {"VLLM_TARGET_DEVICE": "cpu"}, "acme:register returned no platform"),
        ("NoSeeds", {"VLLM_TARGET_DEVICE": "cpu"}, "under VLLM_TARGET_DEVICE=cpu"),
        ("NoSeeds", {"VLLM_PLUGINS": "spyre"}, "VLLM_PLUGINS does not name 'acme'"),
    ],
)
def test_a_plugin_that_did_not_load_is_no_pass(on, platform, env, cause):
    result = on(platform, "check", *ONE_MODEL, "-v", **env)
    assert result.code == 5
    assert f"acme is installed, and did not load: {cause}" in result.output


def test_a_bug_is_no_refusal_and_a_mode_that_is_dropped_is_told(on):
    result = on("BadCache", "check", "-m", "basic", "-k", "chunked-tiny-llama-float16")
    assert result.code == 1
    assert "half_kernels" in result.output
    assert support(result)["prefix_caching"] == "ignored"


def test_a_model_that_the_user_set_up_may_not_be_refused(on, kit):
    kit.write("vllm-spyre-tests.toml", "hardware.cpu.override.tiny-mixtral.shapes.slots = 3")
    result = on("ListsTooMuch", "check", "-m", "basic", "-k", "mixtral")
    assert result.code == 1
    assert "Acme has no kernels for Mixtral" in result.output
