"""Beam search gives the likeliest beams. Its steps are many short requests that share a start."""

import pytest

from vllm_spyre_tests import Request
from vllm_spyre_tests.suite._inputs import SHORT

pytestmark = pytest.mark.sampling
_TOKENS = 5


@pytest.fixture
def requests(engine, prompts):
    """Make two searches side by side, and a wider one whose beams cross the edge of a block."""
    edge = min(engine.shapes.block - 2, engine.longest_prompt() - _TOKENS)
    rows = [(SHORT, 2, 0), (SHORT + 3, 2, 0), (edge, 5, 1)]
    return [
        Request(prompts.of_length(length), beam_search=True, n=n, max_tokens=_TOKENS, phase=phase)
        for length, n, phase in rows
    ]


def test_beam_search(engine, requests):
    engine.verify(requests)


@pytest.mark.server
def test_beam_search_over_http(engine, requests):
    engine.verify(requests)
