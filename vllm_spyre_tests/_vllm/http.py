"""Run a scenario through the official openai client, with a thread for each request.

A scenario is a list of requests that are timed in engine steps, which HTTP does not show. So a late
arrival becomes a short delay, and an abort after N steps becomes a client that hangs up after N
tokens. The requests are grouped in phases, and one phase ends before the next begins. The resulting
`Transcript` holds the requests and all that came back.
"""

import contextlib
import functools
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

import openai

from vllm_spyre_tests._base.secrets import api_key, without_key
from vllm_spyre_tests._base.terms import POOLING_KINDS, Kind
from vllm_spyre_tests._records.crashes import Crash
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import CallOutcome, Output, Transcript
from vllm_spyre_tests._vllm import metrics, payloads, responses
from vllm_spyre_tests._vllm.base import NoAnswer, StartFailed, observed
from vllm_spyre_tests._vllm.calls import Calls
from vllm_spyre_tests._vllm.control import Controls
from vllm_spyre_tests._vllm.hooks import HTTP_REQUESTS, HttpCall, VllmHooks
from vllm_spyre_tests._vllm.metrics import ServerMetrics

_SECONDS_PER_STEP = 0.02
_PROMPT_TOKENS_PER_TIMEOUT = 4096
"""A server shows no progress during a prefill, so the time-out is added once more for every this
many tokens of the longest prompt.
"""
_CALL_ERRORS = (openai.APIError, TimeoutError, NoAnswer)


