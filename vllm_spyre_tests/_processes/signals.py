"""Ctrl-C and SIGTERM interrupt a run. A repeat within a few seconds is ignored."""

import math
import signal
import time
from collections.abc import Callable

_CLEAN_UP_SECONDS = 5.0
_last_interrupt = -math.inf


def _interrupt(*_: object) -> None:
    """Raise `KeyboardInterrupt`, unless one was raised in the last `_CLEAN_UP_SECONDS`.

    The `timeout` command signals twice, and the second signal must not break the clean-up.
    """
    global _last_interrupt
    if (now := time.monotonic()) - _last_interrupt > _CLEAN_UP_SECONDS:
        _last_interrupt = now
        raise KeyboardInterrupt


def interrupt_once() -> Callable[[], None]:
    """Handle SIGTERM, and SIGINT unless it is ignored. Return a function that undoes this."""
    previous = {signal.SIGTERM: signal.signal(signal.SIGTERM, _interrupt)}
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        previous[signal.SIGINT] = signal.signal(signal.SIGINT, _interrupt)

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    return restore
