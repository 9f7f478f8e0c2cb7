"""The engine's size limits hold where none of them is a multiple of another, or a power of two.
Such limits are called odd, or off the grid. They are the slots (`max_num_seqs`), the context
(`max_model_len`), the chunk (`max_num_batched_tokens`), the pool (KV cache blocks) and the volume
(a decode batch times its longest sequence).
"""

import pytest

from vllm_spyre_tests import Capability, Request, requires
from vllm_spyre_tests.suite._inputs import SHORT, batch_that_outgrows_pool, prove_pressure

pytestmark = [pytest.mark.pressure, pytest.mark.vllm_engine(off_grid=True)]
joins = requires(Capability.JOIN_MID_DECODE)


def test_odd_slots_are_filled_and_no_more(engine, prompts):
    count = 2 * engine.slots + 1
    transcript = engine.verify(
        Request(prompts.of_length(SHORT), max_tokens=9) for _ in range(count)
    )
    assert transcript.largest_batch == engine.slots, "every slot should have decoded in one step"


def test_odd_context_is_reached_and_no_more(engine, prompts):
    longest = engine.longest_prompt()
    lengths = (longest, longest - 2)
    fitting = [Request(prompts.of_length(n), max_tokens=engine.room(n)) for n in lengths]
    too_long = Request(prompts.of_length(engine.shapes.context + 1), refused=True, phase=1)
    engine.verify([*fitting, too_long])


@requires(Capability.CHUNKED_PREFILL)
def test_prompts_at_the_ends_of_odd_chunks(engine, prompts):
    """Each prompt extends the one before, so that a prefix cache is hit off the chunks' edges."""
    chunk = engine.shapes.chunk
    engine.need_room(chunk + 1, 3)
    lengths = [n * chunk + offset for n in (1, 2) for offset in (-1, 0, 1)]
    whole = prompts.of_length(max(lengths))
    fitting = [length for length in lengths if engine.room(length) >= 3]
    engine.verify(Request(whole[:n], max_tokens=3, phase=n) for n in fitting)


@joins
@pytest.mark.vllm_engine(tight="pool")
def test_odd_pool_too_small_for_the_batch(engine, prompts):
    """With `tight`, a full batch does not fit the pool. `prove_pressure` checks the answers, and is
    inconclusive unless a request had to wait or pause.
    """
    prove_pressure(engine, engine.run(batch_that_outgrows_pool(engine, prompts)))


@joins
@pytest.mark.vllm_engine(tight="volume", switches=True)
@pytest.mark.parametrize("long_one", ["first", "last"])
def test_padding_counts_towards_the_volume(engine, prompts, long_one):
    """The longest sequence is within its share, which is the volume divided by the batch size. The
    short ones exceed that share once whole blocks of padding make them end in its last block.

    `switches` also runs the test under each of the backend's other ways of scheduling.
    """
    block, tokens, requests = engine.shapes.block, 6, []
    for batch in range(2, engine.slots + 1):
        share = engine.shapes.volume // batch
        longest = share // block * block + 1
        lengths = [longest, *[block - tokens - 1] * (batch - 1)]
        engine.need_room(longest, tokens)
        for length in lengths if long_one == "first" else lengths[::-1]:
            requests.append(Request(prompts.of_length(length), max_tokens=tokens, phase=batch))
    prove_pressure(engine, engine.run(requests))


@joins
@pytest.mark.vllm_engine(tight="volume", switches=True)
def test_batch_grows_into_an_odd_volume(engine, prompts):
    """The batch fits the volume at first, and outgrows it in the middle of a block."""
    length = engine.shapes.volume // engine.slots - 6
    transcript = engine.run(
        Request(prompts.of_length(length - row), max_tokens=16) for row in range(engine.slots)
    )
    prove_pressure(engine, transcript)
