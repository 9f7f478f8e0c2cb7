"""A server that misbehaves gets one line with the cause. None of these serves a right token."""

import json
import time

import pytest

from tests.kit import HEADER, serving
from vllm_spyre_tests import Request
from vllm_spyre_tests._engines.base import StartFailed, Throttled
from vllm_spyre_tests._engines.http import Driver
from vllm_spyre_tests._engines.server import RunningServer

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


def check(warm, url, *arguments):
    test = warm.write("test_it.py", HEADER + _TEST)
    return warm(
        "check", "--base-url", url, "--model", "tiny-llama", test, *arguments, VLLM_API_KEY=KEY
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
        running = RunningServer(f"{url}/v1", asked, "decoder", 30)
        running.close()
    assert running._driver.model == chosen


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
        RunningServer(f"{url}/v1", "m", "decoder", 30)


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
        running = RunningServer(f"{url}/v1", "m", "decoder", 2)
        breakdown = running.run([Request([1], stream=True)]).breakdown
        running.close()
    assert (breakdown.kind, words in breakdown.cause) == ("hang", True)


def test_a_429_is_waited_out():
    answers = [too_many, saying("A"), *[too_many] * 4]
    with server(lambda handler: answers.pop(0)(handler)) as url:
        running = RunningServer(f"{url}/v1", "m", "decoder", 30)
        assert running.run([Request([1])])[0].tokens == (65,)
        with pytest.raises(Throttled):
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


@pytest.mark.parametrize("where", ["text", "error", "list"])
def test_the_key_is_in_no_output(warm, where):
    def refuse(handler):
        handler.reply({"error": {"message": handler.headers["Authorization"]}}, 500)

    models = [{"id": KEY}, {"id": "other"}] if where == "list" else _ONE_MODEL
    with server(refuse if where == "error" else saying(KEY), models) as url:
        result = check(warm, url, "-l", "--tb=long", "--junitxml=report/junit.xml")
    stored = [path.read_text() for path in result.folder.rglob("*.*") if path.is_file()]
    assert "[API key]" in json.dumps(result.report["cases"][0])
    assert not any(KEY[:12] in text or KEY[-12:] in text for text in [result.output, *stored])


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
        client = Driver(f"{url}/v1", "decoder", 30, ours=True)
        client.model = "m"
        counts = client.run([Request([1, 2], max_tokens=1)]).counts
    assert (counts and counts.preemptions) == preemptions
