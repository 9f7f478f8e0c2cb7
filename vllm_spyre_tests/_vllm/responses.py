"""Send a request to the Responses API, and put the reply into the form of a chat's.

`enable_response_messages` makes vLLM return the token ids, by which the answer is judged.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._vllm.hooks import HttpCall
from vllm_spyre_tests._vllm.payloads import parsed

_FINISH_REASONS = {"completed": "stop", "incomplete": "length"}
_LAST_EVENTS = ("response.completed", "response.incomplete")
_Json = dict[str, Any]


def arguments(request: Request, call: HttpCall) -> _Json:
    """Return the arguments for the openai client's `create`."""
    body: _Json = call.params | {"enable_response_messages": True, "store": False}
    body["max_output_tokens"] = body.pop("max_tokens")
    del body["logprobs"]
    if tools := body.get("tools"):
        body["tools"] = [{"type": "function", **tool["function"]} for tool in tools]
    given = {"model": call.model, "input": call.messages, "stream": request.stream}
    return given | {"extra_body": body, "extra_headers": call.headers}


def chunks(client: Any, given: _Json) -> Iterator[_Json]:
    """Send the request, and yield its reply as the chunks of a chat's stream."""
    raw = client.responses.with_raw_response.create(**given)
    if not given["stream"]:
        yield from _chunks_of_a_response(parsed(raw.text))
        return
    with raw.parse() as stream:
        yield from _chunks_of_a_stream(event.to_dict(warnings=False) for event in stream)


def _chunks_of_a_response(response: _Json) -> Iterator[_Json]:
    for number, item in enumerate(response["output"]):
        text = "".join(part["text"] for part in item.get("content") or ())
        if item["type"] == "function_call":
            yield _call(number, name=item["name"], arguments=item["arguments"])
        else:
            yield _delta({"reasoning" if item["type"] == "reasoning" else "content": text})
    yield _ending(response)


def _chunks_of_a_stream(events: Iterable[_Json]) -> Iterator[_Json]:
    """Only the deltas count, and not the whole text that the last event repeats."""
    for event in events:
        match event["type"]:
            case "response.reasoning_text.delta":
                yield _delta({"reasoning": event["delta"]})
            case "response.output_text.delta":
                yield _delta({"content": event["delta"]})
            case "response.output_item.added" if event["item"]["type"] == "function_call":
                yield _call(event["output_index"], name=event["item"]["name"])
            case "response.function_call_arguments.delta":
                yield _call(event["output_index"], arguments=event["delta"])
            case kind if kind in _LAST_EVENTS:
                yield _ending(event["response"])


def _delta(delta: _Json) -> _Json:
    return {"choices": [{"delta": delta}]}


def _call(number: int, **function: str) -> _Json:
    return _delta({"tool_calls": [{"index": number, "function": function}]})


def _ending(response: _Json) -> _Json:
    def ids(key: str) -> list[int]:
        # In a stream, vLLM 0.18 gives each message as JSON text.
        messages = (parsed(m) if isinstance(m, str) else m for m in response.get(key) or ())
        return [token for message in messages for token in message["tokens"]]

    status, usage = response["status"], response["usage"]
    counts = {"prompt_tokens": usage["input_tokens"], "completion_tokens": usage["output_tokens"]}
    choice = {
        "token_ids": ids("output_messages"),
        "finish_reason": _FINISH_REASONS.get(status, status),
    }
    return {
        "choices": [choice],
        "prompt_token_ids": ids("input_messages"),
        "usage": counts | {"total_tokens": usage["total_tokens"]},
    }
