"""Tells a refusal from a crash, by the statement at which an exception was raised."""

import ast
import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vllm_spyre_tests._backends import plugins
from vllm_spyre_tests._vllm.logs import Raised, exceptions_in, root_cause

_TYPES = ("ValueError", "ValidationError", "NotImplementedError", "AssertionError", "RuntimeError")
_OF_A_PARSER = re.compile(
    r"^vllm.*: error: |validation errors? for (?!.*(Value|Assertion) (error|failed), )"
)
"""argparse and pydantic check values by their declared types, with no statement of vLLM's."""
SIZES = {
    "slots": r"max.num.seqs|batch.sizes?|slots?|sequences|concurrent",
    "context": r"max.model.len|context|sequence.length|model.length",
    "chunk": r"max.num.batched.tokens|chunks?|chunk.(size|length)",
    "block": r"block.size|blocks? of",
    "pool": r"num.gpu.blocks\w*|number of (blocks|pages)",
    "warmup": r"warm.?up\w*",
    "volume": r"tkv",
}
"""For each of the shapes, the words by which an error names it."""


@dataclass(frozen=True)
class Refusal:
    """An exception that vLLM, the plugin or a library under them raised on purpose."""

    message: str
    functions: tuple[str, ...] = ()
    """The functions that it passed through."""
    place: tuple[str, int] | None = None
    """The file and the line that raised it."""

    @property
    def is_the_platforms(self) -> bool:
        return "check_and_update_config" in self.functions

    def names(self, pattern: str) -> bool:
        return bool(re.search(rf"(?<![a-z\d])({pattern})(?![a-z\d])", self.message, re.IGNORECASE))


def refusal_in(log: str) -> Refusal | None:
    """The refusal that ended this log, or None if it was a crash.

    Workers and pydantic pass an exception on inside one of their own. The first one decides.
    """
    cause = root_cause(log)
    if _OF_A_PARSER.search(cause):
        return Refusal(cause)
    for raised in exceptions_in(log):
        if raised.text == cause or (raised.message and raised.message[:200] in cause):
            if not _is_deliberate(raised):
                return None
            functions = tuple(frame.function for frame in raised.frames)
            return Refusal(cause, functions, (raised.frames[-1].file, raised.frames[-1].line))
    return None


def print_what_pydantic_hides(error: BaseException) -> None:
    """Pydantic keeps only the message of an exception that a configuration's own check raised."""
    for inner in _inside(error):
        traceback.print_exception(inner)


def refusal_of(error: BaseException) -> Refusal | None:
    printed = (traceback.format_exception(own) for own in (*_inside(error), error))
    return refusal_in("".join(line for lines in printed for line in lines))


def _inside(error: BaseException) -> Iterator[BaseException]:
    problems = error.errors() if type(error).__module__.startswith("pydantic") else ()  # type: ignore[attr-defined]
    for problem in problems:
        if isinstance(inner := problem.get("ctx", {}).get("error"), BaseException):
            yield inner


def _is_deliberate(raised: Raised) -> bool:
    """It came from a `raise` of its own type, or from an `assert` that has a message."""
    if not (raised.frames and raised.type.endswith(_TYPES)):
        return False
    path, line = Path(raised.frames[-1].file), raised.frames[-1].line
    if not (plugins.packages().intersection(path.with_suffix("").parts) and path.is_file()):
        return False
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Raise | ast.Assert) and node.lineno <= line <= (
            node.end_lineno or 0
        ):
            if isinstance(node, ast.Assert):
                return bool(node.msg) and raised.type == "AssertionError"
            made = node.exc.func if isinstance(node.exc, ast.Call) else node.exc
            return bool(made) and ast.unparse(made or node).rpartition(".")[2] == raised.type
    return False
