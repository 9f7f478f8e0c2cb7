"""The OpenAI server gives Hugging Face's tokens, with the right text, usage and finish reason."""

import pytest

from vllm_spyre_tests import Capability, Constraint, Request, requires
from vllm_spyre_tests.suite._inputs import NATURAL, SHORT

pytestmark = pytest.mark.server
streaming = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
_COMPLETION_DEFAULT = 16
"""`/v1/completions` generates this many tokens if a request has no `max_tokens`."""


@pytest.fixture
def chat(engine, prompts):
    if not prompts.has_chat_template:
        pytest.skip("the model has no chat template")

    def request(*turns, **fields):
        roles = ("user", "assistant")
        messages = [{"role": roles[n % 2], "content": text} for n, text in enumerate(turns)]
        prompt = prompts.chat(messages)
        if (room := engine.room(len(prompt))) < 1:
            pytest.skip(f"the chat template takes {len(prompt)} tokens, which do not fit")
        return Request(prompt, messages=messages, **{"max_tokens": min(12, room), **fields})

    return request


@streaming
@pytest.mark.vllm_order("early")
def test_completions_from_text(engine, prompts, stream):
    texts = (*NATURAL, "  two spaces first")
    engine.verify(Request(prompts.encode(t), text=t, max_tokens=12, stream=stream) for t in texts)


@streaming
def test_chat(engine, chat, stream):
    turns = [["Name a colour."], ["Hi", "Hello!", "“Café” 東京 🎉?"]]
    engine.verify(chat(*texts, stream=stream, ignore_eos=False) for texts in turns)


def test_concurrent_clients(engine, prompts):
    """The arithmetic only scatters the lengths."""
    engine.verify(
        Request(
            prompts.of_length(3 + 7 * n % 40), max_tokens=4 + 5 * n % 11, arrives_at=n, stream=n % 2
        )
        for n in range(2 * engine.slots + 1)
    )


def test_streamed_equals_unstreamed(engine, prompts):
    request = Request(prompts.encode(NATURAL[2]), max_tokens=16)
    # Phase 1 is sent when phase 0 has ended.
    transcript = engine.verify([request, request.but(stream=True, phase=1)])
    whole, streamed = transcript.outputs
    if whole.tokens != streamed.tokens:
        engine.inconclusive("a near-tie took the two answers apart")
    assert (whole.text, whole.usage) == (streamed.text, streamed.usage), (
        "a stream should give the text and usage of a whole response"
    )


@streaming
def test_split_characters_and_special_tokens(engine, prompts, stream):
    """A bias confines the answer to the pieces of these characters, and a penalty mixes them."""
    pieces = [*prompts.encode(" “🎉”東 é"), *prompts.eos]
    request = Request(
        prompts.of_length(SHORT),
        max_tokens=20,
        logit_bias=dict.fromkeys(pieces, 30),
        frequency_penalty=2.0,
        stream=stream,
    )
    transcript = engine.verify([request, request.but(skip_special_tokens=False, phase=1)])
    assert set(transcript[0].tokens) <= set(pieces), (
        "the bias should have confined the answer to these pieces"
    )


@pytest.mark.sampling
def test_sampling_over_http(engine, prompts):
    hot = {"temperature": 1.8, "seed": 6}
    rows = [
        hot,
        hot | {"top_k": 3},
        hot | {"top_p": 0.3},
        hot | {"n": 2},
        {"repetition_penalty": 0.5},
    ]
    rows += [{"frequency_penalty": -2.0}, {"presence_penalty": -2.0}, {"temperature": 1.0}, {}]
    common = list(prompts.encode(" the and of, to a"))
    delayed_stop = {"min_tokens": 5, "stop_token_ids": common, "phase": 2}
    rows += [hot | {"min_p": 0.5, "phase": 1}, delayed_stop]
    delayed_stop["logit_bias"] = {common[-1]: 100}  # so it stops as soon as `min_tokens` allows
    engine.verify(Request(prompts.of_length(SHORT), max_tokens=12, **row) for row in rows)


