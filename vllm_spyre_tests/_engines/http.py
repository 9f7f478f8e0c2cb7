"""Run a scenario through the official openai client, with a thread for each request.

HTTP has no steps. An arrival becomes a short delay, and an abort becomes a client that hangs up
after that many tokens.
"""

import contextlib
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import openai
from prometheus_client.parser import text_string_to_metric_families

from vllm_spyre_tests._data.adapters import Adapter
from vllm_spyre_tests._data.api_key import api_key, without_key
from vllm_spyre_tests._data.scenarios import Request
from vllm_spyre_tests._data.schedules import Counts
from vllm_spyre_tests._data.terms import Kind
from vllm_spyre_tests._data.transcripts import Breakdown, Output, Transcript
from vllm_spyre_tests._engines import metrics, payloads
from vllm_spyre_tests._engines.base import NoAnswer, StartFailed
from vllm_spyre_tests._engines.calls import Calls

_SECONDS_PER_STEP, _SECONDS_TO_COUNT = 0.02, 5.0
_NO_ANSWER = (openai.APIError, TimeoutError, NoAnswer)


class Driver:
    """The client of one server."""

    model = ""

    def __init__(
        self,
        url: str,
        kind: Kind,
        timeout: float,
        ours: bool,
        is_paused: Callable[[], bool] = lambda: False,
    ) -> None:
        """A server that is `ours` has no key and no other client, so its counters are about us."""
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
        self._calls = Calls(timeout, is_paused)
        self._adapters: dict[Adapter, str] = {}
        """The name that the server has each under."""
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
            raise StartFailed(Breakdown(kind="start", cause=cause)) from None

    def run(self, requests: Sequence[Request]) -> Transcript:
        hangs_up = any(request.aborted_at is not None for request in requests)
        countable = self._sole_client and self._kind == "decoder" and not hangs_up
        counted = countable and not self._stragglers
        before = self._metrics() if counted else None
        transcript = self._run(requests)
        if transcript.breakdown:
            return transcript
        if countable and self._stragglers:
            self._stragglers = not metrics.is_idle(self._metrics() or metrics.Reading())
        self._stragglers |= hangs_up
        if not counted:
            return transcript
        if before is not None and (counts := self._counts_since(before, transcript.outputs)):
            return transcript.but(counts=counts)
        return transcript.but(
            unreadable={"metrics": "the server's page has none of vLLM's metrics"}
        )

    def load_adapter(self, adapter: Adapter, folder: Path) -> None:
        """If the server turns it down, so it does the requests that name it."""
        if adapter not in self._adapters:
            name = self._adapters[adapter] = f"adapter-{len(self._adapters) + 1}"
            body = {"lora_name": name, "lora_path": str(folder)}
            with contextlib.suppress(*_NO_ANSWER):
                self._calls.result(
                    lambda: self._client.post("/load_lora_adapter", body=body, cast_to=str)
                )

    def close(self) -> None:
        self._client.close()

    def _run(self, requests: Sequence[Request]) -> Transcript:
        # The client warns that OpenAI has retired completions. vLLM has not.
        warnings.filterwarnings(
            "ignore", "deprecated$", DeprecationWarning, rf"{__name__}|openai\."
        )
        outputs: list[Output] = []
        breakdown = None
        for phase in sorted({request.phase for request in requests}):
            before = self._generated() if self._watches(requests, phase) else None
            calls = [self._begin(i, r) for i, r in enumerate(requests) if r.phase == phase]
            errors = self._errors_of(calls)
            outputs += [o for c in calls if c.done() and not c.exception() for o in c.result()]
            if errors and isinstance(first := errors[0], NoAnswer):
                first.transcript = _cut_short(requests, outputs)
                raise first from None
            if errors:
                breakdown = self._breakdown(errors[0])
                break
            if before is not None and outputs[-1].aborted is not None:
                outputs[-1] = self._with_aftermath(
                    outputs[-1], requests[outputs[-1].request], before
                )
        return Transcript(requests=tuple(requests), outputs=tuple(outputs), breakdown=breakdown)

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

    def _with_aftermath(self, output: Output, request: Request, before: int) -> Output:
        """A second request as long as the first outlasts it, so no clock is needed."""
        at_hang_up = self._generated()
        pacer = self._begin(0, Request(request.prompt, max_tokens=request.max_tokens, logprobs=0))
        if self._errors_of([pacer]) or at_hang_up is None:
            return output  # what is wrong with the server shows in the next request
        if not (after := self._settled(metrics.is_idle)):
            return output
        done = after[metrics.GENERATED] - at_hang_up - len(pacer.result()[0].tokens)
        if done < 0:  # its count lacks even the second request
            return output
        return output.but(abandoned=(request.max_tokens - (at_hang_up - before), done))

    def _generated(self) -> int | None:
        """The server's own count of the tokens that it has generated, if it has a page of metrics."""
        reading = self._metrics()
        return None if reading is None else reading[metrics.GENERATED]

    def _metrics(self) -> metrics.Reading | None:
        url = self._url.removesuffix("/v1") + "/metrics"
        try:
            page = self._calls.result(lambda: self._client.get(url, cast_to=str))
        except _NO_ANSWER:
            return None
        counters = (line for line in page.splitlines() if "_bucket{" not in line)  # slow to parse
        return metrics.read(text_string_to_metric_families("\n".join(counters)))

    def _counts_since(self, before: metrics.Reading, outputs: Sequence[Output]) -> Counts | None:
        ended = sum(output.finish_reason is not None for output in outputs)
        after = self._settled(
            lambda now: sum(metrics.between(before, now).finished.values()) >= ended
        )
        return metrics.between(before, after) if after else None

    def _settled(self, has_caught_up: Callable[[metrics.Reading], bool]) -> metrics.Reading | None:
        """A server answers first and counts afterwards, so give it a moment."""
        deadline = time.monotonic() + _SECONDS_TO_COUNT
        while reading := self._metrics():
            if has_caught_up(reading) or time.monotonic() > deadline:
                return reading
            time.sleep(0.05)
        return None

    def _begin(self, index: int, request: Request) -> Future[list[Output]]:
        refusals = (openai.BadRequestError, *([openai.NotFoundError] if request.adapter else []))

        def call() -> list[Output]:
            try:
                return self._send(index, request)
            except payloads.NoIds as error:
                if self._sole_client:
                    raise
                raise NoAnswer(self._describe(error)) from None
            except refusals as error:
                refusal = self._describe(error)
                return [Output(request=index, sample=n, refusal=refusal) for n in range(request.n)]

        return self._calls.begin(call, delay=min(request.arrives_at * _SECONDS_PER_STEP, 5))

    def _send(self, index: int, request: Request) -> list[Output]:
        client, reply = (
            self._client,
            payloads.Reply(index, request, needs_ids=not self._sole_client),
        )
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
        model = self._adapters.get(request.adapter, "adapter") if request.adapter else self.model
        raw = endpoint.with_raw_response.create(model=model, **payloads.arguments(request))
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

    def _breakdown(self, error: BaseException) -> Breakdown:
        if isinstance(error, TimeoutError | payloads.Endless):
            return Breakdown(kind="hang", cause=f"the server did not finish a request: {error}")
        words = self._describe(error)
        return Breakdown(kind="crash", cause=f"the server failed a request: {words}", words=words)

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
