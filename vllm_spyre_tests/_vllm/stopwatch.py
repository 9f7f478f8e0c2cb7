"""Measure the processor time of each step, and sample which of the engine's functions used it."""

import gc
import os
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Collection

from vllm_spyre_tests._records.transcripts import Round

_SAMPLE_SECONDS = 0.02
_SLOW_SECONDS = 0.25
"""A function is reported if it takes more than this many seconds of one step."""


class Stopwatch:
    """Counts user time, without that of garbage collection.

    The time of finished child processes, such as a compiler, is included.
    """

    def __init__(self, packages: Collection[str]) -> None:
        self._packages, self._thread = packages, threading.get_ident()
        self._seconds: list[float] = []
        self._slow_functions: dict[int, list[str]] = {}
        self._gc_seconds = self._gc_began = 0.0
        self.begin()
        gc.callbacks.append(self._on_gc)
        self._closed = threading.Event()
        threading.Thread(target=self._sample_stacks, daemon=True).start()

    def begin(self) -> None:
        """Start to time one engine step."""
        self._began = self._sampled = self._now()
        self._spent = defaultdict[str, float](float)

    def end(self) -> None:
        spent = dict(self._spent)
        slow = (function for function in spent if spent[function] > _SLOW_SECONDS)
        if slowest_first := sorted(slow, key=lambda function: -spent[function]):
            step = len(self._seconds)
            self._slow_functions[step] = slowest_first
        self._seconds.append(round(self._now() - self._began, 3))

    def close(self) -> Round:
        """Stop, and return each step's seconds and its slow functions (`places`)."""
        self._closed.set()
        gc.callbacks.remove(self._on_gc)
        return Round(seconds=self._seconds, places=self._slow_functions)

    def _now(self) -> float:
        return (times := os.times()).user + times.children_user - self._gc_seconds

    def _on_gc(self, phase: str, _: object) -> None:
        if phase == "start":
            self._gc_began = time.thread_time()
        else:
            self._gc_seconds += time.thread_time() - self._gc_began

    def _sample_stacks(self) -> None:
        """Charge the time since the last sample to the innermost function of the given packages."""
        while not self._closed.wait(_SAMPLE_SECONDS):
            since, self._sampled = self._sampled, self._now()
            for frame, _ in traceback.walk_stack(sys._current_frames()[self._thread]):  # noqa: SLF001
                module = frame.f_globals.get("__name__", "")
                if module.partition(".")[0] in self._packages:
                    self._spent[f"{module}.{frame.f_code.co_name}"] += self._sampled - since
                    break
