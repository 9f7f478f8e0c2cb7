"""Each token of a prompt gets the model's logprobs, however the prompt is cut up or cached."""

import pytest

from vllm_spyre_tests import Capability, Request, requires
from vllm_spyre_tests.suite._inputs import SHORT

requires_prompt_logprobs = requires(Capability.PROMPT_LOGPROBS)


@pytest.fixture
def top(engine):
    """Give the number of prompt logprobs to ask for. In 16 bits, more show smaller faults."""
    return 3 if engine.precision == "float32" else 20


def test_prompt_logprobs_are_given_or_refused(engine, prompts, top):
    """A backend without prompt logprobs may refuse, and must still get the other request right."""
    asking = Request(prompts.of_length(SHORT), prompt_logprobs=top, arrives_at=1)
    engine.verify([Request(prompts.of_length(SHORT)), asking])


@requires_prompt_logprobs
def test_prompt_logprobs_in_a_changing_batch(engine, prompts, top):
    rows = [  # the prompt's length, `prompt_logprobs`, and the engine step of its arrival
        (SHORT, None, 0),
        (SHORT + 5, top, 0),
        (1, top, 1),
        (2, 1, 1),
        (SHORT, 0, 3),
        (7, 20, 4),
    ]
    requests = [
        Request(prompts.of_length(length), prompt_logprobs=count, arrives_at=step)
        for length, count, step in rows
    ]
    requests[1] = requests[1].but(temperature=1.5, seed=1, presence_penalty=2.0, max_tokens=3)
    engine.verify(requests)


@requires_prompt_logprobs
@requires(Capability.CHUNKED_PREFILL)
@pytest.mark.parametrize("beside", [0, 1], ids=["alone", "beside_a_decode"])
def test_prompt_logprobs_across_chunks(engine, prompts, top, beside):
    """The last token of a chunk (`max_num_batched_tokens`) gives the logprobs of the next chunk's
    first. Each phase (a group of requests) ends before the next is sent.
    """
    chunk = engine.shapes.chunk
    engine.need_room(2 * chunk + 2, 2)
    requests = []
    for phase, length in enumerate((chunk, chunk + 1, 2 * chunk + 2)):
        asking = Request(prompts.of_length(length), prompt_logprobs=top, max_tokens=2, phase=phase)
        if beside:
            requests.append(Request(prompts.of_length(SHORT), phase=phase))
        requests.append(asking.but(arrives_at=beside))
    transcript = engine.verify(requests)
    engine.inconclusive(
        "the last prompt took fewer than three chunks", unless=len(transcript[-1].prefill_steps) > 2
    )


@requires_prompt_logprobs
@requires(Capability.CHUNKED_PREFILL)
def test_prompt_logprobs_after_an_abort_between_chunks(engine, prompts, top):
    length = 2 * engine.shapes.chunk + 2
    engine.need_room(length, 2)
    asking = Request(prompts.of_length(length), prompt_logprobs=top, max_tokens=2)
    other = asking.but(prompt=prompts.of_length(length - 1), arrives_at=1)
    transcript = engine.verify([asking.but(aborted_at=1), other])
    if transcript[0].aborted is None:
        engine.inconclusive("it was not aborted between chunks")


@requires_prompt_logprobs
@requires(Capability.PREFIX_CACHING)
def test_prompt_logprobs_of_a_cached_prompt(engine, prompts, top):
    """The cache holds no logits, so the cached tokens must be computed again."""
    length = 2 * engine.shapes.chunk + 3
    engine.need_room(length, 2)
    plain = Request(prompts.of_length(length), max_tokens=2)
    transcript = engine.verify([plain, plain.but(prompt_logprobs=top, phase=1), plain.but(phase=2)])
    engine.inconclusive("the prompt was not in the cache", unless=transcript[2].cached_tokens)


@requires_prompt_logprobs
@pytest.mark.server
def test_prompt_logprobs_over_http(engine, prompts, top):
    lengths = [SHORT, min(2 * engine.shapes.chunk + 2, engine.longest_prompt(8))]
    requests = [Request(prompts.of_length(length), prompt_logprobs=top) for length in lengths]
    if prompts.has_chat_template:
        messages = [{"role": "user", "content": "Name a colour."}]
        requests.append(Request(prompts.chat(messages), messages=messages, prompt_logprobs=top))
    engine.verify([*requests, Request(prompts.of_length(SHORT), stream=True)])
