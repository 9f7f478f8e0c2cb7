"""A running server's key and other secrets, which no report, log or message may hold.

A variable or an engine argument is a secret if its name ends in `TOKEN`, `KEY`, `SECRET`,
`PASSWORD` or `CREDENTIALS`, in any case and at any depth. Scenarios and scripts leave those out. In
logs and messages their values are replaced by `[secret]`, since vLLM prints its arguments.
"""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

_SURELY_NO_WORD = 8
_SECRET = re.compile(r"(^|[_.-])(token|key|secret|password|credentials)$|secret_", re.IGNORECASE)
_known: set[tuple[str, str]] = set()
"""The name and the value of each secret that an engine of this process was given."""


def api_key() -> str:
    return (os.environ.get("VLLM_API_KEY") or os.environ.get("OPENAI_API_KEY") or "").strip()


def without_key(text: str, even_in_a_word: bool = False) -> str:
    """A short key may be part of any word, so it otherwise goes only where it stands by itself."""
    if not (key := api_key()):
        return text
    if even_in_a_word or len(key) >= _SURELY_NO_WORD:
        return text.replace(key, "[API key]")
    return re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", "[API key]", text)


def without_secrets(table: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of these variables or arguments that may be handed on."""
    return {
        name: without_secrets(value) if isinstance(value, Mapping) else value
        for name, value in table.items()
        if not _SECRET.search(name)
    }


def remember(*tables: Mapping[str, Any]) -> None:
    """From now on, `hidden` takes the secrets of these variables or arguments out of any text."""
    _known.update(secret for table in tables for secret in _secrets_in(table))


def hidden(text: str) -> str:
    """A short secret may be any word or number, so it is replaced only where it follows its name."""
    for name, value in sorted(_known, key=lambda secret: -len(secret[1])):
        if len(value) >= _SURELY_NO_WORD:
            text = text.replace(value, "[secret]")
        elif value in text:
            label = re.sub(r"[\W_]", ".", name)
            text = re.sub(rf"({label}\W{{1,5}}){re.escape(value)}(?!\w)", r"\1[secret]", text)
    return text


def whole_lines(text: str) -> int:
    """How much of a growing log can be passed on now. Its last line may end inside a secret."""
    return text.rfind("\n") + 1 if _known else len(text)


def _secrets_in(value: Any, secret_name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets_in(inner, name if _SECRET.search(name) else secret_name)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets_in(inner, secret_name)
    elif secret_name and isinstance(value, str) and value.strip():
        yield from ((secret_name, form) for form in (value.strip(), repr(value)[1:-1]))
