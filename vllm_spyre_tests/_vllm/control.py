"""A control call, such as `sleep` or `reload_weights`, manages the engine and generates nothing.

The kit makes such calls offline or over HTTP. An engine may refuse one, with words such as "not
supported" or "not implemented", if it then keeps working. Otherwise the call must show its effect:

- After a reset of the prefix cache, a prompt that was cached hits nothing.
- A reload first loads weights in which one matrix is negated, and the answer must change. It then
  loads the model's own weights again. The changed copy takes as much disk as one weights file.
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
"""The logprobs after these token ids tell one set of weights from another."""


class Controls:
    """Makes control calls and checks their effects. A subclass knows how to reach the engine."""

    def __init__(self, model: Path, scratch: Path) -> None:
        self._model, self._traces = model, scratch / "profile"
        self._earlier_traces: set[Path] | None = None

    def make(self, names: Sequence[ControlCall], request: int) -> list[CallOutcome]:
        """Make the calls that come before the request with this index, and return the outcomes."""
        outcomes = []
        for name in names:
            try:
                outcomes.append(CallOutcome(name=name, request=request, effect=self._make(name)))
            except TimeoutError:
                raise
            except Exception as error:
                failed = CallOutcome(name=name, request=request, error=self.describe_error(error))
                outcomes.append(
                    failed.but(effect=self._wake_if_asleep()) if "sleep" in name else failed
                )
        return outcomes

    def call(self, method: str, **arguments: Any) -> bool | None:
        """Call an engine method. Return whether it reports success, or None if it does not say."""
        raise NotImplementedError

    def load(self, weights: Path | None) -> None:
        """Call `reload_weights` in the workers, with this folder, if any, as `weights_path`."""
        raise NotImplementedError

    def top_logprobs(self) -> dict[int, float]:
        """Return the top logprobs after `PROMPT`."""
        raise NotImplementedError

    def watch_for_sleep(self) -> Callable[[], bool]:
        """Return a function that says whether the engine sleeps. Call this while it is awake."""
        return self.reports_sleeping

    def reports_sleeping(self) -> bool:
        raise NotImplementedError

    def describe_error(self, error: Exception) -> str:
        return f"{type(error).__name__}: {error}"[:1000]

    def _make(self, name: ControlCall) -> bool | None:
        """Make one call. Return whether it had its effect, or None if that is unknown."""
        match name:
            case "sleep" | "deep_sleep":
                return self._sleep(deeply=name == "deep_sleep")
            case "reload_weights":
                return self._reload()
            case "start_profile":
                self.call(name)
                self._earlier_traces = self._trace_files()
                return None
            case "stop_profile":
                earlier, self._earlier_traces = self._earlier_traces, None
                self.call(name)
                return None if earlier is None else bool(self._trace_files() - earlier)
        return self.call(name)

    def _sleep(self, deeply: bool) -> bool:
        sleeps = self.watch_for_sleep()
        self.call("sleep", level=2 if deeply else 1)
        slept = sleeps()
        self.call("wake_up")
        if deeply:  # level 2 drops the weights
            self.load(None)
        return slept

    def _wake_if_asleep(self) -> bool | None:
        """Wake an engine that sleeps although `sleep` raised, or every request would hang.

        Return True if it was asleep.
        """
        with contextlib.suppress(Exception):  # what is wrong then shows in the next request
            if self.reports_sleeping():
                self.call("wake_up")
                return True
        return None

    def _reload(self) -> bool | None:
        """Load altered weights and then the model's own. Say whether the logprobs changed."""
        if not (changed_weights := variants.with_other_weights(self._model)):
            self.load(None)
            return None
        before = self.top_logprobs()
        self.load(changed_weights)
        try:
            return self.top_logprobs() != before
        finally:
            self.load(self._model)

    def _trace_files(self) -> set[Path]:
        return {path for path in self._traces.rglob("*") if path.is_file() and path.stat().st_size}
