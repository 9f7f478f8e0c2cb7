"""Beam search gives the likeliest beams.

vLLM runs each step of a search as one-token requests, one for each beam, which share a prefix.
"""

import pytest

from vllm_spyre_tests import Request
from vllm_spyre_tests.suite._inputs import SHORT

pytestmark = pytest.mark.sampling
_TOKENS = 5


@pytest.fixture
def requests(engine, prompts):
    """Make two searches side by side, then a wider one whose beams cross into a new KV cache block.

    `n` is the number of beams, and phase 1 starts when the searches of phase 0 have ended.
    """
    near_block_end = min(engine.shapes.block - 2, engine.longest_prompt() - _TOKENS)
    rows = [(SHORT, 2, 0), (SHORT + 3, 2, 0), (near_block_end, 5, 1)]
    return [
        Request(prompts.of_length(length), beam_search=True, n=n, max_tokens=_TOKENS, phase=phase)
        for length, n, phase in rows
    ]


def test_beam_search(engine, requests):
    """`verify` runs the searches, and checks the beams' order and their logprobs."""
    engine.verify(requests)


@pytest.mark.server
def test_beam_search_over_http(engine, requests):
    engine.verify(requests)
