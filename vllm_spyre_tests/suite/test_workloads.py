"""Random workloads from fixed seeds, and the user's own prompts and scenarios."""

import math

import pytest

from vllm_spyre_tests import Request, assert_matches_reference

LONGEST_ANSWER = 20


@pytest.mark.parametrize("seed", range(6))
def test_random_workload(engine, seed):
    assert_matches_reference(engine.run(engine.random_workload(seed)))


def _room(engine, prompt_length):
    """A running server tells its context and no more, so a prompt counts in whole blocks."""
    if engine.external and engine.facts.context:
        block = engine.shapes.block
        return engine.facts.context - math.ceil(prompt_length / block) * block
    return engine.room(prompt_length)


@pytest.mark.vllm_prompts
def test_own_prompts(engine, prompts, own_prompts):
    requests = []
    for text in own_prompts:
        prompt = prompts.encode(text)
        if (room := _room(engine, len(prompt))) < 1:
            pytest.fail(f"{text[:40]!r}... has {len(prompt)} tokens, more than the model takes")
        requests.append(Request(prompt, max_tokens=min(LONGEST_ANSWER, room), ignore_eos=False))
    assert_matches_reference(engine.run(requests))


@pytest.mark.vllm_scenarios
def test_scenario(engine, scenario):
    assert_matches_reference(engine.run(scenario.requests))
