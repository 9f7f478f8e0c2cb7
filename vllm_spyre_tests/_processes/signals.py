"""Ctrl-C and SIGTERM interrupt a run once, however often they are sent."""

import math
import signal
import time
from collections.abc import Callable

_TIME_TO_CLEAN_UP = 5.0
_last_interrupt = -math.inf


def _interrupt(*_: object) -> None:
    """`timeout` signals twice, and the second must not break the clean-up after the first."""
    global _last_interrupt
    if (now := time.monotonic()) - _last_interrupt > _TIME_TO_CLEAN_UP:
        _last_interrupt = now
        raise KeyboardInterrupt


def interrupt_once() -> Callable[[], None]:
    """Take over both signals, unless Ctrl-C is being ignored. The result gives them back."""
    previous = {signal.SIGTERM: signal.signal(signal.SIGTERM, _interrupt)}
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        previous[signal.SIGINT] = signal.signal(signal.SIGINT, _interrupt)

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    return restore
