"""What the kit tells the user while it works."""

import contextlib
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TextIO

log = logging.Logger("vllm_spyre_tests", logging.INFO)
"""It is made outside `logging`'s registry, where pytest would capture it and repeat it in failures."""
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def escape_for_terminal(text: str) -> str:
    """Escape text so that a terminal only shows it, and a CI runner takes no command from it."""
    text = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], _COLOUR.sub("", text))
    # A CI runner takes `::` at the start of a line, and `##[` anywhere, as a command.
    return re.sub(r"(?m)^(\s*):(?=:)", r"\1\\x3a", text).replace("##[", "#\\x23[")


@dataclass(frozen=True)
class Task:
    """A record of the log with this as its `task` says what its process is doing from now on."""

    name: str
    is_announced: bool = False


_tasks = [""]


@contextlib.contextmanager
def task(name: str, is_announced: bool = True) -> Iterator[None]:
    """Say what takes the time within this block, as in "starting eager-prefix-tiny-llama"."""
    _tasks.append(name)
    log.info(name, extra={"task": Task(name, is_announced)})
    try:
        yield
    finally:
        _tasks.pop()
        log.info(_tasks[-1], extra={"task": Task(_tasks[-1])})


def shown(record: logging.LogRecord) -> str:
    return f"[vllm-spyre-tests] {escape_for_terminal(record.getMessage())}"


class _Handler(logging.StreamHandler[TextIO]):
    """A handler that ignores write errors, since a closed terminal is no reason to stop a run."""

    prefix, announces_tasks = "", True

    def emit(self, record: logging.LogRecord) -> None:
        change = getattr(record, "task", None)
        if not change or (change.is_announced and self.announces_tasks):
            super().emit(record)

    def format(self, record: logging.LogRecord) -> str:
        return self.prefix + shown(record)

    def handleError(self, record: logging.LogRecord) -> None:
        pass


@contextlib.contextmanager
def logging_to(
    stream: TextIO, among_dots: bool = False, announces_tasks: bool = True
) -> Iterator[None]:
    """Send the log to `stream`. With `among_dots`, each message starts on a new line, and pytest's
    progress dots may follow it.
    """
    handler = _Handler(stream)
    handler.announces_tasks = announces_tasks
    if among_dots:
        handler.prefix, handler.terminator = "\n", " "
    old_handlers, log.handlers = log.handlers, [handler]
    try:
        yield
    finally:
        log.handlers = old_handlers
