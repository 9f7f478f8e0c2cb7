"""Pipeline, data and expert parallelism change no answer."""

import pytest

from vllm_spyre_tests import Request
from vllm_spyre_tests.suite._inputs import NATURAL, SHORT


def changing_batch(engine, prompts):
    """Make requests of uneven lengths, with late arrivals, an abort, sampling and a reused prompt.

    A phase starts when the requests of all earlier phases have ended.
    """
    long = prompts.of_length(engine.longest_prompt(max_tokens=8) * 3 // 4)
    return [
        Request(long),
        Request(prompts.encode(NATURAL[0]), max_tokens=12, arrives_at=1),
        Request(prompts.of_length(SHORT), max_tokens=16, arrives_at=2, aborted_at=12),
        Request(prompts.of_length(SHORT), max_tokens=12, arrives_at=3, temperature=1.2),
        Request(long, max_tokens=4, phase=1),
    ]


def uneven_ranks(engine, prompts):
    """Leave each data-parallel rank idle once. Then give rank 1 a long prompt and more requests
    than its `max_num_seqs` (`engine.slots`), while rank 0 gets one short request.
    """
    alone = [Request(prompts.of_length(SHORT), rank=rank, phase=rank) for rank in (0, 1)]
    long = prompts.of_length(engine.longest_prompt(max_tokens=8) * 3 // 4)
    queue = [prompts.of_length(SHORT + n) for n in range(engine.slots + 1)]
    busy = [Request(prompt, rank=1, phase=2) for prompt in (long, *queue)]
    return [*alone, *busy, Request(prompts.of_length(SHORT), max_tokens=2, rank=0, phase=2)]


@pytest.mark.pipeline
@pytest.mark.vllm_engine(parallel="pipeline")
def test_pipeline(engine, prompts):
    """The lone request leaves a pipeline stage idle in every step."""
    engine.verify([Request(prompts.of_length(SHORT))])
    engine.verify(changing_batch(engine, prompts))


@pytest.mark.data_parallel
@pytest.mark.server
@pytest.mark.vllm_engine(parallel="data")
class TestDataParallel:
    """Two copies of the model run behind one server."""

    def test_ranks_with_uneven_loads(self, engine, prompts):
        engine.verify(uneven_ranks(engine, prompts))

    def test_ranks_that_the_server_picks(self, engine, prompts):
        transcript = engine.verify(
            Request(prompts.of_length(SHORT + n), max_tokens=16, stream=n % 2)
            for n in range(3 * engine.slots)
        )
        served = transcript.counts.by_rank.values() if transcript.counts else ()
        engine.inconclusive("one rank served every request", unless=sum(map(bool, served)) > 1)

    @pytest.mark.vllm_experts
    def test_ranks_in_lockstep(self, engine, prompts):
        """With experts, an idle rank must still take part in each step."""
        engine.verify(uneven_ranks(engine, prompts))


@pytest.mark.data_parallel
@pytest.mark.vllm_experts
@pytest.mark.vllm_engine(parallel="expert")
class TestExpertParallel:
    """Each rank, a tensor-parallel shard or a data-parallel copy, holds half of the experts."""

    @pytest.mark.multi
    def test_experts_across_shards(self, engine, prompts):
        engine.verify(changing_batch(engine, prompts))

    @pytest.mark.server
    def test_experts_across_copies(self, engine, prompts):
        engine.verify(uneven_ranks(engine, prompts))
