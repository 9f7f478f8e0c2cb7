"""Drive vLLM's engine one step at a time, so that arrivals and aborts land on exact steps.

A scenario is a list of timed requests. They are grouped in phases, and one phase ends before the
next begins.
"""

import itertools
import re
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, Literal

from vllm_spyre_tests._processes import debugger
from vllm_spyre_tests._records.crashes import Crash
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.traits import Trait
from vllm_spyre_tests._records.transcripts import CallOutcome, Output
from vllm_spyre_tests._vllm import vllm_api
from vllm_spyre_tests._vllm.base import OVERRUN, Observer
from vllm_spyre_tests._vllm.control import Controls
from vllm_spyre_tests._vllm.hooks import VllmHooks, offline_call
from vllm_spyre_tests._vllm.scheduling import Scheduling, Work
from vllm_spyre_tests._vllm.tracebacks import Call, frames_of, is_the_plugins

_IDLE_STEPS, _IDLE_SECONDS, _BACKGROUND_SECONDS = 500, 1.0, 120.0
"""An engine has stalled after this many steps and seconds without progress. The longer time applies
to requests that the engine prepares in another thread.
"""
_MAX_STEPS_IN_FLIGHT = 4
"""After a scenario, at most this many more steps collect results that are still in flight."""
_ID = re.compile(r"kit\d+x")
_serial = itertools.count()
_seen_salts: set[str | None] = {None}
"""The one engine in this process has seen these values of `cache_salt`."""


class Stalled(Exception):
    """The engine keeps stepping, but drops a request, makes no progress, or does not stop."""

    def __init__(
        self, way: Literal["dropped", "stalled", "overrun"], cause: str, calls: Sequence[Call] = ()
    ) -> None:
        super().__init__(cause)
        self.crash = Crash(kind="hang", way=way, cause=cause, stack=frames_of(calls))


@dataclass
class _Sample:
    """The latest completion of one sample, and the step of each of its tokens."""

    completion: Any = None
    steps: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)


@dataclass
class RequestState:
    """The state of one request on its way through the engine."""

    index: int
    request: Request
    id: str = field(default_factory=lambda: f"kit{next(_serial)}x")
    arrived: int | None = None
    """This and `aborted` are the numbers of steps."""
    aborted: int | None = None
    sent_at: float = 0.0
    refusal: str | None = None
    error: str | None = None
    sent: tuple[str, ...] = ()
    result: Any = None
    computed: int = 0
    """This and `cached` count tokens, as vLLM's `num_computed_tokens` and `num_cached_tokens`."""
    cached: int = 0
    counted_hits: int = 0
    """The scheduler's metrics counted these cache hits. They are used if outputs report none."""
    new_salt: bool = False
    prefill_steps: list[int] = field(default_factory=list)
    drafts: dict[int, int] = field(default_factory=dict)
    """This maps a step to the number of draft tokens that were scheduled in it."""
    samples: dict[int, _Sample] = field(default_factory=dict)

    @property
    def live(self) -> bool:
        """Say whether the request has been added and has not ended."""
        ended = self.aborted is not None or self.refusal or self.error
        return self.arrived is not None and not (ended or (self.result and self.result.finished))

    def note_prefill(self, step: int, hits: int) -> None:
        """Record a prefill step, unless the request already has its first token."""
        if not self.samples and step not in self.prefill_steps:
            self.prefill_steps.append(step)
            self.counted_hits = max(self.counted_hits, hits)

    def output(self, sample: int, features: Sequence[VllmHooks]) -> Output:
        seen = self.samples.get(sample, _Sample())
        fields: dict[str, Any] = {}
        if completion := seen.completion:
            logprobs, prompt_logprobs = completion.logprobs, self.result.prompt_logprobs or None
            fields = {
                "tokens": completion.token_ids,
                "text": completion.text,
                "finish_reason": completion.finish_reason,
                "logprobs": logprobs and [_values(top) for top in logprobs],
                "ranks": logprobs
                and [{t: v.rank or 0 for t, v in top.items()} for top in logprobs],
                "prompt": self.result.prompt_token_ids,
                "prompt_logprobs": prompt_logprobs and [_values(top) for top in prompt_logprobs],
                "drafts": {
                    seen.steps.index(s): n for s, n in self.drafts.items() if s in seen.steps
                },
                "encoder_prompt": self.result.encoder_prompt_token_ids,
            }
            for feature in features:
                fields |= feature.output_fields(self.request, self.result)
        return Output(
            request=self.index,
            sample=sample,
            interface="SamplingParams",
            sent=self.sent,
            refusal=self.refusal,
            error=self.error,
            arrived=self.arrived,
            aborted=self.aborted,
            prefill_steps=tuple(self.prefill_steps),
            token_steps=tuple(seen.steps),
            seconds=tuple(seen.seconds) if self.request.timed else (),
            cached_tokens=self.cached or self.counted_hits,
            new_salt=self.new_salt,
            **fields,
        )


