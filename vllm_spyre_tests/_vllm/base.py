"""The interfaces of engines and observers, and the errors that engines share.

A scenario is a list of requests with their timing. An engine runs one and returns a `Transcript`,
which holds the requests and all that came back.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from vllm_spyre_tests._base.secrets import hidden
from vllm_spyre_tests._base.terms import Observation
from vllm_spyre_tests._processes.children import Child
from vllm_spyre_tests._records.crashes import Crash
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import EngineFacts, Output, Transcript

Spawn = Callable[[str, Mapping[str, str], Sequence[str]], Child]
"""Starts an engine's process from a `module:function`, its environment, and modules to preload."""
NO_RAY = "no private Ray can be had"
"""A start's error has this text if the kit cannot give the engine a Ray cluster of its own."""
OVERRUN = 100
"""A request may run this many tokens past `max_tokens` before the kit cuts it off."""


class NoAnswer(Exception):
    """A server keeps answering 429, or gives no token ids, so its answer cannot be judged."""

    transcript: Transcript | None = None
    """This holds the answers that did come, which are judged as usual."""


class StartFailed(Exception):
    """The engine did not start, or is not the one that was asked for."""

    def __init__(self, crash: Crash, log: str = "") -> None:
        self.crash = crash.but(cause=hidden(crash.cause))
        super().__init__(self.crash.cause)
        self.log = log

    def transcript(self, requests: Sequence[Request] = ()) -> Transcript:
        """Return the transcript of these requests, which the engine never got."""
        return Transcript(requests=tuple(requests), crash=self.crash)


class RunningEngine(Protocol):
    """An engine that takes scenarios. Its constructor starts it, or raises `StartFailed`."""

    facts: EngineFacts

    def run(self, requests: Sequence[Request]) -> Transcript:
        """Run a scenario. A crash or a hang comes back as the transcript's `crash`."""

    def close(self) -> None: ...


class Observer:
    """Reads one part of an engine, such as its scheduler. Each scenario gets new observers."""

    name: Observation
    """A check of the transcript lists this name in its `needs` if it uses this observer."""
    unreadable_reason: str | None = None
    """If `read` got nothing, this says why. Checks that need the observer then cannot decide."""

    def read(self, outputs: Sequence[Output]) -> dict[str, Any]:
        """Return the fields that this observer adds to the transcript."""
        raise NotImplementedError


def observed(observers: Sequence[Observer], outputs: Sequence[Output]) -> dict[str, Any]:
    """Read every observer, and return their fields of the transcript."""
    fields = {k: v for observer in observers for k, v in observer.read(outputs).items()}
    unreadable = {
        observer.name: observer.unreadable_reason
        for observer in observers
        if observer.unreadable_reason
    }
    return fields | {"unreadable": unreadable} if unreadable else fields
