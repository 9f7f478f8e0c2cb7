"""Each field of a request does what vLLM says, or is refused. The sampling settings have a file of
their own. A test skips if the installed vLLM lacks its field.
"""

import pytest

from vllm_spyre_tests import Capability, Constraint, Request, requires
from vllm_spyre_tests.suite._inputs import NATURAL, SHORT

_HARMLESS = {
    "flat_logprobs": True,
    "skip_clone": True,
    "stream_interval": 3,
    "spaces_between_special_tokens": False,
    "extra_args": {"unknown": 1},
    "vllm_xargs": {"unknown": 1},
    "user": "someone",
    "request_id": "some-request",
    "session_id": "some-session",
    "priority": 0,
    "return_prompt_text": True,
    "return_token_offsets": True,
}
"""None of these changes a token, or the text of an answer without special tokens."""
_REFUSED = {"suffix": "the end", "trace_decode_token_ids": [5, 6]}
"""vLLM refuses the first, and the second unless the engine is started for it."""


def verify_together(engine, prompts, interface):
    """Send the harmless fields in one request, and each refused field in one of its own."""
    text = NATURAL[0]
    plain = Request(prompts.encode(text), text=text, max_tokens=5, stream=True)
    if interface == "ChatCompletionRequest":
        messages = [{"role": "user", "content": "Hi"}]
        plain = Request(prompts.chat(messages), messages=messages, max_tokens=5)
    harmless, refused = (
        {name: value for name, value in table.items() if engine.takes(f"{interface}.{name}")}
        for table in (_HARMLESS, _REFUSED)
    )
    engine.inconclusive("the engine has none of the fields", unless=harmless)
    turned_down = [plain.but(extra_fields={n: v}, refused=True) for n, v in refused.items()]
    engine.verify([plain.but(extra_fields=harmless), *turned_down, plain])


def test_fields_that_change_no_answer(engine, prompts):
    verify_together(engine, prompts, "SamplingParams")


@pytest.mark.server
def test_fields_that_change_no_answer_over_http(engine, prompts):
    engine.need_field("CompletionRequest.prompt")
    verify_together(engine, prompts, "CompletionRequest")
    if prompts.has_chat_template:
        verify_together(engine, prompts, "ChatCompletionRequest")


def test_no_text_without_detokenize(engine, prompts):
    plain = Request(prompts.of_length(SHORT), max_tokens=4)
    engine.verify([plain.but(detokenize=False), plain])


def with_listed_ids(engine, plain):
    """The rows ask for different numbers of ids, beside one that asks for the likeliest."""
    rows = [(70, 9, 101), (), (33,)]
    engine.verify(
        plain.but(logprob_token_ids=ids, logprobs=len(ids) or 2, max_tokens=6 - row)
        for row, ids in enumerate(rows)
    )


def test_logprob_token_ids(engine, prompts):
    engine.need_field("SamplingParams.logprob_token_ids")
    with_listed_ids(engine, Request(prompts.of_length(SHORT)))


@pytest.mark.server
def test_logprob_token_ids_over_http(engine, prompts):
    engine.need_field("CompletionRequest.logprob_token_ids")
    with_listed_ids(engine, Request(prompts.of_length(SHORT)))


def with_a_repetition(engine, prompts):
    """A bias confines the answer to two tokens, and a penalty makes them take turns."""
    two = dict.fromkeys(prompts.encode("a", special=False) + prompts.encode("7", special=False), 99)
    plain = Request(prompts.of_length(SHORT), max_tokens=20, logit_bias=two, frequency_penalty=2.0)
    detections = [
        {"max_pattern_size": 2, "min_count": 3},
        {},
        {"max_pattern_size": 1, "min_count": 2},
    ]
    transcript = engine.verify(plain.but(repetition_detection=given) for given in detections)
    reasons = {output.finish_reason for output in transcript.outputs}
    engine.inconclusive("no answer repeated itself", unless="repetition" in reasons)


def test_repetition_detection(engine, prompts):
    engine.need_field("SamplingParams.repetition_detection")
    with_a_repetition(engine, prompts)


@pytest.mark.server
def test_repetition_detection_over_http(engine, prompts):
    engine.need_field("CompletionRequest.repetition_detection")
    with_a_repetition(engine, prompts)


@requires(Capability.PREFIX_CACHING)
def test_skip_reading_prefix_cache(engine, prompts):
    engine.need_field("SamplingParams.skip_reading_prefix_cache")
    length = 2 * engine.shapes.chunk - 3
    engine.need_room(length, max_tokens=2)
    first = Request(prompts.of_length(length), max_tokens=2)
    skipping = first.but(skip_reading_prefix_cache=True, phase=1)
    transcript = engine.verify([first, skipping, first.but(phase=2)])
    engine.inconclusive("the same prompt hit nothing either", unless=transcript[2].cached_tokens)


@pytest.mark.server
def test_fields_that_make_a_completions_prompt(engine, prompts):
    engine.need_field("CompletionRequest.add_special_tokens")
    text = NATURAL[0]
    plain = Request(prompts.encode(text), text=text, max_tokens=3)
    bare = prompts.encode(text, special=False)
    requests = [plain.but(prompt=bare, extra_fields={"add_special_tokens": False})]
    if engine.takes("CompletionRequest.truncation_side"):
        fields = {
            "truncate_prompt_tokens": 4,
            "truncation_side": "right",
            "add_special_tokens": False,
        }
        requests.append(plain.but(prompt=bare[:4], extra_fields=fields))
    engine.verify(requests)


@pytest.mark.server
def test_fields_that_make_a_chats_prompt(engine, prompts):
    engine.need_field("ChatCompletionRequest.continue_final_message")
    if not prompts.has_chat_template:
        pytest.skip("the model has no chat template")
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well,"}]
    closed = {"add_generation_prompt": False}
    requests = [
        Request(prompts.chat(messages, **fields), messages=messages, extra_fields=fields)
        for fields in (closed, closed | {"continue_final_message": True})
    ]
    renamed = {"max_tokens": None, "max_completion_tokens": 3}
    requests.append(Request(prompts.chat(messages), messages=messages, extra_fields=renamed))
    engine.need_room(len(requests[-1].prompt), 3)
    engine.verify(request.but(max_tokens=3) for request in requests)


@pytest.mark.server
@requires(Capability.STRUCTURED_OUTPUT)
def test_response_format(engine, prompts):
    engine.need_field("CompletionRequest.response_format")
    schema = {"type": "object", "properties": {"size": {"enum": ["S", "M"]}}, "required": ["size"]}
    described = {"type": "json_schema", "json_schema": {"name": "shirt", "schema": schema}}
    request = Request(
        prompts.of_length(SHORT),
        max_tokens=12,
        ignore_eos=False,
        constraint=Constraint(json_schema=schema),
        extra_fields={"structured_outputs": None, "response_format": described},
    )
    engine.verify([request])


@pytest.mark.server
def test_responses_api(engine, prompts):
    engine.need_field("ResponsesRequest.enable_response_messages")
    if not prompts.has_chat_template:
        pytest.skip("the model has no chat template")
    messages = [{"role": "user", "content": "Hi"}]
    plain = Request(prompts.chat(messages), messages=messages, responses_api=True, logprobs=None)
    engine.need_room(len(plain.prompt) + 1, plain.max_tokens)
    engine.verify([plain, plain.but(stream=True, temperature=1.5, top_k=4, top_p=0.9, seed=3)])
