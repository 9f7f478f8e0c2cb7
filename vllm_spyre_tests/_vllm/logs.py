"""Read vLLM's log for the cause of a crash, and for compilations after warm-up."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._processes.children import Child
from vllm_spyre_tests._records.transcripts import Crash, EngineFacts, Output
from vllm_spyre_tests._vllm.base import Observer

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_EXCEPTION = re.compile(
    r"(?:^|[\])] )((?:\w+\.)*\w*(?:Error|Exception)\b(?::.*)?|vllm.*: error: .*)$"
)
_TRACEBACK = "Traceback (most recent call last)"
_FRAME = re.compile(r'File "(.*)", line (\d+), in (\S+)')
_SECONDARY_ERRORS = (
    "root cause above",
    "See stack trace",
    "EngineDeadError",
    "EngineGenerateError",
)
"""An exception that contains one of these only points to an earlier exception."""
_COMPILED = re.compile(r"\[vllm-spyre-tests\] torch compiled (\S+) of (.+?\.py):(\d+)")
_KERNEL = re.compile(r"\[vllm-spyre-tests\] (Triton compiled \S+)")
_MODEL_FUNCTIONS = ("forward", "torch_dynamo_resume_in_forward")
"""After a break in its graph, torch names the rest of a function in the second way."""
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|remote process exited")


class Frame(NamedTuple):
    """One entry of a traceback."""

    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Raised:
    """An exception, as a log shows it."""

    text: str
    """This is the exception's type and the first line of its message."""
    frames: tuple[Frame, ...]

    @property
    def type(self) -> str:
        return self.text.partition(":")[0].rpartition(".")[2]

    @property
    def message(self) -> str:
        return self.text.partition(":")[2].strip()

    def __str__(self) -> str:
        return self.text[:300] + (f" in {self.frames[-1].function}" if self.frames else "")


class Compilations(Observer):
    """Finds the compilations while requests run: the backend's, or else torch's and Triton's.

    It also has the backend count the images that the log shows to be encoded.
    """

    name = "compilations"

    def __init__(self, spec: EngineSpec, child: Child, facts: EngineFacts) -> None:
        self._spec, self._child, self._plugin = spec, child, facts.platform.partition(".")[0]
        self.start = child.log_size()

    def read(self, outputs: Sequence[Output]) -> dict[str, Any]:
        log, spec = self._child.log(self.start, whole=True), self._spec
        by_torch = list(_compiled_by_torch(log, self._plugin, spec.options.no_speedups))
        if spec.backend.compiles_each_length and not spec.options.no_speedups:
            by_torch = []
        by_triton = dict.fromkeys(_KERNEL.findall(log) if spec.options.no_speedups else ())
        found = {"compilations": spec.backend.compilations(log) or [*by_torch, *by_triton]}
        return found | {"encodings": spec.backend.encodings(log) if spec.setup.multimodal else None}


def _compiled_by_torch(log: str, plugin: str, with_helpers: bool) -> Iterator[str]:
    """Describe what the log shows torch to have compiled, of the model and of the package `plugin`.

    With `with_helpers`, every other function counts too.
    """
    for function, path, line in dict.fromkeys(_COMPILED.findall(log)):
        is_the_plugins = plugin != "vllm" and f"/{plugin}/" in path
        is_the_model = function.partition("_at_")[0] in _MODEL_FUNCTIONS
        if with_helpers or is_the_plugins or is_the_model:
            yield f"torch compiled {function} ({path.rpartition('/')[2]}:{line})"


def root_cause(log: str) -> str:
    """Return the last exception that does more than point to an earlier one.

    If there is none but the log has a traceback, return the log's last line.
    """
    lines = [line.rstrip() for line in _COLOUR.sub("", log).splitlines() if line.strip()]
    start = max((i for i, line in enumerate(lines) if _TRACEBACK in line), default=None)
    found = [(i, match[1]) for i, line in enumerate(lines) if (match := _EXCEPTION.search(line))]
    # When one rank dies, the others log a lost connection. That is the cause only as a last resort.
    found.sort(key=lambda line_and_text: not _LOST_PEER.search(line_and_text[1]))
    for index, cause in reversed(found):
        if not any(phrase in cause for phrase in _SECONDARY_ERRORS):
            # pydantic names the field and its problem on the next two lines.
            detail = lines[index + 1 : index + 3] if "validation error" in cause else []
            return " ".join([cause, *map(str.strip, detail)])[:1000]
    return lines[-1][:300] if lines and start is not None else ""


def exceptions_in(log: str) -> Iterator[Raised]:
    """Yield an exception for each traceback, in the order of the log."""
    for part in _COLOUR.sub("", log).split(_TRACEBACK)[1:]:
        frames, text = [], "an exception"
        for line in part.splitlines():
            if frame := _FRAME.search(line):
                frames.append(Frame(frame[1], int(frame[2]), frame[3]))
            elif match := _EXCEPTION.search(line):
                text = match[1].strip()
                break
        yield Raised(text, tuple(frames))


def tracebacks(log: str) -> list[str]:
    """Describe each traceback by its exception and its last function, without duplicates."""
    return list(dict.fromkeys(map(str, exceptions_in(log))))


def crash_of(
    kind: Literal["start", "crash"], event: str, log: str, exit_code: int | None = None
) -> Crash:
    """Make a `Crash` from the log and from `event`, which says what the kit saw happen."""
    words = root_cause(log)
    cause = f"{event}: {words}" if words else event
    return Crash(kind=kind, cause=cause, words=words, exit_code=exit_code)


def with_the_first_error(crash: Crash, log: str) -> Crash:
    """Add the log's first exception to the crash, if the log has several.

    The exception in the engine's own process may be only a result of one in a worker, so the
    crash's `module`, where it was raised, is cleared.
    """
    first, *later = tracebacks(log) or [""]
    if not later:
        return crash
    cause, words = (f"{text}; first {first}" for text in (crash.cause, crash.words))
    return crash.but(cause=cause, words=words, module="")
