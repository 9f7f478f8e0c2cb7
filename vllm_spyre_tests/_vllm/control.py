"""Makes control calls, offline or over HTTP, and looks for the effect of each.

A call may be refused, with words such as "not supported" or "not implemented", if the engine then
lives on. Otherwise it must show its effect:

- After a reset of the prefix cache, a prompt that was cached hits nothing.
- A reload first loads weights in which one matrix is negated, and the answer must change. It then
  loads the model's own again. The copy takes as much disk as one shard.
- Stopping the profiler leaves a trace.
- Offline, sleep frees at least half as much as the weights take, or it counts as ignored. A server
  need only say that it sleeps.
"""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from vllm_spyre_tests._models import variants
from vllm_spyre_tests._records.requests import ControlCall
from vllm_spyre_tests._records.transcripts import CallOutcome

PROMPT = [5, 6, 7, 8]
"""Its answer tells one set of weights from another."""


class Controls:
    """The calls themselves. A subclass knows how to reach the engine."""

    def __init__(self, model: Path, scratch: Path) -> None:
        self._model, self._traces = model, scratch / "profile"
        self._earlier_traces: set[Path] | None = None

    def make(self, names: Sequence[ControlCall], request: int) -> list[CallOutcome]:
        outcomes = []
        for name in names:
            try:
                outcomes.append(CallOutcome(name=name, request=request, effect=self._make(name)))
            except TimeoutError:
                raise
            except Exception as error:
                failed = CallOutcome(name=name, request=request, error=self.words(error))
                outcomes.append(failed.but(effect=self._rouse()) if "sleep" in name else failed)
        return outcomes

    def call(self, method: str, **arguments: Any) -> bool | None:
        """One of the engine's own, and whether it says that it succeeded."""
        raise NotImplementedError

    def load(self, weights: Path | None) -> None:
        raise NotImplementedError

    def answer(self) -> dict[int, float]:
        """The top logprobs after `PROMPT`."""
        raise NotImplementedError

    def watch_for_sleep(self) -> Callable[[], bool]:
        """Called while it is awake. The result tells whether it now sleeps."""
        return self.says_it_sleeps

    def says_it_sleeps(self) -> bool:
        raise NotImplementedError

    def words(self, error: Exception) -> str:
        return f"{type(error).__name__}: {error}"[:1000]

    def _make(self, name: ControlCall) -> bool | None:
        match name:
            case "sleep" | "deep_sleep":
                return self._sleep(deeply=name == "deep_sleep")
            case "reload_weights":
                return self._reload()
            case "start_profile":
                self.call(name)
                self._earlier_traces = self._written()
                return None
            case "stop_profile":
                earlier, self._earlier_traces = self._earlier_traces, None
                self.call(name)
                return None if earlier is None else bool(self._written() - earlier)
        return self.call(name)

    def _sleep(self, deeply: bool) -> bool:
        sleeps = self.watch_for_sleep()
        self.call("sleep", level=2 if deeply else 1)
        slept = sleeps()
        self.call("wake_up")
        if deeply:
            self.load(None)
        return slept

    def _rouse(self) -> bool | None:
        """After a sleep that raised, whether it sleeps all the same. Every request would then hang."""
        with contextlib.suppress(Exception):  # what is wrong then shows in the next request
            if self.says_it_sleeps():
                self.call("wake_up")
                return True
        return None

    def _reload(self) -> bool | None:
        """Loading the same weights would show nothing, so others go first."""
        if not (others := variants.with_other_weights(self._model)):
            self.load(None)
            return None
        before = self.answer()
        self.load(others)
        try:
            return self.answer() != before
        finally:
            self.load(self._model)

    def _written(self) -> set[Path]:
        return {path for path in self._traces.rglob("*") if path.is_file() and path.stat().st_size}
