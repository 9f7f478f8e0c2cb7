"""Tells whether a text obeys a constraint of structured output, or starts a text that does."""

import contextlib
import json
import signal
import threading
from collections.abc import Iterator
from typing import Any

import pydantic_core
import regex
from referencing import Registry

from vllm_spyre_tests._records.constraints import Constraint

MATCH_SECONDS = 2.0
"""Matching one text may take this long, since a regex can backtrack without end."""
_OPENINGS = {"object": "{", "array": "[", "string": '"'}
_BEYOND_REPAIR = ("type", "additionalProperties", "maxItems", "maxProperties", "maxLength")
"""The schema keywords whose errors more text cannot repair in a value that is still open."""
_STRING = regex.compile(r'"(?:[^"\\]|\\.)*+"')


@contextlib.contextmanager
def cpu_time_limit() -> Iterator[None]:
    """Raise `TimeoutError` after `MATCH_SECONDS` of processor time, if this is the main thread.

    In another thread there is no limit. jsonschema matches patterns with `re`, which only a signal
    can stop.
    """

    def give_up(*_: object) -> None:
        raise TimeoutError

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, MATCH_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)


def violation(constraint: Constraint, text: str, whole: bool) -> str | None:
    """Say how the text breaks the constraint, or return None. Unless `whole`, more may follow."""
    if constraint.choice is not None:
        fits = any(c == text if whole else c.startswith(text) for c in constraint.choice)
        return None if fits else f"is not one of {list(constraint.choice)}"
    if constraint.regex is not None:
        match = regex.fullmatch(constraint.regex, text, partial=not whole, timeout=MATCH_SECONDS)
        return None if match else f"does not match {constraint.regex}"

    import jsonschema

    schema = {"type": "object"} if constraint.json_schema is None else constraint.json_schema
    # With a registry of its own, the validator fetches no `$ref` from the network.
    validator = jsonschema.validators.validator_for(schema)(schema, registry=Registry())
    try:
        if whole:
            errors = list(validator.iter_errors(json.loads(text)))
        elif not text.strip():
            return None
        elif not text.lstrip().startswith(_OPENINGS.get(str(schema.get("type")), "")):
            return f"does not start a JSON {schema['type']}"
        elif _has_text_after_json(text.strip()):
            return "goes on after its JSON"
        else:
            errors = _errors_of_prefix(validator, text.lstrip())
    except ValueError as error:
        return f"is not JSON: {error}"
    return f"breaks the schema: {errors[0].message}" if errors else None


def _has_text_after_json(text: str) -> bool:
    with contextlib.suppress(ValueError):  # `raw_decode` gives a value and its end
        return text[0] in '{["' and json.JSONDecoder().raw_decode(text)[1] < len(text)
    return False


def _errors_of_prefix(validator: Any, text: str) -> list[Any]:
    """Return the schema errors of unfinished JSON that no continuation can repair.

    The values that enclose the end of the text are still open: their closing bracket or quote has
    not come.
    """
    # The outline has a run of "s" for each closed string, so that brackets in strings do not count.
    outline = _STRING.sub(lambda string: "s" * len(string[0]), text)
    in_string = '"' in outline
    outline = outline.partition('"')[0]
    depth = sum(map(outline.count, "{[")) - sum(map(outline.count, "}]"))
    # `last` is the string, number or word that the text ends in, if any.
    last = text[len(outline) :] if in_string else regex.split(r"[\s,:\[\]{}s]", outline)[-1]
    if not (depth or in_string) and any(
        word.startswith(text) for word in ("true", "false", "null", "-")
    ):
        return []  # The text starts a bare literal or a negative number.
    parsed = pydantic_core.from_json(text, allow_partial="trailing-strings")

    # `path` leads to the last value, through those that are open.
    path: list[str | int] = []
    value = parsed
    while len(path) < depth and value and isinstance(value, dict | list):
        path.append(next(reversed(value)) if isinstance(value, dict) else len(value) - 1)
        value = value[path[-1]]  # type: ignore[index]

    def is_beyond_repair(error: Any) -> bool:
        place = list(error.absolute_path)
        # The error is final if its value is closed: off `path`, or the last value and complete.
        if place != path[: len(place)] or (len(place) == depth and not last):
            return True
        if len(place) == depth and error.validator in ("enum", "const"):
            options = (
                error.validator_value if error.validator == "enum" else [error.validator_value]
            )
            return not any(json.dumps(o, ensure_ascii=False).startswith(last) for o in options)
        if error.validator == "type" and isinstance(error.instance, float):
            return False  # An exponent may yet make the number an integer.
        return error.validator in _BEYOND_REPAIR

    return list(filter(is_beyond_repair, validator.iter_errors(parsed)))
