"""Requests join, leave and are aborted, and the others do not notice.

`arrives_at` and `aborted_at` count engine steps. A slot is one of the `max_num_seqs` places in the
batch.
"""

import itertools

import pytest

from vllm_spyre_tests import Capability, Request, requires
from vllm_spyre_tests.suite._inputs import SHORT, prove_together


@requires(Capability.JOIN_MID_DECODE)
@pytest.mark.parametrize("order", ["long_first", "short_first"])
def test_request_joins_a_running_batch(engine, prompts, order):
    engine.need_slots(2)
    lengths = [2 * engine.shapes.block + 5, SHORT][:: 1 if order == "long_first" else -1]
    engine.need_room(max(lengths), 16)
    first, second = map(prompts.of_length, lengths)
    transcript = engine.verify([Request(first, max_tokens=16), Request(second, arrives_at=5)])
    assert transcript[0].token_steps[1] < transcript[1].token_steps[0], (
        "request 1 should have joined while request 0 decoded"
    )
    assert transcript.shared_a_step(0, 1), "the two requests should have decoded in one step"


@pytest.mark.parametrize("rows", ["0", "1", "2", "01", "02", "12"])
def test_requests_leave_a_running_batch(engine, prompts, rows):
    """The requests numbered in `rows` end in one step. With two, a fourth runs if it has a slot."""
    engine.need_slots(3)
    leaving = [int(row) for row in rows]
    count = min(engine.slots, 4 if len(leaving) > 1 else 3)
    requests = [Request(prompts.of_length(SHORT + 3 * n), max_tokens=10) for n in range(count)]
    # A first run, with any two ids as the prompt, tells in which steps each row's tokens come.
    baseline = engine.baseline([Request(prompts.eos[:1] * 2 or (1, 2), max_tokens=10)] * count)
    leave_at = baseline[-1].token_steps[2]
    for row in leaving:
        requests[row] = requests[row].but(
            max_tokens=sum(s <= leave_at for s in baseline[row].token_steps)
        )
    transcript = engine.verify(requests)
    last_step, *others = {transcript[row].token_steps[-1] for row in leaving}
    engine.inconclusive("they did not leave in one step", unless=not others)
    prove_together(engine, transcript, *range(count))
    engine.inconclusive(
        "another request left as early as those that were to",
        unless=all(
            transcript[n].token_steps[-1] > last_step for n in range(count) if n not in leaving
        ),
    )


@requires(Capability.JOIN_MID_DECODE)
@pytest.mark.sampling
def test_settings_stay_when_several_leave_in_one_step(engine, prompts):
    """vLLM passes finished requests as a set, whose order varies, so each case runs three times."""
    engine.need_slots(4)
    baseline = engine.baseline([Request(prompts.eos[:1] * 2 or (1, 2), max_tokens=10)] * 4)
    leave_at = baseline[3].token_steps[1]
    cases = [(0, 2), (0, 3), (1, 3), (0, 1, 3), (0, 2, 3)] * 3  # the rows that leave together
    transcript = engine.verify(
        Request(
            prompts.of_length(3),
            max_tokens=sum(s <= leave_at for s in baseline[row].token_steps) + (row not in leaving),
            logit_bias={40 + row: 100},  # forces a different token in each row
            phase=phase,
        )
        for phase, leaving in enumerate(cases)
        for row in range(4)
    )
    engine.inconclusive(
        "requests 0 and 2 did not leave in one step",
        unless=transcript[0].token_steps[-1] == transcript[2].token_steps[-1],
    )


@requires(Capability.JOIN_MID_DECODE)
@pytest.mark.parametrize("leaver", ["longest", "shortest"])
@pytest.mark.architecture
@pytest.mark.vllm_mixed
def test_long_and_short_mix(engine, prompts, leaver):
    """When the longest leaves, the padding that the others needed goes with it."""
    engine.need_slots(3)
    block = engine.shapes.block
    lengths = [3 * block + 2, block + 7, 3][:: 1 if leaver == "longest" else -1]
    engine.need_room(max(lengths), 18)
    transcript = engine.verify(
        Request(prompts.of_length(length), max_tokens=tokens)
        for length, tokens in zip(lengths, (9, 14, 18), strict=True)
    )
    prove_together(engine, transcript, 0, 1, 2)
    engine.inconclusive(
        "request 0 did not leave first",
        unless=transcript[0].token_steps[-1] < transcript[1].token_steps[-1],
    )


