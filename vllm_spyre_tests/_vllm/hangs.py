"""A hang is reported with the line at which the engine is stuck, and on CPU within seconds.

A step may take `timeouts.step`. If you have not set that, an engine on CPU is given up sooner:
after 10 s without a token, or three times the processor time of its start if that is more. Time in
which it waits for a core or a disk does not count, so a loaded machine raises no alarm. The engine
must also be asleep, or be looping in the code of vLLM or the plugin. While it runs a model, a
compiler or any other library, it gets the whole time-out.
"""

import time
from collections.abc import Callable, Iterable, Sequence

from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._processes import stacks
from vllm_spyre_tests._processes.children import Child
from vllm_spyre_tests._records.crashes import Crash, Frame
from vllm_spyre_tests._vllm.base import StartFailed
from vllm_spyre_tests._vllm.tracebacks import crash_of, frames_of, stacks_in

_LEAST_SECONDS, _TIMES_THE_START = 10.0, 3
_UNWATCHED_SECONDS, _LONGEST_TICK_SECONDS = 1.0, 1.0
_SAMPLES, _SAMPLE_SECONDS = 10, 0.05
_PLUMBING = (
    *("python/", "vllm/", "vllm_spyre_tests/", "torch/utils/", "torch/distributed/"),
    *("zmq/", "uvloop/", "uvicorn/", "tqdm/", "<frozen runpy>", "<string>"),
)
"""Code in these folders calls or waits, and does no long work of its own."""

Stack = tuple[Frame, ...]


class Watchdog:
    """Tells when an engine that has started is surely stuck."""

    def __init__(
        self, spec: EngineSpec, child: Child, count_tokens: Callable[[], int] = int
    ) -> None:
        """`count_tokens` shows progress that the caller does not see, as in an unstreamed answer."""
        self._child, self._count_tokens = child, count_tokens
        # An engine that sleeps may be waiting for its device, or for Ray's workers.
        is_local = spec.backend.hardware == "cpu" and not spec.uses_ray
        self._is_on = is_local and not spec.settings.timeouts.step
        start = sum(map(stacks.processor_seconds, child.family())) if self._is_on else 0
        self._usual_patience = max(_LEAST_SECONDS, _TIMES_THE_START * start)
        self._since = 0.0
        self._tokens: int | None = None

    def is_stuck(self, since: float) -> bool:
        """Call this a few times a second. `since` is the monotonic time of the last progress."""
        if not self._is_on or time.monotonic() - since < _UNWATCHED_SECONDS:
            return False
        if since != self._since or self._child.is_paused():
            self._since = since
            self._watch_anew(self._usual_patience)
        self._tick()
        if self._tokens is None and self._silent > self._patience / 2:
            self._tokens = self._count_tokens()
        if self._silent < self._patience:
            return False
        if self._shows_no_work() and self._count_tokens() == self._tokens:
            return True
        self._watch_anew(2 * self._patience)
        return False

    def _watch_anew(self, patience: float) -> None:
        self._patience, self._silent, self._busy = patience, 0.0, 0.0
        self._tokens = None
        self._ticked = time.monotonic()
        self._used = sum(map(stacks.processor_seconds, self._child.family()))

    def _tick(self) -> None:
        """Count the time since the last call, as far as the engine slept or had a core."""
        family, now = self._child.family(), time.monotonic()
        used = sum(map(stacks.processor_seconds, family))
        passed = min(now - self._ticked, _LONGEST_TICK_SECONDS)
        ran = min(max(used - self._used, 0), passed)
        awake = [process for process in family if not stacks.is_asleep(process)]
        self._ticked, self._used = now, used
        if all(map(stacks.prints_on_request, awake)):  # Others are programs such as a compiler.
            self._silent += ran if awake else passed
            self._busy += ran

    def _shows_no_work(self) -> bool:
        is_asleep = self._busy < self._silent / 20
        for _ in range(1 if is_asleep else _SAMPLES):
            threads = _stacks_of(self._child)
            if is_asleep:  # Only the engine's own threads can be waiting for a compiler.
                works = _has(map(_from_the_engine_on, threads), _waits_for_a_compiler)
            else:
                works = _has(threads, _is_in_a_library)
            if works or not threads:
                return False
            time.sleep(_SAMPLE_SECONDS)
        return True


def _has(threads: Iterable[Stack], holds: Callable[[Frame], bool]) -> bool:
    return any(holds(frame) for stack in threads for frame in stack)


def _waits_for_a_compiler(frame: Frame) -> bool:
    """Another engine may hold the lock of a compile cache."""
    return frame.file.startswith(("torch/_inductor/", "torch/utils/file_baton", "filelock/"))


def _is_in_a_library(frame: Frame) -> bool:
    return not (frame.in_plugin or frame.file.startswith(_PLUMBING))


def failed_start(what: str, child: Child, error: Exception, timeout: float) -> StartFailed:
    """Describe a start of an "engine" or a "server" that ended with `ChildEnded` or timed out."""
    if isinstance(error, TimeoutError):
        cause = f"the {what} did not start in {timeout:g} s"
        crash = Crash(kind="start", cause=cause, words="", stack=where_stuck(child))
    else:
        event = f"the {what} {error} while starting"
        crash = crash_of("start", event, child.log(whole=True), child.exit_code)
    return StartFailed(crash, child.log(whole=True))


def where_stuck(child: Child) -> Stack:
    """Return the stack that says most about a hang, or none if the engine does not tell.

    An engine that loops may be anywhere in its loop, so it is asked until it is in the plugin.
    """
    seen: list[Stack] = []
    for _ in range(_SAMPLES):
        seen += map(_from_the_engine_on, threads := _stacks_of(child))
        if not threads or any(map(_is_a_step_of_the_plugin, seen)):
            break
        time.sleep(_SAMPLE_SECONDS)
    return max(seen, key=_how_telling, default=())


def _is_a_step_of_the_plugin(stack: Stack) -> bool:
    """A thread that the plugin started itself may just be waiting for work."""
    return any(frame.in_plugin for frame in stack[1:]) and not stack[0].in_plugin


def _how_telling(stack: Stack) -> tuple[bool, bool, int]:
    """A rank that is in a collective operation is waiting for the one that is stuck."""
    waits_for_a_rank = any(frame.file.startswith("torch/distributed/") for frame in stack)
    return _is_a_step_of_the_plugin(stack), not waits_for_a_rank, len(stack)


def _stacks_of(child: Child) -> list[Stack]:
    return [frames_of(calls) for calls in stacks_in(child.print_stacks())]


def _from_the_engine_on(stack: Sequence[Frame]) -> Stack:
    """Drop the calls before the first of vLLM or the plugin. Other threads are left with none."""
    entries = (n for n, f in enumerate(stack) if f.in_plugin or f.file.startswith("vllm/"))
    return tuple(stack[next(entries, len(stack)) :])
