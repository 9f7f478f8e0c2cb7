"""Answers are right at lengths on, just under and just over the edges of KV cache blocks, of
chunks (`max_num_batched_tokens`) and of the context (`max_model_len`).
"""

import pytest

from vllm_spyre_tests import Capability, Request, requires
from vllm_spyre_tests.suite._inputs import SHORT


@pytest.mark.parametrize("together", [False, True], ids=["alone", "together"])
def test_prompts_around_block_edges(engine, prompts, together):
    lengths = [n * engine.shapes.block + offset for n in (1, 2, 3) for offset in (-1, 0, 1)]
    # `room` is the most tokens that can follow a prompt. Phases run one after another.
    fitting = [length for length in lengths if engine.room(length) >= 4]
    engine.verify(
        Request(prompts.of_length(length), max_tokens=4, phase=0 if together else phase)
        for phase, length in enumerate(fitting)
    )


@requires(Capability.JOIN_MID_DECODE)
def test_decode_crosses_block_edges(engine, prompts):
    """Each request crosses at least one edge, at a step of its own, with or without padding."""
    block = engine.shapes.block
    engine.need_room(block + 1, 2 * block + 3)
    plans = [(block - 2, 2 * block + 3), (5, block + 2), (block + 1, block + 1), (block, block)]
    engine.verify(
        Request(prompts.of_length(length), max_tokens=tokens, arrives_at=3 * n)
        for n, (length, tokens) in enumerate(plans)
    )


@requires(Capability.JOIN_MID_DECODE)
def test_requests_join_around_a_block_edge(engine, prompts):
    engine.need_slots(2)
    block = engine.shapes.block
    engine.need_room(block, block + 12)
    long_running = Request(prompts.of_length(block), max_tokens=block + 12)
    steps = (1, 3, block - 1, block + 1, block + 3, block + 5)
    joiners = [Request(prompts.of_length(SHORT), max_tokens=3, arrives_at=step) for step in steps]
    transcript = engine.verify([long_running, *joiners])
    if not all(transcript.shared_a_step(0, n + 1) for n in range(len(steps))):
        engine.inconclusive("a later request never decoded beside request 0")


@requires(Capability.JOIN_MID_DECODE)
@pytest.mark.vllm_order("early")
def test_answers_after_long_prompts(engine, prompts):
    """In 16 bits, one wrong key in a long KV cache shows only in the mean error of many tokens."""
    block, tokens = engine.shapes.block, 32
    longest = min(engine.longest_prompt(tokens), 6 * max(block, 64))
    engine.need_room(2 * block, tokens)
    lengths = (longest - 3, longest * 2 // 3, longest // 2)
    engine.verify(Request(prompts.of_length(n), max_tokens=tokens) for n in lengths)


def test_requests_reach_the_limit(engine, prompts):
    longest = engine.longest_prompt()
    engine.verify(
        Request(prompts.of_length(length), max_tokens=engine.room(length) - spare, phase=phase)
        for phase, length, spare in ((0, longest, 0), (0, longest - 1, 1), (1, longest - 2, 0))
    )


@requires(Capability.JOIN_MID_DECODE)
def test_a_long_answer_waits_for_room(engine, prompts):
    """If the short prompt were padded to the long one, its answer would overrun the context."""
    longest = engine.longest_prompt(12)
    tokens = min(engine.room(SHORT), engine.room(longest) + 4)
    engine.verify(
        [
            Request(prompts.of_length(longest), max_tokens=12),
            Request(prompts.of_length(SHORT), max_tokens=tokens, arrives_at=2),
            Request(prompts.of_length(longest - 1), max_tokens=4, arrives_at=24),
        ]
    )


@requires(Capability.CHUNKED_PREFILL)
def test_prompts_around_chunk_edges(engine, prompts):
    chunk = engine.shapes.chunk
    lengths = [n * chunk + offset for n in (1, 2, 3) for offset in (-1, 0, 1)]
    lengths = [length for length in lengths if engine.room(length) >= 3]
    engine.need_room(chunk + 1, 3)
    transcript = engine.verify(
        Request(prompts.of_length(n), max_tokens=3, phase=n) for n in lengths
    )
    assert [len(out.prefill_steps) for out in transcript.outputs] == [
        -(-n // chunk) for n in lengths
    ], "each prompt should have taken one step for each of its chunks"
