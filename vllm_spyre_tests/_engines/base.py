"""What every engine offers, and what it is started from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from vllm_spyre_tests._data.scenarios import Request
from vllm_spyre_tests._data.terms import Kind
from vllm_spyre_tests._data.transcripts import Breakdown, EngineFacts, Transcript
from vllm_spyre_tests._processes.children import Child
from vllm_spyre_tests._processes.journal import Journal


@dataclass(frozen=True, kw_only=True)
class Launch:
    """The order for one engine."""

    name: str
    journal: Journal
    launcher: Path
    """The service that forks the engine's process."""
    kind: Kind
    arguments: Mapping[str, Any]
    """For `vllm.LLM`, the model's folder included."""
    environment: Mapping[str, str]
    forks: bool
    """The launcher has imported vLLM, and may import more of it."""
    preparations: Mapping[str, bool]
    """For `vllm_api.prepare`."""
    grace: float
    compilations: Callable[[str], Sequence[str]]
    """Finds them in a part of the log."""
    volume_variable: str | None
    pads_by_blocks: bool
    block: int
    warmup: tuple[tuple[int, int, int], ...]
    """Empty unless batching is static."""
    start_timeout: float
    step_timeout: float

    def child(self, main: str, variables: Mapping[str, str], preload: Sequence[str] = ()) -> Child:
        environment = {**self.environment, **variables}
        return Child(self.launcher, main, environment, self.grace, preload, self.journal, self.name)


OVERRUN = 100
"""Tokens past `max_tokens` that are kept for the judge, before a request is cut off."""


class NoAnswer(Exception):
    """A running server keeps answering 429, or gives no token ids. That says nothing of its tokens."""

    transcript: Transcript | None = None
    """With the answers that did come, which are judged as usual."""


class StartFailed(Exception):
    """The engine did not start, or is not the one that was asked for."""

    def __init__(self, breakdown: Breakdown, log: str = "") -> None:
        super().__init__(breakdown.cause)
        self.breakdown = breakdown
        self.log = log


class RunningEngine(Protocol):
    """Constructing one starts it, or raises `StartFailed`."""

    facts: EngineFacts

    def run(self, requests: Sequence[Request]) -> Transcript:
        """A crash or a hang comes back as the transcript's breakdown."""

    def log(self, whole: bool = False) -> str:
        """vLLM's log. Unless `whole`, only its end."""

    def close(self) -> None: ...
