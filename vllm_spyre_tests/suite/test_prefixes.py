"""What comes from the prefix cache is what would have been computed."""

import pytest

from vllm_spyre_tests import Capability, Request, requires
from vllm_spyre_tests.suite._inputs import prove_together

pytestmark = requires(Capability.PREFIX_CACHING)


@pytest.fixture
def original(engine, prompts):
    """Give a prompt of three chunks, so that a whole one can be reused however it is padded.

    A chunk is `max_num_batched_tokens`.
    """
    length = 3 * engine.shapes.chunk - 3
    engine.need_room(length + engine.shapes.block, 12)
    return prompts.of_length(length)


def prove_hits(engine, transcript, *rows):
    """Assert that these requests hit the prefix cache.

    With a sliding window or a recurrent state, an engine may keep only the blocks that a prompt
    ends on, so a miss is only inconclusive.
    """
    missed = [row for row in rows if not transcript[row].cached_tokens]
    if missed and engine.facts.window and engine.facts.window < engine.shapes.context:
        engine.inconclusive("a shared prefix was not kept, which a sliding window allows")
    if missed and engine.recurrent:
        engine.inconclusive("a shared prefix was not kept, which a recurrent layer allows")
    assert not missed, f"requests {missed} should have hit the cache"


@pytest.mark.parametrize("shared", ["all", "two_chunks", "just_over_a_chunk", "chunk_and_block"])
def test_prefix_is_reused(engine, prompts, original, shared):
    """Two later prompts share the start. They differ by a block in length, and so in padding."""
    block, chunk = engine.shapes.block, engine.shapes.chunk
    count = {"all": len(original), "two_chunks": 2 * chunk, "just_over_a_chunk": chunk + 1}
    start = original[: count.get(shared, chunk + block + 5)]
    followers = [prompts.of_length(len(original) + extra, start=start) for extra in (0, block)]
    # A phase starts when the requests of all earlier phases have ended.
    transcript = engine.verify(Request(p, phase=n) for n, p in enumerate([original, *followers]))
    assert transcript[0].cached_tokens == 0, "a new prompt should have had no cache hit"
    assert transcript[1].cached_tokens <= len(start), (
        "no more than the shared prefix should have come from the cache"
    )
    prove_hits(engine, transcript, 1, 2)


@pytest.mark.parametrize("shared", ["under_a_block", "under_a_chunk"])
def test_short_shared_prefix(engine, prompts, original, shared):
    count = (engine.shapes.block if shared == "under_a_block" else engine.shapes.chunk) - 1
    start = (*original[:count], original[count] ^ 1)  # `^ 1` gives another token
    follower = prompts.of_length(len(original), start=start)
    transcript = engine.verify([Request(original), Request(follower, phase=1)])
    assert transcript[1].cached_tokens <= count, (
        "no more than the shared prefix should have come from the cache"
    )


def test_prompt_is_a_prefix_of_a_cached_one(engine, prompts, original):
    chunk, block = engine.shapes.chunk, engine.shapes.block
    lengths = (len(original), 2 * chunk, 2 * chunk + 1, chunk + block, block)
    transcript = engine.verify(
        Request(original[:n], max_tokens=4, phase=i) for i, n in enumerate(lengths)
    )
    prove_hits(engine, transcript, 1)


def test_same_blocks_after_another_start(engine, prompts, original):
    """A block must miss the cache if an earlier token differs, though its own tokens match."""
    changed = (original[0], original[1] ^ 1, *original[2:])
    transcript = engine.verify([Request(original), Request(changed, phase=1)])
    assert transcript[1].cached_tokens == 0, (
        "a prompt with another start should have had no cache hit"
    )


@pytest.mark.architecture
def test_hits_and_misses_in_one_batch(engine, prompts, original):
    """The first owner of the shared blocks leaves while the others still read them."""
    engine.need_slots(3)
    start = original[: 2 * engine.shapes.chunk + 3]
    transcript = engine.verify(
        [
            Request(original, max_tokens=10),
            Request(prompts.of_length(len(original) - 4, start=start), max_tokens=12, arrives_at=4),
            Request(prompts.of_length(engine.shapes.chunk + 2), max_tokens=12, arrives_at=5),
            Request(original, arrives_at=6),
        ]
    )
    assert transcript[0].cached_tokens == transcript[2].cached_tokens == 0, (
        "the two new prompts should have had no cache hit"
    )
    prove_together(engine, transcript, 0, 1, 2)
    prove_hits(engine, transcript, 1, 3)


def test_identical_prompts_arrive_together(engine, original):
    transcript = engine.verify(Request(original, max_tokens=tokens) for tokens in (3, 9, 6))
    prove_hits(engine, transcript, 2)


def test_next_turn_reuses_the_answer(engine, prompts):
    """Blocks that were filled during decode come back as part of a prompt."""
    block, chunk = engine.shapes.block, engine.shapes.chunk
    engine.need_room(3 * chunk - 2, 8)
    first = Request(prompts.of_length(2 * chunk - 5), max_tokens=min(12, block))
    answered = (*first.prompt, *engine.run([first])[0].tokens)
    transcript = engine.verify([Request(prompts.of_length(3 * chunk - 2, start=answered))])
    prove_hits(engine, transcript, 0)


@pytest.mark.vllm_engine(tight="pool")  # a small KV cache, of `pool` blocks
def test_prefix_comes_back_after_eviction(engine, prompts, original):
    """A prompt hits, others overwrite some and then all of its blocks, and it hits again."""
    block, pool = engine.shapes.block, engine.shapes.pool
    longest = engine.longest_prompt(block) // block
    requests, returns = [original, original], []
    # Other prompts fill this many blocks, which evicts half of the original, and then all of it.
    for blocks in (pool - len(original) // block // 2, 2 * pool):
        sizes = [longest] * (blocks // longest) + [blocks % longest]
        requests += [*(prompts.of_length(size * block - 1) for size in sizes if size), original]
        returns.append(len(requests) - 1)
    requests.append(original)
    transcript = engine.verify(Request(p, max_tokens=1, phase=n) for n, p in enumerate(requests))
    prove_hits(engine, transcript, 1, -1)  # these two directly follow the same prompt
    hits = [transcript[row].cached_tokens for row in (1, *returns)]
    engine.inconclusive(f"no block was evicted: the hits were {hits}", unless=hits[-1] < hits[0])


@pytest.mark.sampling
def test_sampling_after_a_cache_hit(engine, original):
    settings = [{}, {"temperature": 1.2, "seed": 5}, {"repetition_penalty": 1.8}]
    transcript = engine.verify(
        Request(original, phase=n, **given) for n, given in enumerate(settings)
    )
    prove_hits(engine, transcript, 1)
