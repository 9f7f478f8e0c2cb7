"""Run a scenario through the official openai client, with a thread for each request.

HTTP has no steps. An arrival becomes a short delay, and an abort becomes a client that hangs up
after that many tokens.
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
from vllm_spyre_tests._base.terms import Kind
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import CallOutcome, Crash, Output, Transcript
from vllm_spyre_tests._vllm import metrics, payloads
from vllm_spyre_tests._vllm.base import NoAnswer, StartFailed, observed
from vllm_spyre_tests._vllm.calls import Calls
from vllm_spyre_tests._vllm.control import Controls
from vllm_spyre_tests._vllm.hooks import HttpCall, VllmHooks
from vllm_spyre_tests._vllm.metrics import ServerMetrics

_SECONDS_PER_STEP = 0.02
_READ_IN_A_TIMEOUT = 4096
"""Tokens. A server shows nothing of the steps of a prefill, so a long one gets more time."""
_NO_ANSWER = (openai.APIError, TimeoutError, NoAnswer)


class Driver:
    """The client of one server."""

    model = ""
    controls: Controls | None = None

    def __init__(
        self,
        url: str,
        kind: Kind,
        timeout: float,
        folder: Path | None,
        features: Sequence[VllmHooks],
        is_paused: Callable[[], bool] = lambda: False,
    ) -> None:
        """Only a server of our own has a model `folder`. It has no key, and no other client."""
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
        self._calls = Calls(timeout, is_paused, self._generated)
        self._folder, self._sent_first = folder, list[tuple[str, Any]]()
        self._stragglers = False
        """A request whose client hung up may still be at work."""

    def models(self) -> list[dict[str, Any]]:
        try:
            page = self._calls.result(lambda: self._client.get("/models", cast_to=str))
            return [dict(model) for model in payloads.parsed(page)["data"]]
        except NoAnswer:
            raise
        except Exception as error:
            hint = " Set VLLM_API_KEY." if isinstance(error, openai.AuthenticationError) else ""
            cause = f"{self._url} did not list its models: {self._describe(error)}{hint}"
            raise StartFailed(Crash(kind="start", cause=cause)) from None

    def knock(self) -> None:
        with contextlib.suppress(openai.APIError):
            self._client.get(self._root("/health"), cast_to=str, options={"timeout": 1})

    def run(self, requests: Sequence[Request]) -> Transcript:
        calls = [self._call_for(request) for request in requests]
        longest = max(len(request.prompt) for request in requests)
        self._calls.timeout = self._timeout * (1 + longest // _READ_IN_A_TIMEOUT)
        for call in calls:
            self._send_first(call)
        hangs_up = any(request.aborted_at is not None for request in requests)
        countable = self._sole_client and self._kind == "decoder" and not hangs_up
        countable &= not requests[0].beam_search  # it is many requests to the engine
        countable &= not any("reload_weights" in request.calls for request in requests)
        observers = [ServerMetrics(self._metrics)] if countable and not self._stragglers else []
        transcript = self._run(requests, calls)
        if transcript.crash:
            return transcript
        if countable and self._stragglers:
            self._stragglers = not metrics.is_idle(ServerMetrics(self._metrics).before or Counter())
        self._stragglers |= hangs_up
        return transcript.but(**observed(observers, transcript.outputs))

    def ask(self, method: Literal["get", "post"], path: str, **options: Any) -> str:
        """For a route outside the OpenAI protocol."""
        send = functools.partial(getattr(self._client, method), cast_to=str, **options)
        return str(self._calls.result(lambda: send(self._root(path))))

    def close(self) -> None:
        self._client.close()

    def _call_for(self, request: Request) -> HttpCall:
        return payloads.call_for(request, self.model, self._folder, self._features)

    def _generated(self) -> int:
        """0 unless the server is ours: other clients' tokens would keep a lost request waiting."""
        with contextlib.suppress(openai.APIError):
            if self._sole_client:
                page = self._client.get(self._root("/metrics"), cast_to=str, options={"timeout": 2})
                return (ServerMetrics(lambda: page).before or Counter())[metrics.GENERATED]
        return 0

    def _send_first(self, call: HttpCall) -> None:
        """If the server turns that down, so it does the request."""
        for path, body in call.setup_posts.items():
            if (path, body) not in self._sent_first:
                self._sent_first.append((path, body))
                post = functools.partial(self._client.post, path, body=body, cast_to=str)
                with contextlib.suppress(*_NO_ANSWER):
                    self._calls.result(post)

    def _run(self, requests: Sequence[Request], sent: Sequence[HttpCall]) -> Transcript:
        # The client warns that OpenAI has retired completions. vLLM has not.
        warnings.filterwarnings(
            "ignore", "deprecated$", DeprecationWarning, rf"{__name__}|openai\."
        )
        outputs: list[Output] = []
        crash, made = None, list[CallOutcome]()
        for phase in sorted({request.phase for request in requests}):
            try:
                for index, request in enumerate(requests):
                    if request.phase == phase and self.controls:
                        made += self.controls.make(request.calls, index)
            except TimeoutError as error:
                crash = self._crash(error)
                break
            watch = ServerMetrics(self._metrics) if self._watches(requests, phase) else None
            calls = [self._begin(i, r, sent[i]) for i, r in enumerate(requests) if r.phase == phase]
            errors = self._errors_of(calls)
            outputs += [o for c in calls if c.done() and not c.exception() for o in c.result()]
            if errors and isinstance(first := errors[0], NoAnswer):
                first.transcript = _cut_short(requests, outputs)
                raise first from None
            if errors:
                crash = self._crash(errors[0])
                break
            if watch and outputs[-1].aborted is not None:
                outputs[-1] = self._with_aftermath(
                    outputs[-1], requests[outputs[-1].request], watch
                )
        return Transcript(requests=tuple(requests), outputs=tuple(outputs), crash=crash, calls=made)

    def _errors_of(self, calls: Sequence[Future[list[Output]]]) -> list[BaseException]:
        """Waits for them. What is the server's fault comes first."""
        silence: list[BaseException] = []
        try:
            self._calls.wait(calls)
        except TimeoutError as error:
            silence.append(error)
        errors = [*filter(None, (call.exception() for call in calls if call.done())), *silence]
        return sorted(errors, key=lambda error: isinstance(error, NoAnswer))

    def _watches(self, requests: Sequence[Request], phase: int) -> bool:
        """Whether the phase is one client that hangs up, with nothing left over from earlier ones."""
        so_far = [request for request in requests if request.phase <= phase]
        lone = len(so_far) == 1 and so_far[0].n == 1 and so_far[0].aborted_at is not None
        return self._sole_client and lone

    def _with_aftermath(self, output: Output, request: Request, watch: ServerMetrics) -> Output:
        """A second request as long as the first outlasts it, so no clock is needed."""
        if watch.before is None or (at_hang_up := watch.now()) is None:
            return output
        second = Request(request.prompt, max_tokens=request.max_tokens, logprobs=0)
        pacer = self._begin(0, second, self._call_for(second))
        if self._errors_of([pacer]) or not (after := watch.settled(metrics.is_idle)):
            return output  # what is wrong with the server shows in the next request
        first, then, last = (r[metrics.GENERATED] for r in (watch.before, at_hang_up, after))
        if (done := last - then - len(pacer.result()[0].tokens)) < 0:
            return output  # its count lacks even the second request
        return output.but(abandoned=(request.max_tokens - (then - first), done))

    def _metrics(self) -> str | None:
        try:
            return self.ask("get", "/metrics")
        except _NO_ANSWER:
            return None

    def _root(self, path: str) -> str:
        return self._url.removesuffix("/v1") + path

    def _begin(self, index: int, request: Request, sent: HttpCall) -> Future[list[Output]]:
        refusals = (openai.BadRequestError, *[openai.NotFoundError] * (sent.model != self.model))

        def call() -> list[Output]:
            try:
                return self._send(index, request, sent)
            except payloads.NoIds as error:
                if self._sole_client:
                    raise
                raise NoAnswer(self._describe(error)) from None
            except refusals as error:
                refusal = self._describe(error)
                return [Output(request=index, sample=n, refusal=refusal) for n in range(request.n)]

        return self._calls.begin(call, delay=min(request.arrives_at * _SECONDS_PER_STEP, 5))

    def _send(self, index: int, request: Request, sent: HttpCall) -> list[Output]:
        client = self._client
        reply = payloads.Reply(index, request, needs_ids=not self._sole_client)
        if self._kind == "embedding":
            raw = client.embeddings.with_raw_response.create(
                model=self.model, input=request.text or ""
            )
            body = payloads.parsed(raw.text)
            return reply.pooled(raw.parse().data[0].embedding, body)
        if self._kind == "scoring":
            pair = {"model": self.model, "text_1": request.text, "text_2": request.text_pair}
            body = payloads.parsed(client.post("/score", body=pair, cast_to=str))
            return reply.pooled([body["data"][0]["score"]], body)

        endpoint: Any = client.chat.completions if request.messages else client.completions
        raw = endpoint.with_raw_response.create(**payloads.arguments(request, sent))
        if not (
            payloads.streams(request) and "event-stream" in raw.headers.get("content-type", "")
        ):
            raw.http_response.read()
            reply.add(payloads.parsed(raw.text))
            return reply.outputs()
        with raw.parse() as stream:
            for chunk in stream:
                if reply.add(chunk.to_dict(warnings=False)):
                    self._calls.progress()
                if reply.should_hang_up():
                    return reply.outputs(hung_up=True)
        return reply.outputs()

    def _crash(self, error: BaseException) -> Crash:
        if isinstance(error, TimeoutError | payloads.Endless):
            return Crash(kind="hang", cause=f"the server did not finish a request: {error}")
        words = self._describe(error)
        return Crash(kind="crash", cause=f"the server failed a request: {words}", words=words)

    def _describe(self, error: BaseException) -> str:
        text = str(error) if isinstance(error, payloads.Odd) else f"{type(error).__name__}: {error}"
        return payloads.storable(text if self._sole_client else without_key(text, True))[:1000]


def _cut_short(requests: Sequence[Request], outputs: Sequence[Output]) -> Transcript:
    answered = {output.request for output in outputs}
    others = [
        Output(request=index, sample=sample, unanswered=True)
        for index, request in enumerate(requests)
        for sample in range(request.n)
        if index not in answered
    ]
    return Transcript(requests=tuple(requests), outputs=(*outputs, *others))
