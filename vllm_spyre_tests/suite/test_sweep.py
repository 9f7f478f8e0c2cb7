"""Each architecture runs one short workload, during which requests join and leave the batch.

This sweep covers the architectures that the backend claims to support, or else all in vLLM's
registry. If the kit cannot generate a small model of one, or the platform says that it has no
kernel for it, the test skips with the cause. Any other failure to start fails the test.
"""

import pytest

from vllm_spyre_tests import Image, Request
from vllm_spyre_tests.suite._inputs import SHORT


@pytest.mark.sweep
@pytest.mark.slow
def test_architecture(engine, prompts):
    """One prompt takes several prefill steps, and a late request takes an ended one's place.

    When all have ended, `phase=1` sends the long prompt again.
    """
    long = prompts.of_length(min(2 * engine.shapes.chunk + 5, engine.longest_prompt(8)))
    requests = [
        Request(prompts.of_length(SHORT), max_tokens=12),
        Request(prompts.of_length(SHORT + 9), max_tokens=3),
        Request(long, arrives_at=1),
        Request(prompts.of_length(2), max_tokens=4, arrives_at=5),
        Request(long, max_tokens=3, phase=1),
    ]
    if engine.facts.multimodal:
        images = [Image(seed=1, width=64, height=48)]
        messages = prompts.filled("...<image>", images, engine.shapes.chunk)
        prompt = prompts.chat(messages, images)
        requests.append(Request(prompt, messages=messages, images=images, phase=1))
    engine.verify(requests)
