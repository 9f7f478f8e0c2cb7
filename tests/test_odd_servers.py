"""A server that misbehaves gets one line with the cause. None of these serves a right token."""

import json
import time
from pathlib import Path

import pytest

from tests import honest
from tests.kit import HEADER, serving
from vllm_spyre_tests import Output, Request, Transcript
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._vllm import Driver, NoAnswer, RunningServer, StartFailed

KEY = "a-key-that-must-stay-secret"
_ONE_MODEL = [{"id": "m"}]
_TEST = """
import os

@pytest.mark.server
@pytest.mark.parametrize("number", range(2))
def test_it(engine, prompts, number):
    held = os.environ["VLLM_API_KEY"]
    assert_matches_reference(engine.run([Request([1, 2], max_tokens=1, logprobs=None)]))

@pytest.mark.server
def test_own_assertion(engine):
    held = os.environ["VLLM_API_KEY"]
    assert not held
"""
_TWO = """
@pytest.mark.server
def test_two(engine):
    engine.run([Request([1], max_tokens=1, logprobs=None)] * 2)
"""


def server(complete, models=_ONE_MODEL):
    return serving(lambda h: h.reply({"data": models}) if "models" in h.path else complete(h))


def endless(event):
    def complete(handler):
        handler.send_response(200)
        handler.send_header("Content-Type", "text/event-stream")
        handler.end_headers()
        for _ in range(60_000):
            handler.wfile.write(f"{event}\n\n".encode())
            time.sleep(0.001)

    return complete


def saying(text):
    choice = {"index": 0, "text": text, "token_ids": [65], "finish_reason": "length"}
    return lambda handler: handler.reply({"choices": [choice]})


def too_many(handler):
    handler.reply({}, 429, Retry_After=0)


def check(warm, url, *arguments, key=KEY):
    test = warm.write("test_it.py", HEADER + _TEST)
    return warm(
        "check", "--base-url", url, "--model", "tiny-llama", test, *arguments, VLLM_API_KEY=key
    )


@pytest.mark.parametrize(
    ("asked", "models", "chosen"),
    [
        ("b", [{"id": "a", "root": "b"}, {"id": "b", "root": "b"}], "b"),
        ("o/m", [{"id": "a", "root": "o/m"}, {"id": "b", "root": "o/m"}], "a"),
        ("o/m", [{"id": "a", "root": "/m"}, {"id": "b", "root": "/m"}], "a"),
        ("o/m", [{"id": "lora", "root": "/l", "parent": "a"}, {"id": "a", "root": "/m"}], "a"),
        ("a", [{"object": "model"}, {"id": "a", "max_model_len": "?"}], "a"),
    ],
)
def test_one_of_several_served_names_is_chosen(asked, models, chosen):
    with server(None, models) as url:
        running = RunningServer(f"{url}/v1", asked, "decoder", 30, FEATURES)
        running.close()
    assert running.model == chosen


@pytest.mark.parametrize(
    ("models", "words"),
    [
        ([{"id": "a"}, {"id": "b"}], "serves .'a', 'b'., and not 'm'"),
        ([{"object": "model"}], "no model with an id"),
        ([], "no model with an id"),
        (["m"], "did not list"),
        (None, "did not list"),
    ],
)
def test_a_list_without_the_model_is_a_failed_start(models, words):
    with server(None, models) as url, pytest.raises(StartFailed, match=words):
        RunningServer(f"{url}/v1", "m", "decoder", 30, FEATURES)


@pytest.mark.long
@pytest.mark.parametrize(
    ("event", "words"),
    [
        (": ping", "no token"),
        ('data: {"choices": [{"index": 0, "text": ""}]}', "no token"),
        ('data: {"choices": [{"index": 0, "token_ids": [5]}]}', "far past its max_tokens"),
    ],
)
def test_an_endless_stream_is_cut_off(event, words):
    with server(endless(event)) as url:
        running = RunningServer(f"{url}/v1", "m", "decoder", 2, FEATURES)
        crash = running.run([Request([1], stream=True)]).crash
        running.close()
    assert (crash.kind, words in crash.cause) == ("hang", True)


def test_a_long_prompt_gets_more_time():
    def slowly(handler):
        time.sleep(1.5)
        saying("A")(handler)

    with server(slowly) as url:
        running = RunningServer(f"{url}/v1", "m", "decoder", 1, FEATURES)
        assert running.run([Request([1] * 40_960)])[0].tokens == (65,)
        running.close()


def test_a_429_is_waited_out():
    answers = [too_many, saying("A"), *[too_many] * 4]
    with server(lambda handler: answers.pop(0)(handler)) as url:
        running = RunningServer(f"{url}/v1", "m", "decoder", 30, FEATURES)
        assert running.run([Request([1])])[0].tokens == (65,)
        with pytest.raises(NoAnswer):
            running.run([Request([1])])
        running.close()


def test_a_lasting_429_is_neither_a_crash_nor_a_pass(warm):
    with server(too_many) as url:
        result = check(warm, url, "-k", "not assertion")
    assert (result.code, result.report["summary"]["inconclusive"]) == (5, 2)
    assert ("429" in result.output, "crash" in result.output) == (True, False)


def test_a_lone_surrogate_fails_its_test_and_the_run_goes_on(warm):
    with server(saying("\ud83d")) as url:
        result = check(warm, url, "-k", "not assertion")
    assert (result.code, result.report["complete"]) == (1, True)
    assert all("text" in case["findings"] for case in result.report["cases"])


