"""What every engine offers, and what every observer does."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from vllm_spyre_tests._base.secrets import hidden
from vllm_spyre_tests._base.terms import Observation
from vllm_spyre_tests._processes.children import Child
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import (
    Crash,
    EngineFacts,
    Output,
    Transcript,
)

Spawn = Callable[[str, Mapping[str, str], Sequence[str]], Child]
"""Starts a `module:function` in an engine's process, with more variables and modules to import."""
NO_RAY = "no private Ray can be had"
"""The beginning of the error with which such a start ends."""
OVERRUN = 100
"""Tokens past `max_tokens` that are kept for the judge, before a request is cut off."""


class NoAnswer(Exception):
    """A running server keeps answering 429, or gives no token ids. That says nothing of its tokens."""

    transcript: Transcript | None = None
    """With the answers that did come, which are judged as usual."""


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
    """Constructing one starts it, or raises `StartFailed`."""

    facts: EngineFacts

    def run(self, requests: Sequence[Request]) -> Transcript:
        """A crash or a hang comes back as the transcript's `crash`."""

    def close(self) -> None: ...


class Observer:
    """Reads one thing in an engine during one scenario. It is made just before that begins."""

    name: Observation
    """What a check `needs` it by."""
    trouble: str | None = None
    """Why it could not see, once it has read. The checks that need it then cannot tell."""

    def read(self, outputs: Sequence[Output]) -> dict[str, Any]:
        """Its fields of the transcript."""
        raise NotImplementedError


def observed(observers: Sequence[Observer], outputs: Sequence[Output]) -> dict[str, Any]:
    """The fields of a transcript."""
    fields = {k: v for observer in observers for k, v in observer.read(outputs).items()}
    unreadable = {observer.name: observer.trouble for observer in observers if observer.trouble}
    return fields | {"unreadable": unreadable} if unreadable else fields
