"""Tokens that a grammar surely allows.

Implementations differ on white space, on the order of properties and on much else. So a constraint
(a choice, a regex or a JSON schema) becomes a regex for texts that all of them accept, one for each
way of spacing JSON. A token that is not found legal here may still be, and the checks allow for it.
"""

import contextlib
import json
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import regex

from vllm_spyre_tests._records.constraints import Constraint, problem_with

_SLOW_MATCH_SECONDS, _BUDGET_SECONDS = 0.01, 2.0
"""A pattern is given up on once the times of its slow matches add up to the budget."""
_time_lost: defaultdict[str, float] = defaultdict(float)
_SPACINGS = (  # around a bracket, and after a comma or a colon
    (r"[ \n\t]*", r"[ \n\t]*"),
    (" ?", " ?"),
    ("", " "),
    ("", ""),
)
_STRING = r'"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
_INTEGER = r"(?:0|-?[1-9][0-9]*)"
_SCALARS = {
    "string": _STRING,
    "integer": _INTEGER,
    "number": _INTEGER + r"(?:\.[0-9]+)?",
    "boolean": "(?:true|false)",
    "null": "null",
}
_ANNOTATION_KEYS = {"title", "description", "$schema"}


class _UntranslatableSchema(Exception):
    """The schema uses something that is not translated here."""


class Grammar:
    """One output's constraint, as a regex for each spacing that the output's `whole_text` fits."""

    def __init__(self, constraint: Constraint, whole_text: str) -> None:
        patterns = []
        if not problem_with(constraint):
            with contextlib.suppress(_UntranslatableSchema, regex.error):
                patterns = [regex.compile(pattern) for pattern in _patterns(constraint)]
        self._patterns = [p for p in patterns if _matches(p, whole_text, partial=True)]

    def allows(self, text: str, piece: str) -> bool:
        """Say whether `piece`, one token's text, may surely follow `text`. The answer is False for
        all but printable ASCII, for a backslash, and for a space that follows white space.
        """
        if not (piece and piece.isascii() and piece.isprintable()) or "\\" in piece:
            return False
        if "  " in text[-1:].replace("\n", " ").replace("\t", " ") + piece:
            return False
        return self._all_match(text + piece, partial=True)

    def may_end(self, text: str) -> bool:
        return self._all_match(text, partial=False)

    def _all_match(self, text: str, partial: bool) -> bool:
        return bool(self._patterns) and all(_matches(p, text, partial) for p in self._patterns)


def _matches(pattern: Any, text: str, partial: bool) -> bool:
    if _time_lost[pattern.pattern] >= _BUDGET_SECONDS:
        return False
    began = time.thread_time()
    try:
        return bool(pattern.fullmatch(text, partial=partial, timeout=_BUDGET_SECONDS))
    except (TimeoutError, MemoryError):
        _time_lost[pattern.pattern] = _BUDGET_SECONDS
        return False
    finally:
        if (took := time.thread_time() - began) > _SLOW_MATCH_SECONDS:
            _time_lost[pattern.pattern] += took


def _patterns(constraint: Constraint) -> list[str]:
    if constraint.choice is not None:
        return [_either(map(regex.escape, constraint.choice))]
    if constraint.regex is not None:
        return [constraint.regex]
    if constraint.json_schema is not None:
        return [_schema_regex(constraint.json_schema, *spacing) for spacing in _SPACINGS]
    return [_any_object(*spacing) for spacing in _SPACINGS]


def _either(options: Iterable[str]) -> str:
    return f"(?:{'|'.join(options)})"


def _schema_regex(schema: Any, around: str, after: str) -> str:
    """Translate a JSON schema into a regex. `around` and `after` are one of the `_SPACINGS`."""
    if not isinstance(schema, dict):
        raise _UntranslatableSchema
    keys, kind = schema.keys() - _ANNOTATION_KEYS, str(schema.get("type"))
    comma, colon = f"{around},{after}", f"{around}:{after}"
    if keys - {"type"} == {"enum"} and all(isinstance(v, str | int) for v in schema["enum"]):
        return _either(regex.escape(json.dumps(v, ensure_ascii=False)) for v in schema["enum"])
    if keys == {"type"} and kind in _SCALARS:
        return _SCALARS[kind]
    if keys == {"type", "items"} and kind == "array":
        item = _schema_regex(schema["items"], around, after)
        return rf"\[{around}{item}(?:{comma}{item})*{around}\]"
    if keys - {"required", "additionalProperties"} == {"type", "properties"} and kind == "object":
        if not schema["properties"] or set(schema.get("required", ())) - set(schema["properties"]):
            raise _UntranslatableSchema
        members = (
            regex.escape(json.dumps(name, ensure_ascii=False))
            + colon
            + _schema_regex(part, around, after)
            for name, part in schema["properties"].items()
        )
        return rf"\{{{around}{comma.join(members)}{around}\}}"
    raise _UntranslatableSchema


def _any_object(around: str, after: str) -> str:
    comma, member = f"{around},{after}", f"{_STRING}{around}:{after}(?&value)"
    array = rf"\[{around}(?&value)(?:{comma}(?&value))*{around}\]"
    value = _either([*_SCALARS.values(), array, "(?&object)"])
    members = rf"\{{{around}{member}(?:{comma}{member})*{around}\}}"
    return f"(?(DEFINE)(?P<value>{value})(?P<object>{members}))(?&object)"
