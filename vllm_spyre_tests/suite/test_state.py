"""A recurrent layer keeps one state for each request, and overwrites it with every token.

Unlike keys and values, a state cannot be masked when stale, nor cut back to an earlier position.
"""

import pytest

from vllm_spyre_tests import Capability, Request, assert_matches_reference, requires
from vllm_spyre_tests.suite._inputs import SHORT

pytestmark = pytest.mark.recurrent
_TAILS = (1, 2, 3, 4)
"""These lengths go up to the width of Mamba's convolution. One token looks like a decode step."""
in_either_pool = pytest.mark.vllm_engine(each=[{}, {"tight": "pool"}])
"""Run with a small pool (KV cache) too, which soon reuses a block that has held a state."""


def newcomers(engine, prompts, **fields):
    """Make a request for each slot (`max_num_seqs`), so short that any state it inherits shows."""
    lengths = (_TAILS[row % len(_TAILS)] for row in range(engine.slots))
    return [Request(prompts.of_length(length), max_tokens=4, **fields) for length in lengths]


def test_state_of_prompts_that_share_a_scan(engine, prompts):
    """The scan kernel cuts the batch's tokens into pieces, with no regard for requests."""
    lengths = [min(n, engine.longest_prompt(4)) for n in (15, 1, 17, 16, 33, 2, 63, 65, 64)]
    engine.verify(Request(prompts.of_length(length), max_tokens=4) for length in lengths)


@requires(Capability.CHUNKED_PREFILL)
def test_state_across_chunk_edges(engine, prompts):
    """The last chunk of the prefill is shorter than the convolution. Four such prompts run alone,
    each in a `phase` of its own, and one runs beside a decode.
    """
    chunk = engine.shapes.chunk  # `max_num_batched_tokens`
    engine.need_room(2 * chunk + _TAILS[-1], 3)
    alone = [Request(prompts.of_length(chunk + n), max_tokens=3, phase=n) for n in _TAILS]
    beside = [
        Request(prompts.of_length(SHORT), max_tokens=12),
        Request(prompts.of_length(2 * chunk), max_tokens=3, arrives_at=1),
    ]
    transcript = engine.verify([*beside, *alone])
    in_chunks = all(len(output.prefill_steps) > 1 for output in transcript.outputs[1:])
    engine.inconclusive("a prompt was read in one step", unless=in_chunks)


@in_either_pool
def test_state_in_reused_slots(engine, prompts):
    """Newcomers take the slots of a running batch, and then those of an idle engine."""
    first = [Request(prompts.of_length(SHORT + n), max_tokens=2 + n) for n in range(engine.slots)]
    later = (request for n in range(5) for request in newcomers(engine, prompts, phase=n))
    engine.verify([*first, *later])


@in_either_pool
def test_state_after_aborts(engine, prompts):
    """One request is aborted as it decodes, and one in its prefill if that takes several steps."""
    engine.need_slots(3)
    long = prompts.of_length(min(3 * engine.shapes.chunk, engine.longest_prompt(16)))
    requests = [
        Request(prompts.of_length(SHORT), max_tokens=16, aborted_at=3),
        Request(prompts.of_length(SHORT), max_tokens=16),
        Request(long, max_tokens=16, arrives_at=1, aborted_at=3),
        *newcomers(engine, prompts, arrives_at=3),
        Request(long, max_tokens=3, phase=1),
    ]
    engine.verify(requests)


@requires(Capability.PREFIX_CACHING)
@pytest.mark.parametrize("saved", ["at_the_end", "in_passing"])
def test_state_from_the_prefix_cache(engine, prompts, saved):
    """A hit needs the state from the end of its last block, where an earlier prompt ended
    (`at_the_end`) or went on (`in_passing`). Two hits at once need a copy each.
    """
    block = engine.shapes.block
    engine.need_room(2 * block + 9, 4)
    start = prompts.of_length(2 * block + 5)
    first = [start[:block], start[: 2 * block]] if saved == "at_the_end" else [start]
    shared = (2 * block, 2 * block + 5, block, block + 3)
    later = [start[:n] + prompts.of_length(tail) for n, tail in zip(shared, _TAILS, strict=True)]
    phases = enumerate([*([prompt] for prompt in first), later, later[:2]])
    transcript = engine.verify(
        Request(prompt, max_tokens=4, phase=phase)
        for phase, phase_prompts in phases
        for prompt in phase_prompts
    )
    hit = any(output.cached_tokens for output in transcript.outputs)
    engine.inconclusive("no prompt came from the cache", unless=hit)


@requires(Capability.PREEMPTION)
@pytest.mark.vllm_engine(tight="pool")
def test_state_after_preemption(engine, prompts):
    """The state is lost with the blocks, and is built again from the prompt and the answer."""
    engine.need_slots(2)
    length = min(engine.shapes.block, engine.shapes.context // 2) - 6
    tokens = min(3 * engine.shapes.block, engine.room(length))
    transcript = engine.run(
        Request(prompts.of_length(length - row), max_tokens=tokens) for row in range(engine.slots)
    )
    assert_matches_reference(transcript)
    preempted = any(step.preempted for step in transcript.steps)
    engine.inconclusive("no request was preempted", unless=preempted)
