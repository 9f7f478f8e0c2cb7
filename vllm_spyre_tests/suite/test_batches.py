"""A request gets the same answer however full its batch is."""

import pytest

from vllm_spyre_tests import Capability, Request, requires
from vllm_spyre_tests.suite._inputs import NATURAL, SHORT, prove_together


def test_one_request(engine, prompts):
    engine.verify([Request(prompts.of_length(SHORT), max_tokens=16)])


@pytest.mark.architecture
def test_longest_prompt(engine, prompts):
    """Sliding windows and rotary scaling show only far into a sequence."""
    prompt = prompts.of_length(engine.longest_prompt(max_tokens=8))
    engine.verify([Request(prompt)])


def test_full_batch(engine, prompts):
    # A slot is one of the `max_num_seqs` places in the batch.
    slots = engine.slots
    # The first request must outlast all the prefills. `room` is the most tokens after a prompt.
    tokens = min(engine.room(SHORT + 1), max(12, slots + 2))
    transcript = engine.verify(
        Request(prompts.of_length(5 + n % 9), max_tokens=tokens) for n in range(slots)
    )
    assert transcript.largest_batch == slots, "every slot should have decoded in one step"


def test_part_filled_batch(engine, prompts):
    engine.need_slots(2)
    count = min(engine.slots - 1, 5)
    transcript = engine.verify(Request(prompts.of_length(SHORT - n)) for n in range(count))
    prove_together(engine, transcript, *range(count))


def test_more_requests_than_slots(engine, prompts):
    count = 2 * engine.slots + 1
    transcript = engine.verify(Request(prompts.of_length(3 + 5 * n % 13)) for n in range(count))
    assert transcript[-1].token_steps[0] >= transcript[0].token_steps[-1], (
        "the last request should have waited for a slot"
    )


def test_each_request_has_its_own_max_tokens(engine, prompts):
    engine.verify(Request(prompts.of_length(SHORT), max_tokens=n) for n in (9, 1, 16, 2, 5))


@pytest.mark.vllm_order("early")
def test_prompts_of_one_and_two_tokens(engine, prompts):
    engine.verify(Request(prompts.of_length(n)) for n in (1, SHORT, 2))


def test_identical_requests(engine, prompts):
    engine.verify([Request(prompts.of_length(SHORT))] * 3)


@pytest.mark.architecture
def test_special_tokens_inside_a_prompt(engine, prompts):
    """Ids that look like padding are real tokens when a prompt holds them."""
    special_ids = [0, *prompts.eos, 0]
    inside = prompts.of_length(
        SHORT + len(special_ids), start=[*prompts.of_length(4), *special_ids]
    )
    engine.verify([Request(inside), Request([*special_ids, *prompts.of_length(4), *special_ids])])


@pytest.mark.architecture
def test_text_prompts(engine, prompts):
    engine.verify(Request(prompts.encode(t), text=t, skip_special_tokens=False) for t in NATURAL)


@pytest.mark.architecture
def test_chat_messages(engine, prompts):
    if not prompts.has_chat_template:
        pytest.skip("the model has no chat template")
    messages = [{"role": "user", "content": "Name a colour."}]
    prompt = prompts.chat(messages)
    engine.need_room(len(prompt), 4)
    engine.verify([Request(prompt, messages=messages, max_tokens=4)])


@pytest.mark.vllm_order("early")
def test_number_of_logprobs(engine, prompts):
    engine.verify(Request(prompts.of_length(SHORT), logprobs=n) for n in (1, None, 20, 0))


def test_no_logprobs(engine, prompts):
    engine.verify(Request(prompts.of_length(n), logprobs=None, max_tokens=16) for n in (4, 9, 15))


def test_stop_at_eos(engine, prompts):
    """One request ends at EOS, beside a copy of it that ignores EOS."""
    if not prompts.eos:
        pytest.skip("the model has no EOS token")
    budget = min(20, engine.room(engine.shapes.block))
    questions = [f"{a} + {b} = ? Answer with one word." for a in (1, 2) for b in (2, 3)]
    if prompts.has_chat_template:
        candidates = [prompts.chat([{"role": "user", "content": text}]) for text in questions]
    else:
        candidates = [prompts.encode(text) for text in questions]
    candidates += [prompts.of_length(SHORT) for _ in range(16)]
    candidates = [prompt for prompt in candidates if engine.room(len(prompt)) >= budget]
    ending = None
    while candidates and not ending:
        tried = [Request(prompt, max_tokens=budget, ignore_eos=False) for prompt in candidates[:4]]
        # A baseline is a run whose purpose is only to learn the answers.
        baseline, candidates = engine.baseline(tried), candidates[4:]
        ending = next((r for i, r in enumerate(tried) if len(baseline[i].tokens) < budget), None)
    if not ending:  # the model does not end by itself, so make EOS its likeliest token
        ending = tried[0].but(logit_bias={prompts.eos[0]: 100})
    transcript = engine.verify([ending, ending.but(ignore_eos=True)])
    if transcript[0].tokens[-1] not in prompts.eos:
        engine.inconclusive("the answer did not reach EOS this time")


def test_request_too_long_is_refused(engine, prompts):
    too_long = max(engine.shapes.context, engine.longest_prompt()) + 1
    engine.verify(
        [
            Request(prompts.of_length(SHORT)),
            Request(prompts.of_length(too_long), max_tokens=1, refused=True, arrives_at=2),
            # Phase 1 starts when the requests above have ended.
            Request(prompts.of_length(SHORT), phase=1),
        ]
    )


def test_answer_too_long_is_refused(engine, prompts):
    """The prompt fits, and one token more than there is room for does not."""
    if engine.caps_max_tokens:
        pytest.skip("this backend cuts such an answer short")
    length = engine.longest_prompt() - 1
    fits = Request(prompts.of_length(length), max_tokens=2, phase=1)
    too_long = fits.but(max_tokens=engine.room(length) + 1, refused=True, phase=0)
    engine.verify([too_long, fits])


def test_short_prompts_that_ask_for_too_much(engine, prompts):
    """Padding lowers the limit on `max_tokens`. Requests over it arrive while another decodes."""
    if engine.caps_max_tokens:
        pytest.skip("this backend cuts such an answer short")
    lengths = (SHORT, engine.shapes.block, engine.shapes.block + 1)
    too_long = (
        Request(prompts.of_length(n), max_tokens=engine.room(n) + 1, refused=True, arrives_at=2)
        for n in lengths
        if engine.room(n) > 0
    )
    engine.verify([Request(prompts.of_length(SHORT)), *too_long])


@requires(Capability.WARMUP_SHAPES)
def test_every_warmup_shape_in_full(engine, prompts):
    """Static batching compiles a fixed set of shapes: (prompt length, new tokens, batch size)."""
    transcript = engine.verify(
        Request(prompts.of_length(length - row % 2), max_tokens=new, phase=phase)
        for phase, (length, new, batch) in enumerate(engine.shapes.warmup)
        for row in range(batch)
    )
    assert transcript.largest_batch == engine.slots, (
        "the largest warm-up shape should have run with a full batch"
    )


@requires(Capability.WARMUP_SHAPES)
def test_requests_for_several_shapes_at_once(engine, prompts):
    edges = sorted(length for length, _, _ in engine.shapes.warmup)
    lengths = [*(edge + 1 for edge in edges[:-1]), 3, *edges, SHORT]
    engine.verify(Request(prompts.of_length(n), max_tokens=6) for n in lengths)
