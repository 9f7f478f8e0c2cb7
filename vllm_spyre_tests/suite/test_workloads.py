"""Random workloads from fixed seeds, and the user's own prompts and scenarios."""

import contextlib
import math

import pytest

from vllm_spyre_tests import Request, assert_matches_reference

LONGEST_ANSWER = 20


@pytest.mark.parametrize("seed", range(6))
def test_random_workload(engine, seed):
    engine.verify(engine.random_workload(seed))


def _room(engine, prompt_length):
    """A running server tells its context and no more, so a prompt counts in whole blocks."""
    if engine.external and engine.facts.context:
        block = engine.shapes.block
        return engine.facts.context - math.ceil(prompt_length / block) * block
    return engine.room(prompt_length)


def _encoded(prompts, text):
    """A conversation that has no chat template to suit it, as one that starts with an answer, is joined."""
    if prompts.has_chat_template and hasattr(text, "messages"):
        with contextlib.suppress(ValueError):
            return prompts.chat(text.messages)
    return prompts.encode(text)


@pytest.mark.vllm_prompts
def test_own_prompts(engine, prompts, own_prompts):
    requests, too_long = [], []
    for text in own_prompts:
        prompt = _encoded(prompts, text)
        if (room := _room(engine, len(prompt))) < 1:
            too_long.append(f"the prompt {text[:40]!r}... is too long, with {len(prompt)} tokens")
        else:
            requests.append(Request(prompt, max_tokens=min(LONGEST_ANSWER, room), ignore_eos=False))
    if requests:
        assert_matches_reference(engine.run(requests))
    if too_long:
        engine.inconclusive("; ".join(too_long))


@pytest.mark.vllm_scenarios
def test_scenario(engine, scenario):
    engine.verify(scenario.requests)