@pytest.mark.sampling
@streaming
def test_stops_over_http(engine, prompts, stream):
    plain = Request(prompts.encode(NATURAL[0]), max_tokens=16)
    answer = engine.baseline([plain])[0]
    letters = [letter for letter in answer.text[:-2] if letter.isascii() and letter.isprintable()]
    stops = [
        {"stop_token_ids": [answer.tokens[6]]},
        *({"stop": [letter]} for letter in letters[-1:]),
    ]
    transcript = engine.verify(plain.but(stream=stream, **stop) for stop in stops)
    if any(output.finish_reason != "stop" for output in transcript.outputs):
        engine.inconclusive("a near-tie took the answer past its stop")


@pytest.mark.sampling
@requires(Capability.STRUCTURED_OUTPUT)
def test_structured_output_over_http(engine, prompts):
    plain = Request(prompts.of_length(SHORT), max_tokens=16)
    bound = plain.but(constraint=Constraint(choice=("zebra", "quartz")), ignore_eos=False)
    engine.verify([plain, bound])


def test_completion_without_max_tokens(engine, prompts):
    request = Request(
        prompts.of_length(SHORT), max_tokens=_COMPLETION_DEFAULT, omit_max_tokens=True
    )
    engine.verify([request])


def open_ended(engine, chat):
    """Make a chat that sends no `max_tokens`, so its answer may run up to `max_model_len`.

    To keep the answer short, the question grows until 32 more tokens would leave room for under 8.
    """
    if engine.external:  # a server that someone else started
        pytest.skip("it needs the server's shapes, and --base-url gives none")
    room = 0
    for words in range(0, engine.shapes.context, 7):
        longer = chat("Go on." + " go" * words, omit_max_tokens=True)
        if engine.room(len(longer.prompt) + 32) < 8 and room:
            break
        request, room = longer, engine.room(len(longer.prompt))
    return request.but(max_tokens=room)


def test_chat_without_max_tokens(engine, chat):
    engine.verify([open_ended(engine, chat)])


def test_stream_without_max_tokens_beside_one_with(engine, chat):
    requests = [chat("Name a colour.", stream=True), open_ended(engine, chat).but(stream=True)]
    engine.verify(requests)


def test_client_disconnects_mid_stream(engine, prompts):
    leaver = Request(prompts.of_length(SHORT), max_tokens=min(engine.room(SHORT), 20), aborted_at=2)
    stayer = Request(prompts.of_length(SHORT), max_tokens=16)
    engine.verify([leaver, stayer, stayer.but(phase=1)])


def hang_up(engine, request):
    if engine.external:
        pytest.skip("other clients of a running server would be in its counts too")
    engine.need_room(len(request.prompt), 96)
    transcript = engine.verify([request.but(max_tokens=96, aborted_at=2)])
    # `abandoned` has the server's count of the tokens that it generated after the hang-up.
    if transcript[0].abandoned is None:
        engine.inconclusive("the server gave no count of its tokens", unreadable="metrics")


def test_server_stops_when_the_client_hangs_up(engine, prompts):
    hang_up(engine, Request(prompts.of_length(SHORT)))


def test_server_stops_when_a_chat_client_hangs_up(engine, chat):
    hang_up(engine, chat("Name a colour."))


def test_invalid_requests_get_a_400(engine, prompts):
    valid = Request(prompts.of_length(SHORT))
    invalid = [valid.but(refused=True, temperature=-1.0), valid.but(refused=True, top_p=2.0)]
    if context := engine.facts.context:
        invalid.append(Request(prompts.of_length(context + 1), refused=True))
    transcript = engine.verify([valid, *invalid, valid.but(phase=1)])
    assert all(transcript[n + 1].refusal for n in range(len(invalid))), (
        "each invalid request should have got the status 400"
    )
