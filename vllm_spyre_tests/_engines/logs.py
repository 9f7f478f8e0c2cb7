"""The cause of a death, from vLLM's log."""

import re
from typing import Literal

from vllm_spyre_tests._data.transcripts import Breakdown

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_EXCEPTION = re.compile(
    r"(?:^|[\])] )((?:\w+\.)*\w*(?:Error|Exception)\b(?::.*)?|vllm.*: error: .*)$"
)
_ECHOES = ("root cause above", "See stack trace", "EngineDeadError", "EngineGenerateError")


def root_cause(log: str) -> str:
    """The last exception that is more than a pointer to an earlier one, else the last line."""
    lines = [line.rstrip() for line in _COLOUR.sub("", log).splitlines() if line.strip()]
    start = max((i for i, line in enumerate(lines) if "Traceback (most" in line), default=None)
    found = [(i, match[1]) for i, line in enumerate(lines) if (match := _EXCEPTION.search(line))]
    for index, cause in reversed(found):
        if not any(echo in cause for echo in _ECHOES):
            detail = lines[index + 1 : index + 3] if "validation error" in cause else []
            return " ".join([cause, *map(str.strip, detail)])[:1000]
    return lines[-1][:300] if lines and start is not None else ""


def breakdown_of(
    kind: Literal["start", "crash"], event: str, log: str, exit_code: int | None = None
) -> Breakdown:
    """`event` is what the kit saw of it."""
    words = root_cause(log)
    cause = f"{event}: {words}" if words else event
    return Breakdown(kind=kind, cause=cause, words=words, exit_code=exit_code)
