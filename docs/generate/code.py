"""Markdown from the package's docstrings, which griffe reads from the source."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).parents[2]
_PACKAGE = "vllm_spyre_tests"


@functools.cache
def _package() -> Any:
    return griffe.load(_PACKAGE, search_paths=[ROOT], allow_inspection=False)


def find(path: str) -> Any:
    """By its dotted path in the package."""
    found = _package()[path]
    return found.final_target if found.is_alias else found


def text_of(path: str) -> str:
    return _docstring(find(path))


def section(title: str, *paths: str) -> str:
    """The docstrings of these modules, and the members of these classes, under one heading."""
    parts = [f"## {title}"]
    for found in map(find, paths):
        parts += [_docstring(found)] if found.is_module else [described(found)]
    return "\n\n".join(filter(None, parts))


def described(found: Any) -> str:
    if found.is_function:
        return f"`{_signature(found)}`\n\n{_docstring(found)}".strip()
    if found.is_attribute:
        return f"`{found.value}`\n\n{_docstring(found)}".strip()
    return f"{_docstring(found)}\n\n{members(found)}".strip()


def members(found: Any, functions: bool = True) -> str:
    """Those that the class itself declares."""
    return "\n".join(_members(found, functions))


def fields(record: Any) -> str:
    """List a record's fields, without its properties and methods."""
    names = tuple(f"- `{n}" for n, member in record.members.items() if "property" in member.labels)
    lines = _members(record, functions=False)
    return "\n".join(line for line in lines if not line.startswith(tuple(f"{n}`" for n in names)))


def _members(found: Any, functions: bool) -> Iterator[str]:
    for name, member in found.members.items():
        if name.startswith("_") or name == "model_config" or (member.is_function and not functions):
            continue
        head = _signature(member) if member.is_function else name
        value = "" if member.is_function else str(member.value or "")
        if value and "class-attribute" in member.labels and not value.lower().startswith("field("):
            head += f" = {value}"
        words = " ".join(_docstring(member).split())
        yield f"- `{head}`" + (f": {words}" if words else "")


def _signature(function: Any) -> str:
    def one(parameter: Any) -> str:
        if parameter.kind is griffe.ParameterKind.var_positional:
            return f"*{parameter.name}"
        if parameter.kind is griffe.ParameterKind.var_keyword:
            return f"**{parameter.name}"
        return str(parameter.name) + (f"={parameter.default}" if parameter.default else "")

    given = [one(p) for p in function.parameters if p.name not in ("self", "cls")]
    return f"{function.name}({', '.join(given)})"


def _docstring(found: Any) -> str:
    return str(found.docstring.value) if found.docstring else ""
