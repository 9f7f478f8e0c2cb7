"""Random workloads from fixed seeds, and the user's prompts and scenarios, match Hugging Face.

A workload or a scenario is a list of requests, each with the step at which it arrives.
"""

import math

import pytest

from vllm_spyre_tests import Request, assert_matches_reference

LONGEST_ANSWER = 20


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.vllm_order("early")
def test_random_workload(engine, seed):
    engine.verify(engine.random_workload(seed))


def _room(engine, prompt_length):
    """Return the most tokens that can follow the prompt.

    An external server, which someone else started, tells only its context (`max_model_len`). For
    such a server, the prompt counts as padded to whole KV cache blocks, as it is on Spyre.
    """
    if engine.external and engine.facts.context:
        block = engine.shapes.block
        return engine.facts.context - math.ceil(prompt_length / block) * block
    return engine.room(prompt_length)


@pytest.mark.vllm_prompts
def test_own_prompts(engine, prompts, own_prompts):
    """`own_prompts` has up to 16 of the user's prompts. If one is too long, the others are still
    checked against Hugging Face, and the test is inconclusive: it does not pass.
    """
    requests, too_long = [], []
    for text in own_prompts:
        prompt = prompts.of_text(text)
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
    """`scenario` is read from one of the user's files, such as one given with `--scenario`."""
    engine.verify(scenario.requests)
