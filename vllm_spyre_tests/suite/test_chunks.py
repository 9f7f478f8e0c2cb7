"""A prompt that is prefilled in several chunks (`max_num_batched_tokens`) gets the right answer,
whatever happens between them.
"""

import pytest

from vllm_spyre_tests import Capability, Request, requires
from vllm_spyre_tests.suite._inputs import SHORT

pytestmark = requires(Capability.CHUNKED_PREFILL)


@pytest.fixture
def three_chunks(engine):
    """Give a prompt length that takes three chunks."""
    length = 2 * engine.shapes.chunk + 9
    engine.need_room(length, 16)
    engine.need_slots(2)
    return length


@pytest.mark.vllm_order("early")
def test_decode_goes_on_between_chunks(engine, prompts, three_chunks):
    running = Request(prompts.of_length(SHORT), max_tokens=14)
    # `arrives_at`, `prefill_steps` and `token_steps` count engine steps. `transcript[i]` is the
    # output of request i.
    transcript = engine.verify([running, Request(prompts.of_length(three_chunks), arrives_at=2)])
    first, *_, last = transcript[1].prefill_steps
    assert any(first < step < last for step in transcript[0].token_steps), (
        "the running request should have got a token between the other's chunks"
    )


def test_request_arrives_between_chunks(engine, prompts, three_chunks):
    transcript = engine.verify(
        [
            Request(prompts.of_length(three_chunks), max_tokens=12),
            Request(prompts.of_length(SHORT), arrives_at=1),
            Request(prompts.of_length(three_chunks - 20), arrives_at=2),
        ]
    )
    engine.inconclusive(
        "request 1 did not arrive between the chunks of request 0",
        unless=transcript[0].prefill_steps[0]
        < transcript[1].arrived
        <= transcript[0].prefill_steps[-1],
    )


def test_request_leaves_between_chunks(engine, prompts, three_chunks):
    leaver = Request(prompts.of_length(SHORT), max_tokens=3)
    transcript = engine.verify([leaver, Request(prompts.of_length(three_chunks), arrives_at=2)])
    engine.inconclusive(
        "request 0 did not leave between the chunks of request 1",
        unless=transcript[1].prefill_steps[0]
        <= transcript[0].token_steps[-1]
        < transcript[1].prefill_steps[-1],
    )


@pytest.mark.parametrize("beside", [False, True], ids=["alone", "beside_a_decode"])
@pytest.mark.vllm_order("early")
def test_abort_mid_prefill(engine, prompts, three_chunks, beside):
    """The aborted prompt comes again, and must not reuse what was left half done."""
    prompt = prompts.of_length(three_chunks)
    transcript = engine.verify(
        [
            Request(prompt, arrives_at=2, aborted_at=4),
            Request(prompts.of_length(SHORT), arrives_at=4),
            Request(prompt, arrives_at=5),
            *([Request(prompts.of_length(SHORT), max_tokens=16)] if beside else []),
        ]
    )
    if not transcript[0].prefill_steps:
        engine.inconclusive("request 0 was aborted before its prefill")
    if transcript[0].tokens:
        engine.inconclusive("request 0 was aborted after its first token")


def test_abort_of_a_neighbour_between_chunks(engine, prompts, three_chunks):
    neighbour = Request(prompts.of_length(SHORT), max_tokens=16, aborted_at=4)
    transcript = engine.verify([neighbour, Request(prompts.of_length(three_chunks), arrives_at=2)])
    engine.inconclusive(
        "request 0 was not aborted between the chunks of request 1",
        unless=transcript[1].prefill_steps[0]
        < transcript[0].aborted
        <= transcript[1].prefill_steps[-1],
    )


@pytest.mark.sampling
def test_sampling_after_several_chunks(engine, prompts, three_chunks):
    """A chunk that gives no token uses no random number, and a penalty sees the whole prompt."""
    transcript = engine.verify(
        [
            Request(prompts.of_length(three_chunks), temperature=1.2, seed=11),
            Request(prompts.of_length(three_chunks - 5), repetition_penalty=1.8),
            Request(prompts.of_length(three_chunks + 5), temperature=1.2, seed=12),
        ]
    )
    if not all(len(output.prefill_steps) > 1 for output in transcript.outputs):
        engine.inconclusive("a prompt took only one chunk")
