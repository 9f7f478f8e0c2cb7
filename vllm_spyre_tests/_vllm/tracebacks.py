"""Read exceptions and stacks from an engine's log, and find the one that explains a crash.

One fault leaves several tracebacks, since each of vLLM's processes reports the death of the next.
"""

import functools
import linecache
import re
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Literal, NamedTuple

from vllm_spyre_tests._backends import plugins
from vllm_spyre_tests._base.secrets import hidden
from vllm_spyre_tests._records.crashes import Crash, Frame

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_TRACEBACK = "Traceback (most recent call last)"
_FRAME = re.compile(r'File "(.*)", line (\d+),? in (\S+)')
_THREAD = re.compile(r"(?:[Tt]hread 0x\w+.*|Stack) \(most recent call first\):")
_FATAL = re.compile(r"Fatal Python error: .*")
_ENDS_A_TRACEBACK = re.compile(r"[\w.<>]+(:.*)?")
_ERROR_LINE = re.compile(
    r"(?:^|[\])] )((?:\w+\.)*\w*(?:Error|Exception)\b(?::.*)?|vllm.*: error: .*)$"
)
_ECHO = re.compile(r"root cause above|See stack trace|EngineDeadError|EngineGenerateError")
"""An exception with these words only points to an earlier one."""
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|remote process exited")
_HANDLED = re.compile(r"\b(DEBUG|INFO|WARNING)\b")
_WORKER = re.compile(r"\(\w*Worker|multiproc_executor")
_LINK = re.compile(r"(direct cause) of the following|(During handling) of the above")
_MAX_LOG_LINES, _MAX_LINE_LENGTH, _MESSAGE_LINES = 30, 300, 4


class Call(NamedTuple):
    """One entry of a stack, as Python prints it."""

    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Raised:
    """An exception, as a log shows it."""

    text: str
    """This is the exception's type and the first line of its message."""
    frames: tuple[Call, ...]
    lines: tuple[str, ...] = ()
    """These are the traceback's lines, without the prefix that vLLM's logger gives each."""
    prefix: str = ""
    end: int = 0
    """This is the index of the log's line that has `text`."""
    link: str = ""
    """This is "direct cause" or "During handling" if the next exception is chained to this one."""

    @property
    def type(self) -> str:
        return self.text.partition(":")[0].rpartition(".")[2]

    @property
    def message(self) -> str:
        return self.text.partition(":")[2].strip()

    @property
    def is_harmless(self) -> bool:
        """True if it was only logged as a warning, or came from Python's clean-up at exit."""
        in_clean_up = self.frames and (
            self.frames[0].function == "__del__" or "resource_tracker" in self.frames[0].file
        )
        return bool(in_clean_up or _HANDLED.search(self.prefix))

    def __str__(self) -> str:
        return self.text[:300] + (f" in {self.frames[-1].function}" if self.frames else "")


def _lines_of(log: str) -> list[str]:
    return [line.rstrip() for line in _COLOUR.sub("", log).splitlines()]


def _calls(lines: Iterable[str]) -> tuple[Call, ...]:
    found = filter(None, map(_FRAME.search, lines))
    return tuple(Call(match[1], int(match[2]), match[3]) for match in found)


def exceptions_in(log: str) -> Iterator[Raised]:
    """Yield an exception for each traceback, in the order of the log."""
    lines = _lines_of(log)
    for start, line in enumerate(lines):
        if _TRACEBACK in line:
            yield _traceback_at(lines, start)


def _traceback_at(lines: Sequence[str], start: int) -> Raised:
    """Only lines with the same prefix belong to it, since workers write at the same time."""
    prefix = lines[start].partition(_TRACEBACK)[0]
    if not any(line.startswith(f"{prefix}  File") for line in lines[start + 1 : start + 50]):
        prefix = ""
    numbers = (n for n in range(start + 1, len(lines)) if f"{lines[n]} ".startswith(prefix))
    shown, text, end = [f"{_TRACEBACK}:"], "an exception", start
    for number in numbers:
        if _TRACEBACK in (line := lines[number][len(prefix) :]):
            break
        if match := _ENDS_A_TRACEBACK.fullmatch(line):
            text, end = match[0], number
            break
        if not line.startswith(" ") and (match := _ERROR_LINE.search(line)):
            text, end = match[1], number
            break
        shown.append(line)
    frames, link, rest = _calls(shown), "", [text]
    for line in (lines[number][len(prefix) :] for number in numbers):
        if (match := _LINK.search(line)) or _TRACEBACK in line:
            link = (match[1] or match[2]) if match else ""
            break
        rest.append(line)
    return Raised(text, frames, (*shown, *rest[:_MESSAGE_LINES]), prefix, end, link)


def stacks_in(log: str) -> list[tuple[Call, ...]]:
    """Return each thread's calls, outermost first, from what `faulthandler` has printed."""
    stacks = []
    for part in _THREAD.split(log)[1:]:
        # A traceback has a comma before "in", and may follow the last stack.
        lines = [line for line in part.splitlines() if re.search(r"line \d+ in ", line)]
        stacks.append(_calls(reversed(lines)))
    return stacks


def tracebacks(log: str) -> list[str]:
    """Describe each traceback by its exception and its last function, without duplicates."""
    return list(dict.fromkeys(map(str, exceptions_in(log))))


