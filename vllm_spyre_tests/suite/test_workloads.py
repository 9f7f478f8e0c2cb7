"""Random workloads from fixed seeds, and the user's own prompts and scenarios."""

import pytest

from vllm_spyre_tests import Request, assert_matches_reference
from vllm_spyre_tests._fuzz.workloads import Workloads
from vllm_spyre_tests._pytest import own_inputs


def pytest_generate_tests(metafunc):
    own_inputs.parametrize(metafunc)


@pytest.mark.parametrize("seed", range(6))
def test_random_workload(engine, seed):
    assert_matches_reference(engine.run(Workloads(engine, seed, unseeded=False).next()))


def test_own_prompts(engine, prompts, own_prompts):
    requests = []
    for text in own_prompts:
        prompt = prompts.encode(text)
        if (room := engine.room(len(prompt))) < 1:
            pytest.fail(
                f"{text[:40]!r}... has {len(prompt)} tokens. Give the model larger `shapes`"
            )
        requests.append(Request(prompt, max_tokens=min(20, room), ignore_eos=False))
    assert_matches_reference(engine.run(requests))


def test_scenario(engine, scenario):
    assert_matches_reference(engine.run(scenario.requests))
