"""The answers stay right when blocks are scarce, limits bind, and batches are wide or long.

The tests cover 32 slots (`max_num_seqs`), and contexts past 4,096 tokens or, as `slow`, 32,768. The
pool is the KV cache's blocks, and the volume is a limit on a decode batch's size times its longest
sequence. A test of either is inconclusive unless requests waited, paused or were preempted.
"""

import pytest

from vllm_spyre_tests import Capability, Request, requires
from vllm_spyre_tests.suite._inputs import (
    SHORT,
    batch_that_outgrows_pool,
    held_back,
    prove_pressure,
    prove_together,
)

pytestmark = pytest.mark.pressure
joins = requires(Capability.JOIN_MID_DECODE)
scarce_pool = pytest.mark.vllm_engine(tight="pool")
binding_volume = pytest.mark.vllm_engine(tight="volume", switches=True)
"""`tight` asks for an engine in which a full batch exceeds that limit. `switches` also runs the
test under each of the backend's other ways of scheduling.
"""


def engine_with_shapes(name, **shapes):
    return pytest.mark.vllm_engine(name=name, shapes=shapes)


wide = engine_with_shapes("wide", slots=32, context=512)
past_4k = engine_with_shapes("4k", slots=2, context=4096 + 256, chunk=1024)
static_2k = engine_with_shapes("2k", warmup=[(64, 20, 2), (2304, 20, 2)])
"""A warm-up shape is (prompt length, new tokens, batch size). The small one is for the calibration,
the kit's own short requests that measure the engine's rounding error. They would otherwise be
padded to the large shape.
"""


@joins
@scarce_pool
@pytest.mark.vllm_order("early")
def test_pool_too_small_for_the_batch(engine, prompts):
    prove_pressure(engine, engine.run(batch_that_outgrows_pool(engine, prompts)))


