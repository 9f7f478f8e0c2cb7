"""The base of every stored record, and validation errors in the user's terms."""

import enum
import typing
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError

from vllm_spyre_tests._base.errors import UsageError, suggest


class Record(BaseModel):
    """An immutable model that rejects unknown keys, and carries NaN through standard JSON."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        ser_json_inf_nan="strings",
        defer_build=True,
        populate_by_name=True,
    )

    def but(self, **changes: Any) -> Self:
        """Return a validated copy with some fields changed."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return self.model_validate(given | changes)

    def compact(self) -> dict[str, Any]:
        """Return the fields as JSON values, without those that are at their default."""
        return self.model_dump(mode="json", exclude_defaults=True)


def _check_depth(table: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [table]
    for _ in range(MAX_NESTING_DEPTH):
        inner = (v for part in level for v in (part.values() if isinstance(part, dict) else part))
        level = [value for value in inner if isinstance(value, dict | list | tuple)]
        if not level:
            return table
    raise ValueError(f"values may be nested at most {MAX_NESTING_DEPTH} deep")


MAX_NESTING_DEPTH = 64
Table = Annotated[dict[str, Any], AfterValidator(_check_depth)]
"""A free-form table, such as `engine_args`. The kit checks only how deeply it nests."""
R = TypeVar("R", bound=Record)


def validate(kind: type[R], data: object, origin: str | Path, folder: Path | None = None) -> R:
    """Build a record, or raise an error that names the bad key and the nearest valid one.

    `origin` says where the data came from.
    Only with a `folder` may the data name other files, which are then relative to it.
    """
    try:
        return kind.model_validate(data, context=folder and {"folder": folder})
    except ValidationError as error:
        problems = [_explain(kind, problem) for problem in error.errors()[:5]]
        raise UsageError("\n".join(f"{origin}: {text}" for text in problems)) from None


def _explain(kind: type[Record], problem: Any) -> str:
    path = problem["loc"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)[1:]
    if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return f"unknown key {key!r}. {suggest(str(path[-1]), _valid_words_at(kind, path[:-1]))}"
    if problem["type"] in ("enum", "literal_error"):
        value = problem["input"]
        return f"{key}: unknown value {value!r}. {suggest(str(value), _valid_words_at(kind, path))}"
    message = problem["msg"].removeprefix("Value error, ")
    return f"{key}: {message}" if key else message


def _valid_words_at(kind: Any, path: Sequence[str | int]) -> Iterator[str]:
    """Yield the keys or values that are valid at `path` inside the type `kind`."""
    generic, arguments = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        if not path:
            yield from kind.model_fields
        elif field := kind.model_fields.get(str(path[0])):
            yield from _valid_words_at(field.annotation, path[1:])
    elif isinstance(kind, type) and issubclass(kind, enum.Enum):
        yield from (str(member.value) for member in kind)
    elif generic is Literal:
        yield from map(str, arguments)
    elif generic in (list, tuple, frozenset, dict):
        value_type = arguments[1] if generic is dict else arguments[0]
        yield from _valid_words_at(value_type, path[1:])
    else:  # such as a union
        for argument in arguments:
            yield from _valid_words_at(argument, path)