class Driver:
    """The client of one server."""

    model = ""
    controls: Controls | None = None
    """This makes the calls, such as `sleep`, that a request lists to be made before it."""

    def __init__(
        self,
        url: str,
        kind: Kind,
        timeout: float,
        folder: Path | None,
        features: Sequence[VllmHooks],
        is_paused: Callable[[], bool] = lambda: False,
    ) -> None:
        """`folder` is the model's folder. Give it only for the kit's own server, which has no API
        key and no other client.
        """
        ours = folder is not None
        local = urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
        self._client = openai.OpenAI(
            base_url=url,
            api_key=("" if ours else api_key()) or "none",
            timeout=None,
            max_retries=0,
            # After a 400 the server drops the connection, which would fail the next request on it.
            default_headers={"Connection": "close"},
            http_client=openai.DefaultHttpxClient(trust_env=not local, follow_redirects=False),
        )
        self._url, self._kind, self._sole_client = url, kind, ours
        self._timeout, self._features = timeout, features
        self.calls = Calls(timeout, is_paused, self.generated)
        self._folder, self._setup_posts_sent = folder, list[tuple[str, Any]]()
        self._aborted_may_run = False
        """True if a request whose client hung up may still be running."""

    def models(self) -> list[dict[str, Any]]:
        try:
            page = self.calls.result(lambda: self._client.get("/models", cast_to=str))
            return [dict(model) for model in payloads.parsed(page)["data"]]
        except NoAnswer:
            raise
        except Exception as error:
            hint = " Set VLLM_API_KEY." if isinstance(error, openai.AuthenticationError) else ""
            cause = f"{self._url} did not list its models: {self._describe(error)}{hint}"
            raise StartFailed(Crash(kind="start", cause=cause)) from None

    def ping(self) -> None:
        """Request `/health`, because the kit's server reports its settings at its first request."""
        with contextlib.suppress(openai.APIError):
            self._client.get(self._root("/health"), cast_to=str, options={"timeout": 1})

    def run(self, requests: Sequence[Request]) -> Transcript:
        calls = [self._call_for(request) for request in requests]
        longest = max(len(request.prompt) for request in requests)
        self.calls.timeout = self._timeout * (1 + longest // _PROMPT_TOKENS_PER_TIMEOUT)
        for call in calls:
            self._send_setup_posts(call)
        hangs_up = any(request.aborted_at is not None for request in requests)
        # A scenario is countable if the server's metrics should add up to exactly its requests.
        countable = self._sole_client and self._kind == "decoder" and not hangs_up
        countable &= not requests[0].beam_search  # the engine sees it as many requests
        countable &= not any("reload_weights" in request.calls for request in requests)
        observers = (
            [ServerMetrics(self._metrics)] if countable and not self._aborted_may_run else []
        )
        transcript = self._run(requests, calls)
        if transcript.crash:
            return transcript
        if countable and self._aborted_may_run:
            self._aborted_may_run = not metrics.is_idle(
                ServerMetrics(self._metrics).before or Counter()
            )
        self._aborted_may_run |= hangs_up
        return transcript.but(**observed(observers, transcript.outputs))

    def ask(self, method: Literal["get", "post"], path: str, **options: Any) -> str:
        """Call a route outside `/v1`, and return the body of the reply."""
        send = functools.partial(getattr(self._client, method), cast_to=str, **options)
        return str(self.calls.result(lambda: send(self._root(path))))

    def close(self) -> None:
        self._client.close()

    def _call_for(self, request: Request) -> HttpCall:
        return payloads.call_for(request, self.model, self._folder, self._features)

    def generated(self) -> int:
        """Return the server's count of generated tokens, or 0 if it may have other clients.

        Their tokens would keep the kit waiting for a request that is lost.
        """
        with contextlib.suppress(openai.APIError):
            if self._sole_client:
                page = self._client.get(self._root("/metrics"), cast_to=str, options={"timeout": 2})
                return (ServerMetrics(lambda: page).before or Counter())[metrics.GENERATED]
        return 0

    def _send_setup_posts(self, call: HttpCall) -> None:
        """Send, once, each POST that must precede the request.

        If the server rejects one, it rejects the request too.
        """
        for path, body in call.setup_posts.items():
            if (path, body) not in self._setup_posts_sent:
                self._setup_posts_sent.append((path, body))
                post = functools.partial(self._client.post, path, body=body, cast_to=str)
                with contextlib.suppress(*_CALL_ERRORS):
                    self.calls.result(post)

    def _run(self, requests: Sequence[Request], sent: Sequence[HttpCall]) -> Transcript:
        # The client warns that OpenAI has retired completions. vLLM has not.
        warnings.filterwarnings(
            "ignore", "deprecated$", DeprecationWarning, rf"{__name__}|openai\."
        )
        outputs: list[Output] = []
        crash, outcomes = None, list[CallOutcome]()
        for phase in sorted({request.phase for request in requests}):
            try:
                for index, request in enumerate(requests):
                    if request.phase == phase and self.controls:
                        outcomes += self.controls.make(request.calls, index)
            except TimeoutError as error:
                crash = self._crash(error)
                break
            counters = (
                ServerMetrics(self._metrics) if self._is_lone_hang_up(requests, phase) else None
            )
            calls = [self._begin(i, r, sent[i]) for i, r in enumerate(requests) if r.phase == phase]
            errors = self._errors_of(calls)
            outputs += [o for c in calls if c.done() and not c.exception() for o in c.result()]
            if errors and isinstance(first := errors[0], NoAnswer):
                first.transcript = _partial_transcript(requests, outputs)
                raise first from None
            if errors:
                crash = self._crash(errors[0])
                break
            if counters and outputs[-1].aborted is not None:
                outputs[-1] = self._with_tokens_after_hang_up(
                    outputs[-1], requests[outputs[-1].request], counters
                )
        return Transcript(
            requests=tuple(requests), outputs=tuple(outputs), crash=crash, calls=outcomes
        )

    def _errors_of(self, calls: Sequence[Future[list[Output]]]) -> list[BaseException]:
        """Wait for the calls and return their errors, with `NoAnswer`, which is no crash, last."""
        silence: list[BaseException] = []
        try:
            self.calls.wait(calls)
        except TimeoutError as error:
            silence.append(error)
        errors = [*filter(None, (call.exception() for call in calls if call.done())), *silence]
        return sorted(errors, key=lambda error: isinstance(error, NoAnswer))

    def _is_lone_hang_up(self, requests: Sequence[Request], phase: int) -> bool:
        """Say whether the scenario so far is a single request whose client hangs up."""
        so_far = [request for request in requests if request.phase <= phase]
        lone = len(so_far) == 1 and so_far[0].n == 1 and so_far[0].aborted_at is not None
        return self._sole_client and lone

    def _with_tokens_after_hang_up(
        self, output: Output, request: Request, counters: ServerMetrics
    ) -> Output:
        """Add to the output how many tokens the server generated after the client hung up.

        A second request of the same length ends after the first would, so no clock is needed.
        """
        if counters.before is None or (at_hang_up := counters.now()) is None:
            return output
        second = Request(request.prompt, max_tokens=request.max_tokens, logprobs=0)
        pacer = self._begin(0, second, self._call_for(second))
        if self._errors_of([pacer]) or not (after := counters.settled(metrics.is_idle)):
            return output  # what is wrong with the server shows in the next request
        start, hang_up, end = (r[metrics.GENERATED] for r in (counters.before, at_hang_up, after))
        if (done := end - hang_up - len(pacer.result()[0].tokens)) < 0:
            return output  # the server's count lacks even the second request
        return output.but(abandoned=(request.max_tokens - (hang_up - start), done))

    def _metrics(self) -> str | None:
        try:
            return self.ask("get", "/metrics")
        except _CALL_ERRORS:
            return None

    def _root(self, path: str) -> str:
        return self._url.removesuffix("/v1") + path

    def _begin(self, index: int, request: Request, sent: HttpCall) -> Future[list[Output]]:
        # A 404 is a refusal only if the request names an adapter in place of the served model.
        refusals = (openai.BadRequestError, *[openai.NotFoundError] * (sent.model != self.model))

        interface, arguments = self._arguments(request, sent)
        names = {*arguments, *arguments["extra_body"]} - {"extra_body", "extra_headers"}

        def call() -> list[Output]:
            return [out.but(interface=interface, sent=sorted(names)) for out in outputs()]

        def outputs() -> list[Output]:
            try:
                return self._send(index, request, arguments)
            except payloads.NoIds as error:
                if self._sole_client:
                    raise
                raise NoAnswer(self._describe(error)) from None
            except refusals as error:
                refusal = self._describe(error)
                return [Output(request=index, sample=n, refusal=refusal) for n in range(request.n)]

        return self.calls.begin(call, delay=min(request.arrives_at * _SECONDS_PER_STEP, 5))

    def _arguments(self, request: Request, sent: HttpCall) -> tuple[str, dict[str, Any]]:
        """Return vLLM's class for the request, and the arguments for the openai client."""
        if self._kind in POOLING_KINDS:
            pair = {"text_1": request.text, "text_2": request.text_pair}
            given = pair if self._kind == "scoring" else {"input": request.text or ""}
            extra = {"model": self.model, "extra_body": request.pooling_params()}
            return HTTP_REQUESTS[self._kind][0], given | extra
        completion, chat, response = HTTP_REQUESTS["decoder"]
        if request.responses_api:
            return response, responses.arguments(request, sent)
        return chat if request.messages else completion, payloads.arguments(request, sent)

    def _send(self, index: int, request: Request, arguments: dict[str, Any]) -> list[Output]:
        client = self._client
        reply = payloads.Reply(index, request, needs_ids=not self._sole_client)
        if self._kind == "embedding":
            raw = client.embeddings.with_raw_response.create(**arguments)
            body = payloads.parsed(raw.text)
            return reply.pooled(raw.parse().data[0].embedding, body)
        if self._kind == "scoring":
            pair = {k: v for k, v in arguments.items() if k != "extra_body"} | arguments[
                "extra_body"
            ]
            body = payloads.parsed(client.post("/score", body=pair, cast_to=str))
            return reply.pooled([body["data"][0]["score"]], body)
        if request.responses_api:
            for chunk in responses.chunks(client, arguments):
                reply.add(chunk)
                self.calls.progress()
            return reply.outputs()

        endpoint: Any = client.chat.completions if request.messages else client.completions
        raw = endpoint.with_raw_response.create(**arguments)
        if not (
            payloads.streams(request) and "event-stream" in raw.headers.get("content-type", "")
        ):
            raw.http_response.read()
            reply.add(payloads.parsed(raw.text))
            return reply.outputs()
        with raw.parse() as stream:
            for chunk in stream:
                if reply.add(chunk.to_dict(warnings=False)):
                    self.calls.progress()
                if reply.should_hang_up():
                    return reply.outputs(hung_up=True)
        return reply.outputs()

    def _crash(self, error: BaseException) -> Crash:
        if isinstance(error, TimeoutError | payloads.EndlessStream):
            return Crash(kind="hang", cause=f"the server did not finish a request: {error}")
        words = self._describe(error)
        return Crash(kind="crash", cause=f"the server failed a request: {words}", words=words)

    def _describe(self, error: BaseException) -> str:
        text = (
            str(error)
            if isinstance(error, payloads.MalformedReply)
            else f"{type(error).__name__}: {error}"
        )
        return payloads.storable(
            text if self._sole_client else without_key(text, even_in_a_word=True)
        )[:1000]


def _partial_transcript(requests: Sequence[Request], outputs: Sequence[Output]) -> Transcript:
    """Return a transcript in which the requests without outputs are marked as unanswered."""
    answered = {output.request for output in outputs}
    others = [
        Output(request=index, sample=sample, unanswered=True)
        for index, request in enumerate(requests)
        for sample in range(request.n)
        if index not in answered
    ]
    return Transcript(requests=tuple(requests), outputs=(*outputs, *others))
