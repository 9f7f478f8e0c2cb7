"""Natural prompts give Hugging Face's tokens, logprobs and text."""

import pytest

from vllm_spyre_tests import Request
from vllm_spyre_tests.suite._inputs import NATURAL


@pytest.mark.basic
@pytest.mark.architecture
@pytest.mark.vllm_order("early")
def test_natural_prompts(engine, prompts):
    encoded = [prompts.encode(text) for text in NATURAL]
    # `room` is the most tokens that can follow a prompt of that length.
    engine.verify(Request(p, max_tokens=min(20, engine.room(len(p)))) for p in encoded)