def root_cause(log: str) -> str:
    """Return the last error that does more than point to an earlier one, or ""."""
    lines, raised = _lines_of(log), list(exceptions_in(log))
    found = {n: match[1] for n, line in enumerate(lines) if (match := _ERROR_LINE.search(line))}
    found |= {n: match[0] for n, line in enumerate(lines) if (match := _FATAL.match(line))}
    found |= {one.end: one.text for one in raised if one.frames}
    harmless = {one.end for one in raised if one.is_harmless}
    # When one rank dies, the others log a lost connection. That is the cause only as a last resort.
    for number in sorted(found, key=lambda n: (bool(_LOST_PEER.search(found[n])), -n)):
        if not (number in harmless or _ECHO.search(cause := found[number])):
            # pydantic names the field and its problem on the next two lines.
            detail = lines[number + 1 : number + 3] if "validation error" in cause else []
            return " ".join([cause, *map(str.strip, detail)])[:1000]
    return ""


def first_exception(log: str) -> Raised | None:
    """Return the exception that the log's last error comes from.

    A worker's exception wins, since the engine may meet it only as a missing answer. Otherwise the
    last error is traced back, through the exceptions that it wraps or repeats.
    """
    if fatal := _FATAL.search(log):
        current = log[fatal.end() :].partition("Current thread")
        return Raised(fatal[0], next(iter(stacks_in("".join(current[1:]))), ()))
    every = [one for one in exceptions_in(log) if one.frames and not one.is_harmless]
    real = [one for one in every if not _ECHO.search(one.text)]
    real = [one for one in real if not _LOST_PEER.search(one.text)] or real
    if not real:
        return None
    of_workers = (r for r in real if _WORKER.search(r.prefix) and r.link != "During handling")
    origin = next(of_workers, real[-1])
    while origin.link == "direct cause" and (later := [r for r in real if r.end > origin.end]):
        origin = later[0]
    for earlier in reversed([one for one in real if one.end < origin.end]):
        is_next = real[real.index(earlier) + 1] is origin
        is_repeated = (earlier.message or earlier.type)[:200] in "\n".join(
            origin.lines[-_MESSAGE_LINES:]
        )
        if is_repeated or (is_next and earlier.link == "direct cause"):
            origin = earlier
    return origin


def crash_of(
    kind: Literal["start", "crash"], event: str, log: str, exit_code: int | None = None
) -> Crash:
    """Make a `Crash` from the log and from `event`, which says what the kit saw happen."""
    words = root_cause(log)
    said = words or _last_logged_error(log)
    cause = f"{event}: {said}" if said else event
    return with_its_origin(Crash(kind=kind, cause=cause, words=words, exit_code=exit_code), log)


def _last_logged_error(log: str) -> str:
    """A process that was killed leaves no traceback, and vLLM then logs that it died."""
    lines = _lines_of(log.partition(_TRACEBACK)[0])
    errors = (re.search(r"\bERROR [^\]]*\] (\S.*)", line) for line in reversed(lines))
    return next((match[1][:300] for match in errors if match), "")


def with_its_origin(crash: Crash, log: str) -> Crash:
    """Give the crash the stack of the log's first exception, and name that if it is another."""
    if not (origin := first_exception(log)):
        return crash
    crash = crash.but(stack=frames_of(origin.frames))
    if all(str(origin) == text for text in tracebacks(log)):
        return crash
    is_named = origin.type in crash.cause and origin.message[:200] in crash.cause
    cause = crash.cause if is_named else f"{crash.cause}; first {origin}"
    # The words of a start decide whether it is a refusal, so they stay the last error's alone.
    words = crash.words if crash.kind == "start" else f"{crash.words}; first {origin}"
    return crash.but(cause=cause, words=words)


def excerpt(log: str, of_a_crash: bool) -> list[str]:
    """Return the end of the first exception's traceback, or else of the whole log."""
    origin = first_exception(log) if of_a_crash else None
    lines = origin.lines if origin and origin.lines else log.strip().splitlines()
    worded = [line[:_MAX_LINE_LENGTH] for line in lines if line.strip(" ^~")]
    return worded[-_MAX_LOG_LINES:]


def frames_of(calls: Iterable[Call]) -> tuple[Frame, ...]:
    """Give each call its source line, and a path that starts at its package."""
    linecache.checkcache()
    return tuple(
        Frame(
            file=_within_its_package(call.file),
            line=call.line,
            function=call.function,
            code=hidden(linecache.getline(call.file, call.line).strip())[:120],
            in_plugin=is_the_plugins(call.file),
        )
        for call in calls
    )


def is_the_plugins(file: str) -> bool:
    return _within_its_package(file).partition("/")[0] in plugins.import_names()


@functools.cache
def _within_its_package(file: str) -> str:
    """A file of Python's own library gets the folder `python/`. An unknown one stays as it is."""
    path = PurePath(file)
    packages = {"vllm", __name__.partition(".")[0], *plugins.import_names()}
    if installed := [n for n, part in enumerate(path.parts) if part.endswith("-packages")]:
        return "/".join(path.parts[installed[-1] + 1 :])
    if path.is_relative_to(library := sysconfig.get_path("stdlib")):
        return f"python/{path.relative_to(library)}"
    checkouts = [n for n, part in enumerate(path.parts) if part in packages]
    own = [n for n in checkouts if path.parts[n] != "vllm"] or checkouts
    return "/".join(path.parts[own[-1] :]) if own else file
