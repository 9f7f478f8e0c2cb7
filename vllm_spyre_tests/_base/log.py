"""What the kit tells the user while it works."""

import contextlib
import logging
import re
from collections.abc import Iterator
from typing import TextIO

log = logging.getLogger("vllm_spyre_tests")
log.setLevel(logging.INFO)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def escape_for_terminal(text: str) -> str:
    """Escape text so that a terminal only shows it, and a CI runner takes no command from it."""
    text = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], _COLOUR.sub("", text))
    # A CI runner takes `::` at the start of a line, and `##[` anywhere, as a command.
    return re.sub(r"(?m)^(\s*):(?=:)", r"\1\\x3a", text).replace("##[", "#\\x23[")


class _Handler(logging.StreamHandler[TextIO]):
    """A handler that ignores write errors, since a closed terminal is no reason to stop a run."""

    prefix = ""

    def format(self, record: logging.LogRecord) -> str:
        return self.prefix + f"[vllm-spyre-tests] {escape_for_terminal(record.getMessage())}"

    def handleError(self, record: logging.LogRecord) -> None:
        pass


@contextlib.contextmanager
def logging_to(stream: TextIO, among_dots: bool = False) -> Iterator[None]:
    """Send the log to `stream`. With `among_dots`, each message starts on a new line, and pytest's
    progress dots may follow it.
    """
    handler = _Handler(stream)
    if among_dots:
        handler.prefix, handler.terminator = "\n", " "
    old_handlers, log.handlers, log.propagate = log.handlers, [handler], False
    try:
        yield
    finally:
        log.handlers = old_handlers
