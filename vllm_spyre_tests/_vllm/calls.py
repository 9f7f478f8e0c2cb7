"""Calls to a server, which time out when they stop making progress.

An HTTP library's time-out counts the time between bytes, so it never fires for a server that keeps
sending pings.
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
_POLL_SECONDS = 0.2
_MAX_TRIES, _MAX_PAUSE_SECONDS = 4, 10.0


class Calls:
    """Runs each call in a thread. A wait ends when no call has progressed for `timeout` seconds."""

    def __init__(
        self, timeout: float, is_paused: Callable[[], bool], generated: Callable[[], int]
    ) -> None:
        """`generated` returns the server's token count, which shows a long answer's progress.

        `is_paused` says whether the server is stopped in a debugger.
        """
        self.timeout, self._is_paused, self._generated = timeout, is_paused, generated
        self._progressed = time.monotonic()
        self.is_stuck: Callable[[float], bool] = lambda _: False
        """This gets the time of the last progress, and may end a wait before the time-out."""

    def progress(self) -> None:
        """Restart the time-out."""
        self._progressed = time.monotonic()

    def begin(self, call: Callable[[], T], delay: float = 0) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            time.sleep(delay)
            try:
                future.set_result(self._retry_on_429(call))
            except Exception as error:
                future.set_exception(error)
            self.progress()

        self.progress()
        Thread(target=run, daemon=True).start()  # a daemon, so that Ctrl-C does not wait for it
        return future

    def wait(self, futures: Collection[Future[Any]]) -> None:
        """Wait for all the calls, or raise `TimeoutError`.

        The wait goes on if the server's count of tokens rose in the second half of the time-out.
        """
        tokens_at_halfway: int | None = None
        while futures := concurrent.futures.wait(futures, _POLL_SECONDS).not_done:
            if self._is_paused():
                self.progress()
            silence = time.monotonic() - self._progressed
            if self.is_stuck(self._progressed):
                raise TimeoutError(f"no answer, and no token, came in {silence:.0f} s")
            if silence < self.timeout / 2:
                tokens_at_halfway = None
            elif tokens_at_halfway is None:
                tokens_at_halfway = self._generated()
            elif silence > self.timeout:
                if self._generated() <= tokens_at_halfway:
                    raise TimeoutError(f"no answer, and no token, came in {self.timeout:g} s")
                self.progress()

    def result(self, call: Callable[[], T]) -> T:
        self.wait([future := self.begin(call)])
        return future.result()

    def _retry_on_429(self, call: Callable[[], T]) -> T:
        """Make the call, and retry after a 429. Such a request has not run, so nothing repeats."""
        pause = 0.0
        for _ in range(_MAX_TRIES):
            time.sleep(min(pause, _MAX_PAUSE_SECONDS, self.timeout / 2))
            try:
                return call()
            except openai.RateLimitError as error:
                self.progress()
                retry_after = error.response.headers.get("retry-after", "")
                pause = float(retry_after) if retry_after.isdecimal() else 0.5
        raise NoAnswer(
            f"the server limits the rate of requests: it answered 429 {_MAX_TRIES} times"
        )