@requires(Capability.JOIN_MID_DECODE)
def test_slots_and_blocks_are_reused(engine, prompts):
    """One request stays while more tokens than the cache can hold pass through the other slots."""
    engine.need_slots(2)
    steps = 48
    if engine.has(Capability.CHUNKED_PREFILL):  # a longer prompt takes more chunks
        steps += 3 * max(0, engine.shapes.context // engine.shapes.chunk - 4)
    engine.need_room(SHORT, engine.shapes.block + steps)
    long = engine.longest_prompt(engine.shapes.block + steps) - 1
    passing = [max(long - 3 * n, SHORT) if n % 3 else SHORT for n in range(2 * engine.slots + 2)]
    stayer = Request(prompts.of_length(SHORT), max_tokens=steps)
    transcript = engine.verify(
        [stayer, *(Request(prompts.of_length(n), max_tokens=3) for n in passing)]
    )
    engine.inconclusive(
        "fewer than three requests passed by while request 0 ran",
        unless=sum(transcript.shared_a_step(0, n + 1) for n in range(len(passing))) >= 3,
    )


def test_abort_while_waiting(engine, prompts):
    running = [Request(prompts.of_length(SHORT), max_tokens=10) for _ in range(engine.slots)]
    waiting = [Request(prompts.of_length(SHORT), aborted_at=step) for step in (0, 2, None)]
    transcript = engine.verify([*running, *waiting])
    if transcript[-2].aborted is None:
        engine.inconclusive("the waiting request ended before its abort")
    engine.inconclusive("it no longer waited at its abort", unless=not transcript[-2].prefill_steps)


@pytest.mark.parametrize("row", [0, 1, 2])
@pytest.mark.architecture
@pytest.mark.vllm_mixed
def test_abort_mid_decode(engine, prompts, row):
    engine.need_slots(3)
    requests = [Request(prompts.of_length(SHORT + n), max_tokens=14) for n in range(3)]
    requests[row] = requests[row].but(aborted_at=7)
    transcript = engine.verify([*requests, Request(prompts.of_length(SHORT), arrives_at=7)])
    if not 0 < len(transcript[row].tokens) < 14:
        engine.inconclusive("the abort did not come in mid-decode")


@pytest.mark.sampling
def test_abort_a_request_with_several_samples(engine, prompts):
    several = Request(prompts.of_length(SHORT), max_tokens=14, temperature=1.0, seed=1, n=2)
    transcript = engine.verify([several.but(aborted_at=6), several.but(arrives_at=6)])
    if transcript[0].aborted is None:
        engine.inconclusive("request 0 ended before its abort")


def test_abort_the_whole_batch(engine, prompts):
    count = min(engine.slots, 3)
    aborted = [Request(prompts.of_length(SHORT), max_tokens=14, aborted_at=6) for _ in range(count)]
    transcript = engine.verify([*aborted, Request(prompts.of_length(SHORT - 2), arrives_at=6)])
    if not all(0 < len(transcript[n].tokens) < 14 for n in range(count)):
        engine.inconclusive("an abort did not come in mid-decode")


@requires(Capability.JOIN_MID_DECODE)
def test_aborts_give_their_blocks_back(engine, prompts):
    """The aborted requests take more blocks than `max_num_seqs` x `max_model_len` tokens do."""
    length = engine.longest_prompt(16)
    steps = 2
    if engine.has(Capability.CHUNKED_PREFILL):
        steps += length // engine.shapes.chunk + 1
    count = engine.slots + 2
    aborted = [
        Request(prompts.of_length(length), max_tokens=16, aborted_at=steps, phase=n)
        for n in range(count)
    ]
    transcript = engine.verify([*aborted, Request(prompts.of_length(length), phase=count)])
    if not all(0 < len(transcript[n].tokens) < 16 for n in range(count)):
        engine.inconclusive("an abort did not come in mid-decode")


@requires(Capability.JOIN_MID_DECODE)
def test_a_request_that_fits_is_admitted_at_once(engine, prompts):
    """A prefill may alternate with a decode step, and an asynchronous scheduler is a step ahead."""
    engine.need_slots(2)
    length = min(2 * engine.shapes.chunk + 3, engine.shapes.context // 2)
    decoding = Request(prompts.of_length(SHORT), max_tokens=16)
    late = [
        Request(prompts.of_length(n), max_tokens=2, arrives_at=at)
        for n, at in ((length, 2), (5, 12))
    ]
    transcript = engine.verify([decoding, *late])
    engine.inconclusive("the kit saw no step", unless=transcript.steps, unreadable="scheduler")
    for output in transcript.outputs[1:]:
        waits = [b - a for a, b in itertools.pairwise((output.arrived, *output.prefill_steps))]
        assert max(waits) <= 2, (
            f"request {output.request} should not have waited {max(waits)} steps"
        )
