"""Markdown from the package's docstrings, which griffe reads from the source."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).parents[2]
_PACKAGE = "vllm_spyre_tests"


@functools.cache
def _package() -> Any:
    return griffe.load(_PACKAGE, search_paths=[ROOT], allow_inspection=False)


def find(path: str) -> Any:
    """Return an object by its dotted path in the package."""
    found = _package()[path]
    return found.final_target if found.is_alias else found


def text_of(path: str) -> str:
    docstring = find(path).docstring
    return str(docstring.value) if docstring else ""


def without(text: str, openings: Iterable[str]) -> str:
    """Leave out the paragraphs that begin with these words, each of which must match one."""
    paragraphs = text.split("\n\n")
    for opening in openings:
        kept = [paragraph for paragraph in paragraphs if not paragraph.startswith(opening)]
        if kept == paragraphs:
            raise LookupError(f"no paragraph begins with {opening!r} any longer")
        paragraphs = kept
    return "\n\n".join(paragraphs)
