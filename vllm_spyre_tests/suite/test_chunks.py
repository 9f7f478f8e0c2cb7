"""A prompt that takes several steps, and what happens between them."""

import pytest

from vllm_spyre_tests import Capability, Request, assert_matches_reference, requires
from vllm_spyre_tests.suite._inputs import SHORT, need_room, need_slots

pytestmark = requires(Capability.CHUNKED_PREFILL)


@pytest.fixture
def three_chunks(engine):
    length = 2 * engine.shapes.chunk + 9
    need_room(engine, length, 16)
    need_slots(engine, 2)
    return length


def test_decode_goes_on_between_chunks(engine, prompts, three_chunks):
    running = Request(prompts.of_length(SHORT), max_tokens=14)
    transcript = engine.run([running, Request(prompts.of_length(three_chunks), arrives_at=2)])
    assert_matches_reference(transcript)
    first, *_, last = transcript[1].prefill_steps
    assert any(first < step < last for step in transcript[0].token_steps), (
        "the running request should have got a token between the other's chunks"
    )


def test_request_arrives_between_chunks(engine, prompts, three_chunks):
    transcript = engine.run(
        [
            Request(prompts.of_length(three_chunks), max_tokens=12),
            Request(prompts.of_length(SHORT), arrives_at=1),
            Request(prompts.of_length(three_chunks - 20), arrives_at=2),
        ]
    )
    assert_matches_reference(transcript)
    assert (
        transcript[0].prefill_steps[0] < transcript[1].arrived <= transcript[0].prefill_steps[-1]
    ), "request 1 should have arrived between the chunks of request 0"


def test_request_leaves_between_chunks(engine, prompts, three_chunks):
    leaver = Request(prompts.of_length(SHORT), max_tokens=3)
    transcript = engine.run([leaver, Request(prompts.of_length(three_chunks), arrives_at=2)])
    assert_matches_reference(transcript)
    assert (
        transcript[1].prefill_steps[0]
        <= transcript[0].token_steps[-1]
        < transcript[1].prefill_steps[-1]
    ), "request 0 should have left between the chunks of request 1"


@pytest.mark.parametrize("beside", [False, True], ids=["alone", "beside_a_decode"])
def test_abort_mid_prefill(engine, prompts, three_chunks, beside):
    """The same prompt then comes again, and must not trust what was left half done."""
    prompt = prompts.of_length(three_chunks)
    transcript = engine.run(
        [
            Request(prompt, arrives_at=2, aborted_at=4),
            Request(prompts.of_length(SHORT), arrives_at=4),
            Request(prompt, arrives_at=5),
            *([Request(prompts.of_length(SHORT), max_tokens=16)] if beside else []),
        ]
    )
    assert_matches_reference(transcript)
    assert transcript[0].prefill_steps, "request 0 should have begun its prefill before the abort"
    assert not transcript[0].tokens, "request 0 should have been aborted before its first token"


def test_abort_of_a_neighbour_between_chunks(engine, prompts, three_chunks):
    neighbour = Request(prompts.of_length(SHORT), max_tokens=16, aborted_at=4)
    transcript = engine.run([neighbour, Request(prompts.of_length(three_chunks), arrives_at=2)])
    assert_matches_reference(transcript)
    assert (
        transcript[1].prefill_steps[0] < transcript[0].aborted <= transcript[1].prefill_steps[-1]
    ), "request 0 should have been aborted between the chunks of request 1"


@pytest.mark.sampling
def test_sampling_after_several_chunks(engine, prompts, three_chunks):
    """A chunk that gives no token takes no draw, and a penalty sees the whole prompt."""
    transcript = engine.run(
        [
            Request(prompts.of_length(three_chunks), temperature=1.2, seed=11),
            Request(prompts.of_length(three_chunks - 5), repetition_penalty=1.8),
            Request(prompts.of_length(three_chunks + 5), temperature=1.2, seed=12),
        ]
    )
    assert_matches_reference(transcript)
    assert all(len(output.prefill_steps) > 1 for output in transcript.outputs), (
        "each prompt should have taken several chunks"
    )
