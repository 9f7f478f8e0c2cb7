"""Random workloads from fixed seeds, and the user's own prompts and scenarios."""

import math

import pytest

from vllm_spyre_tests import Capability, Request, assert_matches_reference
from vllm_spyre_tests._pytest import own_inputs
from vllm_spyre_tests._runs.planning import PROMPT_ANSWER
from vllm_spyre_tests.suite._inputs import need_room


def pytest_generate_tests(metafunc):
    own_inputs.parametrize(metafunc)


@pytest.mark.parametrize("seed", range(6))
def test_random_workload(engine, seed):
    assert_matches_reference(engine.run(engine.random_workload(seed)))


def _room(engine, prompt_length):
    """A running server tells its context and no more, so a prompt counts in whole blocks."""
    if engine.external and engine.facts.context:
        block = engine.shapes.block
        return engine.facts.context - math.ceil(prompt_length / block) * block
    return engine.room(prompt_length)


def test_own_prompts(engine, prompts, own_prompts):
    requests = []
    for text in own_prompts:
        prompt = prompts.encode(text)
        if (room := _room(engine, len(prompt))) < 1:
            pytest.fail(f"{text[:40]!r}... has {len(prompt)} tokens, more than the model takes")
        requests.append(Request(prompt, max_tokens=min(PROMPT_ANSWER, room), ignore_eos=False))
    assert_matches_reference(engine.run(requests))


def test_scenario(engine, prompts, scenario):
    """A file that was not made for this model and mode runs only if its requests fit."""
    target, size = engine._target, prompts.vocabulary_size
    if any(r.constraint for r in scenario.requests) and not engine.has(
        Capability.STRUCTURED_OUTPUT
    ):
        pytest.skip("the scenario has structured output, which this backend lacks")
    if (scenario.model, scenario.mode) != (target.model.id, target.setup.mode):
        for request in (request for request in scenario.requests if not request.refused):
            need_room(engine, len(request.prompt), request.max_tokens)
            if max([*request.prompt, *request.logit_bias, *request.allowed_token_ids]) >= size:
                pytest.skip("the scenario has ids that this model lacks")
    assert_matches_reference(engine.run(scenario.requests))