@joins
@scarce_pool
def test_pool_too_small_for_the_next_prompt(engine, prompts):
    """The next prompt's first chunk fits beside two decoding requests, and the whole does not."""
    engine.need_slots(3)
    # With its 20 tokens, each decoding request takes two fifths of the pool.
    length = max((engine.shapes.pool - 1) * 2 // 5 * engine.shapes.block - 21, SHORT)
    decoding = [Request(prompts.of_length(length), max_tokens=20) for _ in range(2)]
    longest = Request(prompts.of_length(engine.longest_prompt(2)), max_tokens=2)
    prove_pressure(engine, engine.run([*decoding, longest]))


@joins
@scarce_pool
@pytest.mark.sampling
def test_settings_survive_waiting_and_preemption(engine, prompts):
    rows = [
        {"temperature": 1.3, "seed": 5},
        {"frequency_penalty": -2.0},
        {"repetition_penalty": 0.6, "logprobs": None},
        {"temperature": 1.3, "seed": 6, "top_k": 5, "presence_penalty": -1.5},
    ]
    requests = [
        r.but(**rows[n % 4]) for n, r in enumerate(batch_that_outgrows_pool(engine, prompts))
    ]
    prove_pressure(engine, engine.run(requests))


@joins
@scarce_pool
@pytest.mark.parametrize("ending", ["stop", "refusal", "abort"])
def test_everything_is_given_back(engine, prompts, ending):
    """The same work takes the same steps, before and after requests have ended in this way."""

    def schedule(transcript):
        prove_pressure(engine, transcript)
        return [(step.prefilled, step.decoded) for step in transcript.steps]

    # An engine that preempts holds nothing back until the pool is full, so it needs longer answers.
    tokens = 20 if engine.has(Capability.PREEMPTION) else 9
    first = engine.run(batch_that_outgrows_pool(engine, prompts, max_tokens=tokens))
    before = schedule(first)
    if ending == "stop":  # long before the blocks that they asked for are used
        rows = enumerate(first.requests)
        engine.run(r.but(max_tokens=20, stop_token_ids=first[row].tokens[:2]) for row, r in rows)
    elif ending == "refusal":
        too_long = Request(prompts.of_length(engine.shapes.context + 1), refused=True)
        engine.run([too_long] * engine.slots)
    else:  # while they wait, prefill and decode
        engine.run(
            request.but(phase=phase, aborted_at=step + row)
            for phase, step in enumerate((0, 3))
            for row, request in enumerate(batch_that_outgrows_pool(engine, prompts))
        )
    after = schedule(engine.run(batch_that_outgrows_pool(engine, prompts, max_tokens=tokens)))
    assert after == before, "the engine should take as much at once as it did before"


@requires(Capability.PREFIX_CACHING)
@scarce_pool
def test_shared_blocks_outlast_eviction(engine, prompts):
    """Others churn through the whole pool while two requests read the same blocks."""
    block, chunk = engine.shapes.block, engine.shapes.chunk
    shared = prompts.of_length(chunk + block + 3)
    others = [prompts.of_length(engine.longest_prompt(block) // 2) for _ in range(6)]
    transcript = engine.verify(
        [
            Request(shared, max_tokens=6),
            Request(prompts.of_length(len(shared) + 5, start=shared), max_tokens=24, arrives_at=3),
            *(Request(prompt, max_tokens=2, arrives_at=4) for prompt in others),
            Request(others[0], max_tokens=3, phase=1),
            Request(shared, max_tokens=3, phase=1),
        ]
    )
    if not transcript[1].cached_tokens or transcript[-2].cached_tokens:
        engine.inconclusive("nothing was shared, or nothing was evicted")


def long_beside_short(engine, prompts, **fields):
    """Make a full batch with one long request. It exceeds the volume, and half of it does not."""
    engine.need_slots(3)
    length = engine.shapes.volume // engine.slots + engine.shapes.block // 2
    lengths = [length, *[SHORT] * (engine.slots - 1)]
    return [Request(prompts.of_length(n), max_tokens=16, **fields) for n in lengths]


@joins
@binding_volume
@pytest.mark.parametrize("long_one", ["first", "middle", "last"])
@pytest.mark.vllm_order("early")
def test_volume_limit_binds(engine, prompts, long_one):
    """In the middle, the long request lengthens a running batch just before the next is let in."""
    long, *short = long_beside_short(engine, prompts)
    orders = {
        "first": [long, *short],
        "middle": [short[0], long, *short[1:]],
        "last": [*short[::-1], long],
    }
    prove_pressure(engine, engine.run(orders[long_one]))


@joins
@binding_volume
def test_short_requests_wait_for_one_that_will_outgrow_its_share(engine, prompts):
    """All fit the volume at first, and the short ones would still run when the long one outgrows
    its share, which is the volume divided by the batch size.
    """
    share = engine.shapes.volume // engine.slots
    engine.need_room(share - 8, 40)
    long = Request(prompts.of_length(share - 8), max_tokens=40)
    short = [Request(prompts.of_length(5), max_tokens=20) for _ in range(engine.slots - 1)]
    prove_pressure(engine, engine.run([long, *short]))


@joins
@binding_volume
@pytest.mark.sampling
def test_batch_grows_into_the_volume_limit(engine, prompts):
    """The batch fits at first. A request that then pauses must come back with its own settings."""
    length = engine.shapes.volume // engine.slots - 6
    rows = [{"temperature": 1.3, "seed": 1}, {"frequency_penalty": -2.0}, {}]
    requests = [
        Request(prompts.of_length(length - row), max_tokens=16, **rows[row % 3])
        for row in range(engine.slots)
    ]
    prove_pressure(engine, engine.run(requests))


@joins
@binding_volume
def test_abort_while_held_back(engine, prompts):
    # A first run of the same lengths, with other tokens, tells in which steps requests wait.
    baseline = engine.baseline(long_beside_short(engine, prompts.reseeded("pilot")))
    held = held_back(engine, baseline)
    steps = [s for s in baseline.steps if s.decoded and held & {*s.waiting, *s.paused}]
    engine.inconclusive("no request had to wait or pause", unless=steps)
    step = steps[len(steps) * 2 // 3]
    requests = [
        request.but(aborted_at=step.number + 1) if index in step.waiting + step.paused else request
        for index, request in enumerate(long_beside_short(engine, prompts))
    ]
    transcript = engine.verify(
        [*requests, Request(prompts.of_length(SHORT), arrives_at=step.number)]
    )
    if not any(output.aborted is not None for output in transcript.outputs):
        engine.inconclusive("no request was aborted while it was held back")


@joins
@binding_volume
@pytest.mark.vllm_order("early")
def test_a_stream_of_short_requests_starves_no_long_one(engine, prompts):
    long = engine.longest_prompt(engine.shapes.block)
    stream = [
        Request(prompts.of_length(SHORT), max_tokens=7, arrives_at=2 * n, logprobs=1)
        for n in range(4 * engine.slots)
    ]
    transcript = engine.run([Request(prompts.of_length(long), max_tokens=3, arrives_at=5), *stream])
    prove_pressure(engine, transcript)


@joins
@wide
def test_32_slots(engine, prompts):
    """Requests fill the slots and leave from all over the batch, and others take their place."""
    rows = [{}, {"temperature": 1.2, "seed": 3}, {}, {"frequency_penalty": -1.5}]
    transcript = engine.verify(
        Request(prompts.of_length(3 + n % 7), max_tokens=max(4, 36 - n + n * 7 % 5), **rows[n % 4])
        for n in range(40)
    )
    assert transcript.largest_batch == engine.slots, "every slot should have decoded in one step"


@joins
@wide
def test_several_leave_a_wide_batch_at_once(engine, prompts):
    """Every sixth request is aborted once all have joined, and the last rows fill the gaps."""
    engine.need_slots(count := 19)
    requests = [Request(prompts.of_length(3), max_tokens=count + 6 - n) for n in range(count)]
    baseline = engine.baseline(r.but(max_tokens=2) for r in requests[:2])
    steps_per_join = max(1, baseline[1].token_steps[0] - baseline[0].token_steps[0])
    step = count * steps_per_join + 2
    transcript = engine.verify(
        request if n % 6 else request.but(aborted_at=step) for n, request in enumerate(requests)
    )
    prove_together(engine, transcript, *range(count))


def answer_past(engine, prompts, length):
    """Decoding crosses `length`, beside a short request that is padded all the way."""
    engine.need_room(length - 2, 5)
    start = prompts.reseeded("long").of_length(length - 2)
    transcript = engine.verify(
        [Request(start, max_tokens=5), Request(prompts.of_length(SHORT), max_tokens=3)]
    )
    engine.inconclusive(
        "the answer did not run past that length",
        unless=len(start) + len(transcript[0].tokens) > length,
    )


def prompt_past(engine, prompts, length):
    """Run a prompt past `length`. It begins like that of `answer_past`, so most may be cached."""
    engine.need_room(length + 70, 2)
    prompt = prompts.of_length(length + 70, start=prompts.reseeded("long").of_length(length - 2))
    engine.verify([Request(prompt, max_tokens=2)])


@joins
@past_4k
def test_past_4096_tokens(engine, prompts):
    answer_past(engine, prompts, 4096)


@joins
@past_4k
def test_prompt_past_4096_tokens(engine, prompts):
    prompt_past(engine, prompts, 4096)


@pytest.mark.slow
@requires(Capability.CHUNKED_PREFILL)
@engine_with_shapes("32k", slots=2, context=32768 + 256, chunk=1024)
def test_past_32768_tokens(engine, prompts):
    answer_past(engine, prompts, 32768)
    prompt_past(engine, prompts, 32768)


@requires(Capability.WARMUP_SHAPES)
@static_2k
def test_static_answer_past_2048_tokens(engine, prompts):
    answer_past(engine, prompts, 2048)


@requires(Capability.WARMUP_SHAPES)
@static_2k
def test_static_batch_of_thousands_of_tokens(engine, prompts):
    transcript = engine.verify(Request(prompts.of_length(n), max_tokens=4) for n in (2300, SHORT))
    prove_together(engine, transcript, 0, 1)


@requires(Capability.PAUSING)
@scarce_pool
def test_requests_that_just_fit_the_pool_all_start(engine, prompts):
    """Their longest answers need each block but vLLM's null block. They are aborted early on."""
    block, context = engine.shapes.block, engine.shapes.context
    engine.need_slots(3)
    each = min((engine.shapes.pool - 2) // 2, context // block - 1)
    sizes = [each, each, min(engine.shapes.pool - 1 - 2 * each, each)]
    transcript = engine.verify(
        Request(prompts.of_length(SHORT), max_tokens=size * block - SHORT, aborted_at=10)
        for size in sizes
    )
    assert all(output.tokens for output in transcript.outputs), "each request should have started"


@requires(Capability.PAUSING)
def test_a_prompt_of_several_chunks_waits_for_a_slot(engine, prompts):
    engine.need_room(length := 2 * engine.shapes.chunk + 3, max_tokens=2)
    full = [Request(prompts.of_length(3), max_tokens=3 * engine.slots) for _ in range(engine.slots)]
    prove_pressure(engine, engine.run([*full, Request(prompts.of_length(length), max_tokens=2)]))


@requires(Capability.PAUSING)
@binding_volume
def test_requests_that_leave_a_block_of_the_volume_all_start(engine, prompts):
    """Each one's longest answer ends in the last block but one of its share. They are aborted early."""
    block = engine.shapes.block
    most = engine.shapes.volume // engine.slots - block - block // 2
    transcript = engine.verify(
        Request(prompts.of_length(SHORT), max_tokens=most, aborted_at=3 * engine.slots)
        for _ in range(engine.slots)
    )
    assert all(output.tokens for output in transcript.outputs), "each request should have started"


@requires(Capability.PAUSING)
@pytest.mark.vllm_engine(tight="volume", name="metrics", engine_args={"disable_log_stats": False})
def test_metrics_of_paused_requests(engine, prompts):
    """The long prompt's chunks have decode steps between them, and then all take turns to pause."""
    short = [Request(prompts.of_length(3), max_tokens=12 + row) for row in range(engine.slots - 1)]
    long = Request(prompts.of_length(engine.shapes.volume // engine.slots + 1), max_tokens=7)
    prove_pressure(engine, engine.run([*short, long]))
