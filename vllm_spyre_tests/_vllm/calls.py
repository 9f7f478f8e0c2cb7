"""Calls to a server, bounded in time by their progress.

An HTTP library's time-out is between bytes, so a server that trickles pings never meets it.
"""

import concurrent.futures
import time
from collections.abc import Callable, Collection
from concurrent.futures import Future
from threading import Thread
from typing import Any, TypeVar

import openai

from vllm_spyre_tests._vllm.base import NoAnswer

T = TypeVar("T")
_POLL = 0.2
_TRIES, _LONGEST_PAUSE = 4, 10.0


class Calls:
    """Each runs in a thread. Waiting ends when none has got anywhere for `timeout` seconds."""

    def __init__(
        self, timeout: float, is_paused: Callable[[], bool], generated: Callable[[], int]
    ) -> None:
        """`generated` is the server's own count of tokens. It shows that a long answer gets on."""
        self.timeout, self._is_paused, self._generated = timeout, is_paused, generated
        self._progressed = time.monotonic()

    def progress(self) -> None:
        self._progressed = time.monotonic()

    def begin(self, call: Callable[[], T], delay: float = 0) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            time.sleep(delay)
            try:
                future.set_result(self._when_let_in(call))
            except Exception as error:
                future.set_exception(error)
            self.progress()

        self.progress()
        Thread(target=run, daemon=True).start()  # a daemon, so that Ctrl-C does not wait for it
        return future

    def wait(self, futures: Collection[Future[Any]]) -> None:
        """Raises `TimeoutError`."""
        halfway: int | None = None
        while futures := concurrent.futures.wait(futures, _POLL).not_done:
            if self._is_paused():
                self.progress()
            silence = time.monotonic() - self._progressed
            if silence < self.timeout / 2:
                halfway = None
            elif halfway is None:
                halfway = self._generated()
            elif silence > self.timeout:
                if self._generated() <= halfway:
                    raise TimeoutError(f"no answer, and no token, came in {self.timeout:g} s")
                self.progress()

    def result(self, call: Callable[[], T]) -> T:
        self.wait([future := self.begin(call)])
        return future.result()

    def _when_let_in(self, call: Callable[[], T]) -> T:
        """A request that got a 429 has not run, so sending it again repeats nothing."""
        pause = 0.0
        for _ in range(_TRIES):
            time.sleep(min(pause, _LONGEST_PAUSE, self.timeout / 2))
            try:
                return call()
            except openai.RateLimitError as error:
                self.progress()
                asked = error.response.headers.get("retry-after", "")
                pause = float(asked) if asked.isdecimal() else 0.5
        raise NoAnswer(f"the server limits the rate of requests: it answered 429 {_TRIES} times")
