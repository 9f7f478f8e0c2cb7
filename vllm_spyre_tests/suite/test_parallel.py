"""Sharding a model over several workers, by tensor parallelism, changes no output."""

import pytest

from vllm_spyre_tests import Request
from vllm_spyre_tests.suite._inputs import NATURAL, SHORT

pytestmark = pytest.mark.multi


@pytest.mark.architecture
def test_sharded_natural_prompts(engine, prompts):
    engine.verify(Request(prompts.encode(t), max_tokens=12) for t in NATURAL)


@pytest.mark.architecture
def test_sharded_batch_changes(engine, prompts):
    """Every rank must see the same arrivals, aborts and cache hits. Times are in engine steps."""
    longest = engine.longest_prompt(max_tokens=engine.shapes.block // 4)
    long = prompts.of_length(longest * 3 // 4)
    engine.verify(
        [
            Request(long),
            Request(prompts.of_length(SHORT), max_tokens=12, arrives_at=1),
            Request(prompts.of_length(SHORT), max_tokens=16, arrives_at=2, aborted_at=12),
            Request(long, max_tokens=4, phase=1),  # it is sent when the others have ended
        ]
    )


@pytest.mark.sampling
def test_sharded_sampling(engine, prompts):
    """Ranks that drew different tokens would go on from different histories."""
    seeds = (None, None, 3, None, None)
    engine.verify(
        Request(prompts.of_length(SHORT), temperature=1.2, seed=seed, phase=n // 3)
        for n, seed in enumerate(seeds)
    )


@pytest.mark.server
@pytest.mark.vllm_spare  # the covering array has such a server
def test_sharded_server(engine, prompts):
    engine.verify(Request(prompts.encode(t), text=t, stream=n % 2) for n, t in enumerate(NATURAL))
