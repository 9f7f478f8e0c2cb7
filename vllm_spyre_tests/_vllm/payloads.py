"""Convert requests to the OpenAI protocol's JSON, and replies to outputs. Tokens travel as ids."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_spyre_tests._base.secrets import without_key
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import Output, ToolCall
from vllm_spyre_tests._vllm.base import OVERRUN
from vllm_spyre_tests._vllm.hooks import HttpCall, VllmHooks


class EndlessStream(Exception):
    """A stream goes on far beyond what was asked for."""


class MalformedReply(ValueError):
    """A reply breaks the protocol. The message says how."""


class NoIds(MalformedReply):
    """A reply does not tell which tokens it is made of."""

    def __init__(self) -> None:
        super().__init__(
            "the server gives its tokens as text alone. Judging needs their ids, as vLLM gives them "
            "for return_token_ids and return_tokens_as_token_ids"
        )


def storable(text: str) -> str:
    """Escape lone surrogates, which JSON lets a server send and UTF-8 cannot encode."""
    return text.encode(errors="backslashreplace").decode()


def parsed(page: str) -> dict[str, Any]:
    """Parse a reply that must be a JSON object. A proxy's login page has the status 200 too."""
    try:
        body = json.loads(page)
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise MalformedReply(
            f"its reply is no JSON object, and starts {without_key(page, True)[:80]!r}"
        )
    return body


def streams(request: Request) -> bool:
    """Say whether to stream. vLLM gives prompt logprobs only in a response that is not streamed."""
    return request.prompt_logprobs is None and (request.stream or request.aborted_at is not None)


def call_for(
    request: Request, model: str, folder: Path | None, features: Sequence[VllmHooks]
) -> HttpCall:
    call = HttpCall.of(request, folder=folder, model=model)
    for feature in features:
        feature.http(request, call)
    call.add_extra_fields(request)
    return call


def arguments(request: Request, call: HttpCall) -> dict[str, Any]:
    """Return the arguments for the openai client's `create`."""
    body = call.params | {"return_token_ids": True, "return_tokens_as_token_ids": True}
    if request.omit_max_tokens:
        del body["max_tokens"]
    given: dict[str, Any] = {"prompt": call.prompt}
    if call.messages:
        given = {"messages": call.messages}
        if (count := body.pop("logprobs")) is not None:
            body |= {"logprobs": True, "top_logprobs": count}
    if streams(request):
        given |= {"stream": True, "stream_options": {"include_usage": True}}
    return given | {"model": call.model, "extra_body": body, "extra_headers": call.headers}


@dataclass
class _Sample:
    """The parts of one sample that have arrived so far."""

    ids: list[int] = field(default_factory=list)
    labelled: list[tuple[int, float]] = field(default_factory=list)
    """These are the id and logprob of each generated token, as read from the reply's `logprobs`."""
    logprobs: list[dict[int, float]] = field(default_factory=list)
    prompt_logprobs: tuple[dict[int, float], ...] | None = None
    seconds: list[float] = field(default_factory=list)
    text: str = ""
    reasoning: str | None = None
    calls: dict[int, ToolCall] = field(default_factory=dict)
    finish_reason: str | None = None

    @property
    def tokens(self) -> list[int]:
        """Return the token ids. Old servers give them only through the logprobs."""
        return self.ids or [token for token, _ in self.labelled]


def _id(token: str) -> int:
    if not token.startswith("token_id:"):
        raise NoIds
    return int(token.removeprefix("token_id:"))


def _entry(entry: dict[str, Any]) -> tuple[int, float]:
    """Read the token id and the logprob of a chat-style entry.

    llama.cpp gives the id beside the text, and null for a logprob of minus infinity.
    """
    token = entry["id"] if isinstance(entry.get("id"), int) else _id(entry["token"])
    return token, -math.inf if entry["logprob"] is None else entry["logprob"]


