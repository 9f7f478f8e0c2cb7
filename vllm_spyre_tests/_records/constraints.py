"""The constraint of a request for structured output."""

import re
from typing import Any, Self

from pydantic import model_validator

from vllm_spyre_tests._base.record import Record, Table

_MAX_PARTS = 100_000
"""The `regex` library expands a counted repeat in full, so `a{1000000000}` would take all memory.
"""
_REGEX_PART = re.compile(
    r"\(\?#[^)]*\)|\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|\{(\d{1,18})(?:,\d*)?\}|.", re.DOTALL
)
"""A part is a comment, an escape, a class, a counted repeat or any other character."""


class Constraint(Record):
    """What a request's structured output must look like. Give exactly one of the fields.

    ```python
    Request(prompts.of_length(9), constraint=Constraint(choice=["yes", "no"]))
    ```
    """

    choice: tuple[str, ...] | None = None
    """The answer must be one of these texts."""
    regex: str | None = None
    """The answer must match this regular expression."""
    json_schema: Table | None = None
    """The answer must be JSON that fits this schema."""
    json_object: bool = False
    """If true, the answer may be any JSON object."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if len(self.compact()) != 1:
            raise ValueError("give exactly one of choice, regex, json_schema and json_object")
        return self

    def for_vllm(self) -> dict[str, Any]:
        """Return the constraint as arguments of vLLM's `StructuredOutputsParams`."""
        return {key.removesuffix("_schema"): value for key, value in self.compact().items()}


def problem_with(constraint: Constraint) -> str | None:
    """Say why the constraint cannot be judged at all, before any time goes into matching it."""
    # Imported late, because they are slow to load and few scenarios need them.
    import jsonschema
    import regex

    if constraint.choice == ():
        return "constraint has no choice"
    if _expanded_size(constraint.regex or "") > _MAX_PARTS:
        return f"constraint has a regex of over {_MAX_PARTS:,} parts, with its repeats written out"
    try:
        regex.compile(constraint.regex or "")
    except Exception as error:  # its parser has other ways to fail than its own error
        return f"constraint has an invalid regex: {error}"
    try:
        schema = constraint.json_schema or {}
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except Exception as error:
        return f"constraint has an invalid schema: {getattr(error, 'message', error)}"
    return None


def _expanded_size(pattern: str) -> int:
    """Estimate how many parts the regex has once its repeats are written out."""
    if len(pattern) > _MAX_PARTS:
        return len(pattern)
    open_groups, last = [0], 0  # the size of each unclosed group, and of what a repeat would copy
    for part in _REGEX_PART.finditer(pattern):
        text, min_repeats = part[0], part[1]
        if text == "(":
            open_groups.append(0)
            continue
        if text.isspace() or text.startswith("(?#"):  # a repeat applies to the part before
            continue
        if text == "+":
            last *= 2
        elif min_repeats:
            last *= int(min_repeats) + 1
        else:
            last = open_groups.pop() if text == ")" and len(open_groups) > 1 else 1
        open_groups[-1] += last
        if last > _MAX_PARTS:
            break
    return sum(open_groups)
