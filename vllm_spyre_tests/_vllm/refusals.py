"""Tell a deliberate refusal from a crash, by the statement that raised the exception."""

import ast
import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from vllm_spyre_tests._backends import plugins
from vllm_spyre_tests._vllm.tracebacks import Raised, exceptions_in, root_cause

_REFUSAL_TYPES = (
    "ValueError",
    "ValidationError",
    "NotImplementedError",
    "AssertionError",
    "RuntimeError",
)
_PARSER_ERROR = re.compile(
    r"^vllm.*: error: |validation errors? for (?!.*(Value|Assertion) (error|failed), )"
)
"""argparse and pydantic refuse values by their declared types, with no `raise` in vLLM. The
lookahead leaves out the errors that pydantic only passes on from a validator.
"""
SIZES = {
    "slots": r"max.num.seqs|batch.sizes?|slots?|sequences|concurrent",
    "context": r"max.model.len|context|sequence.length|model.length",
    "chunk": r"max.num.batched.tokens|chunks?|chunk.(size|length)",
    "block": r"block.size|blocks? of",
    "pool": r"num.gpu.blocks\w*|number of (blocks|pages)",
    "warmup": r"warm.?up\w*",
    "volume": r"tkv",  # Spyre's limit on batch size times sequence length
}
"""Each key is the kit's name for a size of the engine, and its pattern is how errors name it."""


@dataclass(frozen=True)
class Refusal:
    """An exception that vLLM, the plugin or a library under them raised on purpose."""

    message: str
    functions: tuple[str, ...] = ()
    """These are the functions that the exception passed through."""
    place: tuple[str, int] | None = None
    """These are the file and the line that raised the exception."""

    @property
    def raised_by_platform(self) -> bool:
        return "check_and_update_config" in self.functions

    def names(self, pattern: str) -> bool:
        """Say whether the message has the pattern as whole words."""
        return bool(re.search(rf"(?<![a-z\d])({pattern})(?![a-z\d])", self.message, re.IGNORECASE))


def refusal_in(log: str) -> Refusal | None:
    """Return the refusal that ended this log, or None if it was a crash.

    Workers and pydantic wrap an exception in one of their own. The original exception decides.
    """
    cause = root_cause(log)
    if _PARSER_ERROR.search(cause):
        return Refusal(cause)
    for raised in exceptions_in(log):
        if raised.text == cause or (raised.message and raised.message[:200] in cause):
            if not _is_deliberate(raised):
                return None
            functions = tuple(frame.function for frame in raised.frames)
            return Refusal(cause, functions, (raised.frames[-1].file, raised.frames[-1].line))
    return None


def print_what_pydantic_hides(error: BaseException) -> None:
    """Print the tracebacks of a config's validators, of which pydantic shows only the messages."""
    for inner in _wrapped_by_pydantic(error):
        traceback.print_exception(inner)


def refusal_of(error: BaseException) -> Refusal | None:
    printed = (
        traceback.format_exception(exception) for exception in (*_wrapped_by_pydantic(error), error)
    )
    return refusal_in("".join(line for lines in printed for line in lines))


def _wrapped_by_pydantic(error: BaseException) -> Iterator[BaseException]:
    problems = error.errors() if type(error).__module__.startswith("pydantic") else ()  # type: ignore[attr-defined]
    for problem in problems:
        if isinstance(inner := problem.get("ctx", {}).get("error"), BaseException):
            yield inner


def _is_deliberate(raised: Raised) -> bool:
    """Say whether the exception came from a `raise` of its type, or an `assert` with a message."""
    if not (raised.frames and raised.type.endswith(_REFUSAL_TYPES)):
        return False
    path, line = Path(raised.frames[-1].file), raised.frames[-1].line
    # The packages are vLLM, transformers, the plugins and the libraries under those.
    if not (plugins.packages().intersection(path.with_suffix("").parts) and path.is_file()):
        return False
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Raise | ast.Assert) and node.lineno <= line <= (
            node.end_lineno or 0
        ):
            if isinstance(node, ast.Assert):
                return bool(node.msg) and raised.type == "AssertionError"
            raised_type = node.exc.func if isinstance(node.exc, ast.Call) else node.exc
            return (
                bool(raised_type)
                and ast.unparse(raised_type or node).rpartition(".")[2] == raised.type
            )
    return False
