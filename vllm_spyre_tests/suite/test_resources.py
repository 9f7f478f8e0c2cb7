"""An engine's memory and processor time are judged against its own earlier rounds of the same work,
with no stored figures.
"""

import pytest

from vllm_spyre_tests import Image, Request
from vllm_spyre_tests.suite._inputs import SHORT

pytestmark = pytest.mark.resources
on_the_managed_engine = pytest.mark.vllm_engine(managed=True)
"""These tests share the engine of `test_control.py`, which has the profiler and sleep mode on."""
_ROUNDS = 7


def verify_memory_over_rounds(engine, requests):
    """Run the requests once in each round (a `phase`), and fail if memory keeps growing."""
    engine.verify(r.but(measure="memory", phase=n) for n in range(_ROUNDS) for r in requests)


@on_the_managed_engine
@pytest.mark.vllm_order("first")
def test_no_step_does_late_work(engine, prompts):
    """No step takes far more processor time ("work") than in the other round, as it would if it
    compiled something late.

    One request arrives in each step, so the batch grows, and the prompts have several lengths. Each
    round has new prompts, so the prefix cache saves no work.
    """
    block, longest = engine.shapes.block, engine.longest_prompt(8)
    lengths = [min(n, longest) for n in (SHORT, block + 1, 2 * engine.shapes.chunk + 3, 5)]
    kinds = [{}, {"logprobs": None}, {"temperature": 1.0, "top_k": 5}, {"repetition_penalty": 1.2}]
    engine.verify(
        Request(
            prompts.of_length(lengths[n % 4]),
            arrives_at=n,
            measure="work",
            phase=phase,
            **kinds[n % 4],
        )
        for phase in range(2)
        for n in range(min(engine.slots, 32) + 1)
    )


@on_the_managed_engine
def test_memory_levels_off(engine, prompts):
    """No request fills a KV cache block, since the prefix cache rightly grows by each full one."""
    kinds = [
        {},
        {"logprobs": None},
        {"temperature": 1.0, "seed": 1},
        {"repetition_penalty": 1.2},
        {"aborted_at": 2, "max_tokens": 9},
    ]
    verify_memory_over_rounds(
        engine, [Request(prompts.of_length(4), **{"max_tokens": 3, **kind}) for kind in kinds * 2]
    )


@pytest.mark.multimodal
def test_memory_levels_off_with_images(engine, prompts):
    requests = []
    for seed in (1, 2):
        images = [Image(seed=seed, width=32, height=32)]
        messages = prompts.filled("...<image>", images, engine.shapes.chunk)
        prompt = prompts.chat(messages, images)
        requests.append(Request(prompt, messages=messages, images=images, max_tokens=2))
    verify_memory_over_rounds(engine, requests)
