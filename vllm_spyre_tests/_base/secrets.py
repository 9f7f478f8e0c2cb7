"""No report, log or message may hold a running server's API key, or any other secret.

A variable or an engine argument is a secret if its name has `SECRET_`, or its last word is `TOKEN`,
`KEY`, `SECRET`, `PASSWORD` or `CREDENTIALS`, in upper or lower case. That holds in nested tables
too. The files that reproduce a failure leave secrets out. In logs and messages their values are
replaced by `[secret]`, since vLLM prints its arguments.
"""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

_DISTINCTIVE_LENGTH = 8
"""A secret of this many characters is taken to be no ordinary word, and is replaced anywhere."""
_SECRET = re.compile(r"(^|[_.-])(token|key|secret|password|credentials)$|secret_", re.IGNORECASE)
_known: set[tuple[str, str]] = set()
"""The name and the value of each secret that an engine of this process was given."""


def api_key() -> str:
    return (os.environ.get("VLLM_API_KEY") or os.environ.get("OPENAI_API_KEY") or "").strip()


def without_key(text: str, even_in_a_word: bool = False) -> str:
    """Replace the API key in `text`. A short key may be part of any word, so it is replaced only
    where it stands by itself, unless `even_in_a_word` is set.
    """
    if not (key := api_key()):
        return text
    if even_in_a_word or len(key) >= _DISTINCTIVE_LENGTH:
        return text.replace(key, "[API key]")
    return re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", "[API key]", text)


def without_secrets(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of these variables or arguments that leaves the secrets out."""
    return {
        name: without_secrets(value) if isinstance(value, Mapping) else value
        for name, value in table.items()
        if not _SECRET.search(name)
    }


def remember(*tables: Mapping[str, Any]) -> None:
    """Note the secrets in these variables or arguments, so that `hidden` takes them out of text."""
    _known.update(secret for table in tables for secret in _secrets_in(table))


def hidden(text: str) -> str:
    """Replace the remembered secrets in `text`. A short secret may be any word or number, so it is
    replaced only where it follows its name.
    """
    for name, value in sorted(_known, key=lambda secret: -len(secret[1])):
        if len(value) >= _DISTINCTIVE_LENGTH:
            text = text.replace(value, "[secret]")
        elif value in text:
            label = re.sub(r"[\W_]", ".", name)  # `api_key` matches `api-key` too
            text = re.sub(rf"({label}\W{{1,5}}){re.escape(value)}(?!\w)", r"\1[secret]", text)
    return text


def length_safe_to_forward(text: str) -> int:
    """Return how many characters of a growing log can be passed on now. If any secret is known, the
    unfinished last line is held back, since it may end inside one.
    """
    return text.rfind("\n") + 1 if _known else len(text)


def _secrets_in(value: Any, secret_name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _secrets_in(inner, name if _SECRET.search(name) else secret_name)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secrets_in(inner, secret_name)
    elif secret_name and isinstance(value, str) and value.strip():
        escaped = repr(value)[1:-1]
        yield from ((secret_name, form) for form in (value.strip(), escaped))
