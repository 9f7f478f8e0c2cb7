"""A start that crashes fails its tests. Only a deliberate refusal of what was asked for skips them."""

import pytest

from faultbank.planting import Patch, planted
from tests.kit import HEADER, ONE_ENGINE

_LOAD = "    def load_model(self):\n"
_OWN = """
@pytest.mark.vllm_engine(env={}, engine_args={"seed": 7}, may_refuse=["seed"])
def test_it(engine):
    engine.run([Request([1, 2])])
"""
_LORA = ("check", *ONE_ENGINE, "-k", "test_lora_is_applied_or_refused")
_ODD = ("check", *ONE_ENGINE, "-k", "test_odd_slots")


def at_start(condition, statement):
    edit = (_LOAD, f"{_LOAD}        if {condition}:\n            {statement}\n")
    return Patch(id="at-start", file="v1/worker/spyre_worker.py", edits=[edit])


@pytest.mark.long
@pytest.mark.parametrize(
    ("statement", "outcome"),
    [
        ("raise NotImplementedError('LoRA is not supported')", "skipped"),
        ("assert False, 'no adapters here'", "skipped"),
        ("raise ValueError('the shapes do not match')", "failed"),
        ("assert not self.lora_config", "failed"),
        ("int('lora')", "failed"),
        ("self.lora_config.lora_missing", "failed"),
        ("raise AttributeError('lora')", "failed"),
        ("raise NotImplementedError(int('lora'))", "failed"),
        ("__import__('enum').Enum('Kinds', 'a')('lora')", "failed"),
    ],
)
def test_only_a_deliberate_error_that_names_the_feature_skips(run, plugin, statement, outcome):
    with planted(at_start("self.lora_config", statement), plugin):
        assert [*run(*_LORA).outcomes.values()] == [outcome]


@pytest.mark.parametrize(
    ("statement", "outcome"),
    [("raise ValueError('no such seed')", "skipped"), ("int('seed')", "failed")],
)
def test_a_users_own_test_says_what_may_be_refused(run, plugin, statement, outcome):
    with planted(at_start("self.model_config.seed == 7", statement), plugin):
        result = run("check", *ONE_ENGINE, run.write("test_own.py", HEADER + _OWN))
    assert [*result.outcomes.values()] == [outcome]


@pytest.mark.long
def test_a_refusal_that_the_backend_does_not_list_fails_until_it_is_accepted(run, plugin):
    is_odd = "self.scheduler_config.max_num_seqs % 2"
    with planted(at_start(is_odd, "raise ValueError('max_num_seqs must be even')"), plugin):
        result = run(*_ODD)
        line = 'hardware.cpu.may_refuse = ["off_grid"]'
        assert (result.code, line in result.output) == (1, True)
        run.write("vllm-spyre-tests.toml", line)
        assert [*run(*_ODD).outcomes.values()] == ["skipped"]
    with planted(at_start(is_odd, "__import__('numpy').ones(3).reshape(2, -1)"), plugin):
        assert [*run(*_ODD).outcomes.values()] == ["failed"]


def test_a_request_that_is_no_longer_served_is_no_pass(warm):
    unlisted = (
        "from vllm_spyre_tests._backends import registry\nregistry.load('eager').may_refuse = ()"
    )
    warm.write("change.py", unlisted)
    result = warm("check", *ONE_ENGINE, "-k", "given_or_refused", "-p", "change", PYTHONPATH=".")
    assert (result.code, result.case("given_or_refused")["codes"]) == (1, ["refusal.unexpected"])
    assert 'may_refuse = ["prompt_logprobs"]' in result.output


@pytest.mark.long
def test_the_other_switches_are_tried_after_one_is_refused(run, plugin):
    name = "VLLM_SPYRE_CP_INTERLEAVE_STEPS"
    run.write("vllm-spyre-tests.toml", f'hardware.cpu.may_refuse = ["{name}"]')
    refusal = at_start(f"not envs_spyre.{name}", f"raise ValueError('{name} must be 1')")
    together = """
@pytest.mark.vllm_engine(switches="together")
def test_mine(engine, prompts):
    engine.verify([Request(prompts.of_length(9))])
"""
    run.write("test_mine.py", HEADER + together)
    with planted(refusal, plugin):
        result = run("check", "--model", "tiny-llama", "--mode", "prefix", "test_mine.py")
    assert [*result.outcomes.values()] == ["passed"]
    assert f"refused {name}, and ran without it" in result.output
    assert name in result.report["switches_not_turned"]
    assert "VLLM_SPYRE_MAX_LOAD_PROCESSES" not in result.report["switches_not_turned"]
