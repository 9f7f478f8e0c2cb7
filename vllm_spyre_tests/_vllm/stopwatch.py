"""The processor time of each step, and the functions of the engine's own in which much of it went."""

import gc
import os
import sys
import threading
import time
import traceback
from collections import defaultdict
from collections.abc import Collection

from vllm_spyre_tests._records.transcripts import Round

_BETWEEN_LOOKS = 0.02
_MUCH = 0.25
"""Seconds."""


class Stopwatch:
    """It counts user time, with that of finished children such as a compiler, and without the collector's."""

    def __init__(self, packages: Collection[str]) -> None:
        self._packages, self._thread = packages, threading.get_ident()
        self._seconds: list[float] = []
        self._places: dict[int, list[str]] = {}
        self._collecting = self._collecting_since = 0.0
        self.begin()
        gc.callbacks.append(self._hear_the_collector)
        self._closed = threading.Event()
        threading.Thread(target=self._keep_looking, daemon=True).start()

    def begin(self) -> None:
        self._began = self._looked = self._now()
        self._spent = defaultdict[str, float](float)

    def end(self) -> None:
        spent = dict(self._spent)
        if places := sorted((p for p in spent if spent[p] > _MUCH), key=lambda p: -spent[p]):
            self._places[len(self._seconds)] = places
        self._seconds.append(round(self._now() - self._began, 3))

    def close(self) -> Round:
        self._closed.set()
        gc.callbacks.remove(self._hear_the_collector)
        return Round(seconds=self._seconds, places=self._places)

    def _now(self) -> float:
        return (times := os.times()).user + times.children_user - self._collecting

    def _hear_the_collector(self, phase: str, _: object) -> None:
        if phase == "start":
            self._collecting_since = time.thread_time()
        else:
            self._collecting += time.thread_time() - self._collecting_since

    def _keep_looking(self) -> None:
        while not self._closed.wait(_BETWEEN_LOOKS):
            since, self._looked = self._looked, self._now()
            for frame, _ in traceback.walk_stack(sys._current_frames()[self._thread]):  # noqa: SLF001
                if (module := frame.f_globals.get("__name__", "")).partition(".")[
                    0
                ] in self._packages:
                    self._spent[f"{module}.{frame.f_code.co_name}"] += self._looked - since
                    break