class Reply:
    """Gathers one response, or the chunks of a stream."""

    def __init__(self, index: int, request: Request, needs_ids: bool = False) -> None:
        """With `needs_ids`, text that comes without token ids raises `NoIds`."""
        self._index, self._request, self._needs_ids = index, request, needs_ids
        self._samples: defaultdict[int, _Sample] = defaultdict(_Sample)
        self._prompt: list[int] | None = None
        self._usage = (0, 0, 0)  # prompt, completion and total tokens
        self._sent_at = time.perf_counter()

    def add(self, body: dict[str, Any]) -> bool:
        """Add a response or a chunk of a stream, and say whether it brought a token."""
        before = self._token_count()
        self._merge(body)
        request = self._request
        if streams(request) and self._token_count() > request.n * (request.max_tokens + OVERRUN):
            raise EndlessStream(f"request {self._index} runs on far past its max_tokens")
        return self._token_count() > before

    def _token_count(self) -> int:
        return sum(max(len(s.ids), len(s.labelled)) for s in self._samples.values())

    def _merge(self, body: dict[str, Any]) -> None:
        if usage := body.get("usage"):
            generated = usage.get("completion_tokens") or 0
            self._usage = (usage["prompt_tokens"], generated, usage["total_tokens"])
        self._prompt = body.get("prompt_token_ids") or self._prompt
        if error := body.get("error"):
            raise MalformedReply(f"its reply is an error, with the status 200: {error}")
        for part in body.get("choices") or ():
            self._prompt = part.get("prompt_token_ids") or self._prompt
            sample = self._samples[part.get("index") or 0]
            ended, before = sample.finish_reason, len(sample.tokens)
            message = part.get("message") or part.get("delta") or {}
            sample.text += part.get("text") or message.get("content") or ""
            for thought in (message.get("reasoning"), message.get("reasoning_content")):
                if isinstance(thought, str):
                    sample.reasoning = (sample.reasoning or "") + thought
                    break
            for number, call in enumerate(message.get("tool_calls") or ()):
                index, more = call.get("index", number), call.get("function") or {}
                so_far = sample.calls.get(index, ToolCall()).model_dump()
                sample.calls[index] = ToolCall(
                    **{key: text + storable(more.get(key) or "") for key, text in so_far.items()}
                )
            sample.ids += part.get("token_ids") or ()
            sample.finish_reason = part.get("finish_reason") or sample.finish_reason
            if prompt_logprobs_json := part.get("prompt_logprobs") or body.get("prompt_logprobs"):
                sample.prompt_logprobs = tuple(
                    {int(token): entry["logprob"] for token, entry in (step or {}).items()}
                    for step in prompt_logprobs_json
                )
            self._merge_logprobs(sample, part.get("logprobs") or {})
            sample.seconds += self._seconds_so_far() * (len(sample.tokens) - before)
            if ended and len(sample.tokens) > before:
                raise ValueError(f"tokens came after the finish reason {ended!r}")

    def _seconds_so_far(self) -> list[float]:
        return [time.perf_counter() - self._sent_at] if self._request.timed else []

    def _merge_logprobs(self, sample: _Sample, logprobs: dict[str, Any]) -> None:
        """Add logprobs in the format of chat or of completions.

        The sampled token joins the top logprobs where the format lists it apart, unless that would
        hide that the server listed fewer than were asked for.
        """
        asked = self._request.logprobs or 0
        for entry in logprobs.get("content") or ():
            sampled, listed = _entry(entry), dict(map(_entry, entry.get("top_logprobs") or ()))
            sample.labelled.append(sampled)
            sample.logprobs.append(dict([sampled]) | listed if len(listed) >= asked else listed)
        ids = [_id(token) for token in logprobs.get("tokens") or ()]
        tops = logprobs.get("top_logprobs") or [None] * len(ids)
        for token, logprob, top in zip(
            ids, logprobs.get("token_logprobs") or (), tops, strict=True
        ):
            sampled = token, logprob
            listed = {_id(name): value for name, value in (top or {}).items()}
            sample.labelled.append(sampled)
            sample.logprobs.append(listed if listed or asked else dict([sampled]))

    def should_hang_up(self) -> bool:
        """Say whether it is time to abort. Over HTTP, each token counts as one engine step."""
        request = self._request
        got = max((len(s.tokens) for s in self._samples.values()), default=0)
        return request.aborted_at is not None and got >= request.aborted_at - request.arrives_at

    def outputs(self, hung_up: bool = False) -> list[Output]:
        numbers = sorted({*range(self._request.n), *self._samples})
        return [self._output(number, hung_up) for number in numbers]

    def _output(self, number: int, hung_up: bool) -> Output:
        sample = self._samples[number]
        if self._needs_ids and (sample.text or sample.reasoning) and not sample.tokens:
            raise NoIds
        request, reason = self._request, sample.finish_reason
        is_chat_with_tools = request.tools and not request.responses_api
        says_tool_calls = reason == "tool_calls" if is_chat_with_tools else None
        return Output(
            request=self._index,
            sample=number,
            prompt=None if self._prompt is None else tuple(self._prompt),
            tokens=tuple(sample.tokens),
            labelled=tuple(sample.labelled) or None,
            logprobs=tuple(sample.logprobs) or None,
            prompt_logprobs=sample.prompt_logprobs,
            seconds=tuple(sample.seconds),
            text=storable(sample.text),
            reasoning=sample.reasoning and storable(sample.reasoning),
            tool_calls=tuple(sample.calls.values()),
            finish_reason="stop" if says_tool_calls else reason and storable(reason),
            says_tool_calls=says_tool_calls,
            usage=None if hung_up else self._usage,
            aborted=self._request.aborted_at if hung_up else None,
        )

    def pooled(self, vector: Sequence[float], body: dict[str, Any]) -> list[Output]:
        """Return the output of an embedding or scoring request."""
        self.add(body)
        fields: dict[str, Any] = {"usage": self._usage, "seconds": self._seconds_so_far()}
        return [Output(request=self._index, vector=tuple(vector), **fields)]