def _values(logprobs: Any) -> dict[int, float]:
    return {token: entry.logprob for token, entry in (logprobs or {}).items()}


class Stepper:
    """Runs one scenario on a `vllm.LLM`.

    `controls` makes the calls, such as `sleep`, that a request lists to be made before it.
    `scheduling` reads vLLM's scheduler, and `heartbeat` is told whether each step got further.
    """

    def __init__(
        self,
        llm: Any,
        scheduling: Scheduling,
        controls: Controls,
        features: Sequence[VllmHooks],
        requests: Sequence[Request],
        heartbeat: Callable[[bool], None],
        folder: Path,
    ) -> None:
        self._folder = folder
        self.llm, self.engine, self.scheduling = llm, llm.llm_engine, scheduling
        self.requests, self._features, self._heartbeat = requests, features, heartbeat
        self._controls, self.calls = controls, list[CallOutcome]()
        self.reports_cache_hits = scheduling.counts_hits
        states = (RequestState(index, request) for index, request in enumerate(requests))
        self._states = {state.id: state for state in states}
        self._step = 0
        self._clock = 0.0
        """This counts the seconds spent in vLLM, so that the kit's own work is not timed."""

    def run(self, observers: Sequence["StepObserver"]) -> None:
        self._observers = observers
        for phase in sorted({request.phase for request in self.requests}):
            self._run_phase([f for f in self._states.values() if f.request.phase == phase])
            for observer in observers:
                observer.after_phase()
        for _ in range(3):  # an abort that was not honoured shows here
            if self.engine.has_unfinished_requests():
                self._advance()
        if self.engine.has_unfinished_requests():
            cause = "every request has ended, and the engine still has unfinished work"
            raise Stalled("stalled", cause, self._idle_step())
        # Step once more, as a server does, so that workers learn that the last requests have ended.
        self.engine.step()
        for _ in range(_MAX_STEPS_IN_FLIGHT):
            if self.scheduling.in_flight:
                self.engine.step()
        self.scheduling.take_completed_step()

    def outputs(self) -> list[Output]:
        """Return the outputs so far. This also works after a crash."""
        return [
            state.output(sample, self._features)
            for state in self._states.values()
            for sample in sorted({*range(state.request.n), *state.samples})
        ]

    def _run_phase(self, states: list[RequestState]) -> None:
        start, idle, progressed = self._step, 0, time.monotonic()
        in_background = any(state.request.given(Trait.BACKGROUND_WORK) for state in states)
        patience = _BACKGROUND_SECONDS if in_background else _IDLE_SECONDS
        while True:
            for state in states:
                if state.request.arrives_at == self._step - start:
                    self._add(state)
            for state in states:
                if state.live and state.request.aborted_at == self._step - start:
                    self.engine.abort_request([state.id])
                    state.aborted = self._step
            live = [state.index for state in states if state.live]
            if not live:
                due = [state.request.arrives_at for state in states if state.arrived is None]
                if not due:
                    return
                self._step = start + min(due)
                continue
            if self._advance():
                idle, progressed = 0, time.monotonic()
                continue
            if idle > 2 and (lost := self._dropped(states)):
                cause = f"the scheduler dropped requests {lost}, and told nobody"
                raise Stalled("dropped", cause, self._idle_step())
            idle += 1
            if idle > _IDLE_STEPS and time.monotonic() - progressed > patience:
                cause = f"the engine kept stepping, and requests {live} got nowhere"
                raise Stalled("stalled", cause, self._idle_step())
            if idle > 2:
                time.sleep(0.001)

    def _idle_step(self) -> list[Call]:
        """Take one more step. Return the stack with which its first call into the plugin returns.

        That call is the plugin's scheduler if it has one, and the line says why nothing ran.
        """
        calls, entered = list[Call](), list[FrameType]()

        def watch(frame: FrameType, event: str, _: object) -> None:
            if event == "call" and not entered and is_the_plugins(frame.f_code.co_filename):
                entered.append(frame)
            elif event == "return" and not calls and frame in entered:
                stack = traceback.extract_stack(frame)
                calls.extend(Call(call.filename, call.lineno or 0, call.name) for call in stack)

        sys.setprofile(watch)
        try:
            self.engine.step()
        finally:
            sys.setprofile(None)
        return calls

    def _dropped(self, states: list[RequestState]) -> list[int]:
        """Return the live requests that the scheduler no longer holds, which would never end."""
        names = self.scheduling.request_names()
        if names is None:
            return []
        held = {state.id for state in map(self.request_state, names) if state}
        return [state.index for state in states if state.live and state.id not in held]

    def _add(self, state: RequestState) -> None:
        self.calls += self._controls.make(state.request.calls, state.index)
        state.arrived = self._step
        state.new_salt = state.request.cache_salt not in _seen_salts
        _seen_salts.add(state.request.cache_salt)
        try:
            call = offline_call(state.request, self._features, self._folder)
            state.sent = tuple(call.params)
            state.sent_at = self._clock
            self._timing(lambda: vllm_api.add_request(self.llm, state.id, call))
        except vllm_api.refusals() as error:
            state.refusal = f"{type(error).__name__}: {error}"
        except Exception as error:
            traceback.print_exc()
            debugger.post_mortem(error)
            state.error = f"{type(error).__name__}: {error}"

    def _advance(self) -> bool:
        """Take one step, and say whether any request got further."""
        live = [state for state in self._states.values() if state.live]
        hits = self.scheduling.cache_hits()
        self.scheduling.step = self._step
        for observer in self._observers:
            observer.before_step()
        results = self._timing(self.engine.step)
        hits = self.scheduling.cache_hits() - hits
        scheduled = ((self.request_state(work.name), work) for work in self.scheduling.take_work())
        ran = [(state, work) for state, work in scheduled if state]
        for observer in self._observers:
            observer.after_step(self._step, live, ran)
        for speculating, work in ran:
            if work.drafted:
                speculating.drafts[self._step] = work.drafted

        moved = False
        decoding = {state.id for state, work in ran if work.decodes}
        for name, computed in self.scheduling.computed_tokens().items():
            if (state := self.request_state(name)) and computed > state.computed:
                state.computed, moved = computed, True
                if state.id not in decoding:
                    state.note_prefill(self._step, hits)
        completed_step = self.scheduling.take_completed_step()  # earlier, with async scheduling
        for result in results:
            if state := self.request_state(result.request_id):
                if any(out.token_ids or out.finish_reason for out in result.outputs):
                    state.note_prefill(completed_step, hits)
                moved |= self._record(state, result, completed_step)
        self._step += 1
        self._heartbeat(moved)
        return moved

    def _timing(self, call: Callable[[], Any]) -> Any:
        began = time.perf_counter()
        result = call()
        self._clock += time.perf_counter() - began
        return result

    def _record(self, state: RequestState, result: Any, step: int) -> bool:
        """Keep a `RequestOutput`, and say whether it brought a token or finished the request."""
        state.result = result
        state.cached = max(state.cached, result.num_cached_tokens or 0)
        self.reports_cache_hits |= result.num_cached_tokens is not None
        grew = False
        for completion in result.outputs:
            if completion.token_ids or completion.finish_reason:
                sample = state.samples.setdefault(completion.index, _Sample())
                new = len(completion.token_ids) - len(sample.steps)
                sample.completion = completion
                sample.steps += [step] * new
                sample.seconds += [self._clock - state.sent_at] * new
                grew |= new > 0
        if any(len(s.steps) > state.request.max_tokens + OVERRUN for s in state.samples.values()):
            raise Stalled("overrun", f"request {state.index} runs on far past its max_tokens")
        return grew or bool(result.finished)

    def name_of(self, request: int) -> str:
        """Return the id under which the request with this index is added to the engine."""
        return list(self._states)[request]

    def request_state(self, name: str) -> RequestState | None:
        """Find a request's state by vLLM's internal id."""
        match = _ID.search(name)  # vLLM adds prefixes and suffixes of its own
        return self._states.get(match[0]) if match else None


class StepObserver(Observer):
    """An observer inside an offline engine's process, which is told of each step and phase."""

    def __init__(self, stepper: Stepper) -> None:
        self.stepper, self.scheduling = stepper, stepper.scheduling
        self.begin()

    def begin(self) -> None:
        pass

    def before_step(self) -> None:
        pass

    def after_step(
        self, number: int, live: list[RequestState], ran: list[tuple[RequestState, Work]]
    ) -> None:
        """Observe a step. `live` has the requests live before it, and `ran` those that got work."""

    def after_phase(self) -> None:
        pass