def test_a_429_on_one_request_hides_no_wrong_answer_of_another(warm):
    answers = [saying("not what the id spells"), *[too_many] * 4]
    with server(lambda handler: answers.pop(0)(handler)) as url:
        test = warm.write("test_two.py", HEADER + _TWO)
        result = warm("check", "--base-url", url, "--model", "tiny-llama", test)
    (case,) = result.report["cases"]
    assert (result.code, "text" in case["findings"], "output" in case["findings"]) == (
        1,
        True,
        False,
    )


def page(handler):
    handler.reply(b"<!doctype html><title>Log in</title>", Content_Type="text/html")


@pytest.mark.parametrize(
    "fields", [{}, {"stream": True}, {"messages": [{"role": "user", "content": "a"}]}]
)
def test_a_page_in_place_of_an_answer_is_named(fields):
    with server(page) as url:
        running = RunningServer(f"{url}/v1", "m", "decoder", 30, FEATURES)
        cause = running.run([Request([1], **fields)]).crash.cause
        running.close()
    assert "no JSON object, and starts '<!doctype html>" in cause
    with serving(page) as url, pytest.raises(StartFailed, match="no JSON object"):
        RunningServer(f"{url}/v1", "m", "decoder", 30, FEATURES)


def answer_to(choice, **fields):
    with server(lambda handler: handler.reply({"choices": [choice]})) as url:
        running = RunningServer(f"{url}/v1", "m", "decoder", 30, FEATURES)
        try:
            return running.run([Request([1], max_tokens=1, **fields)])[0]
        finally:
            running.close()


def test_ids_beside_the_text_are_read_as_llama_cpp_gives_them():
    entry = {"id": 65, "token": "A", "bytes": [65], "logprob": -0.5}
    logprobs = {"content": [entry | {"top_logprobs": [entry]}]}
    output = answer_to({"text": "A", "logprobs": logprobs, "finish_reason": "length"}, logprobs=1)
    assert (output.tokens, output.logprobs) == ((65,), ({65: -0.5},))


@pytest.mark.parametrize(
    "logprobs",
    [None, {"tokens": ["A"], "token_logprobs": [-0.5], "top_logprobs": [], "text_offset": [-1]}],
)
def test_tokens_as_text_alone_as_sglang_gives_them_cannot_be_judged(logprobs):
    with pytest.raises(NoAnswer, match="needs their ids"):
        answer_to({"index": 0, "text": "A", "logprobs": logprobs, "matched_stop": None})


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_a_replys_reasoning_is_kept(key):
    output = answer_to({"index": 0, "token_ids": [65], "message": {key: "A", "content": None}})
    assert (output.reasoning, output.text) == ("A", "")


@pytest.mark.parametrize(
    ("reasoning", "said", "answer"),
    [
        ("so", "yes", "holds"),
        ("so", "no", "fails"),
        ("oh", "yes", "fails"),
        ("so", "es", "cannot tell"),
    ],
)
def test_reasoning_and_text_together_are_what_the_ids_spell(tiny, reasoning, said, answer):
    ids = tiny.encode("<think>so</think> yes", special=False)
    output = Output(request=0, tokens=ids, text=said, reasoning=reasoning, finish_reason="length")
    request = Request([1], max_tokens=len(ids), logprobs=None)
    result = honest.verdict(tiny, Transcript(requests=[request], outputs=[output]))
    assert honest.answers(result)["text"] == answer


def test_a_short_key_that_the_model_spells_is_its_own_word(warm):
    with server(saying("A")) as url:
        result = check(warm, url, "-k", "not assertion", key="A")
    assert not any("text" in case["findings"] for case in result.report["cases"])


@pytest.mark.long
@pytest.mark.parametrize("key", [KEY, "k3y-z"])
@pytest.mark.parametrize("where", ["text", "error", "list"])
def test_the_key_is_in_no_output(warm, where, key):
    def refuse(handler):
        handler.reply({"error": {"message": handler.headers["Authorization"]}}, 500)

    models = [{"id": key}, {"id": "other"}] if where == "list" else _ONE_MODEL
    with server(refuse if where == "error" else saying(key), models) as url:
        result = check(warm, url, "-l", "--tb=long", "--junitxml=report/junit.xml", key=key)
    stored = [path.read_text() for path in result.folder.rglob("*.*") if path.is_file()]
    assert "[API key]" in json.dumps(result.report["cases"][0])
    assert not any(key[:12] in text or key[-12:] in text for text in [result.output, *stored])


@pytest.mark.parametrize(
    ("page", "preemptions"), [(b"vllm:num_preemptions_total 2", 2), (b"", None)]
)
def test_counters_that_the_first_request_makes_start_from_zero(page, preemptions):
    pages = [b""]

    def answer(handler):
        if handler.path == "/metrics":
            return handler.reply(pages[-1], Content_Type="text/plain")
        pages.append(page)
        return handler.reply({"error": {"message": "no"}}, 400)

    with server(answer) as url:
        client = Driver(f"{url}/v1", "decoder", 30, folder=Path(), features=FEATURES)
        client.model = "m"
        counts = client.run([Request([1, 2], max_tokens=1)]).counts
    assert (counts and counts.preemptions) == preemptions
