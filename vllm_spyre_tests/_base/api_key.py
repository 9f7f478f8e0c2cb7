"""A running server's key and other secrets, which no report or message may hold."""

import os
import re
from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")
_SURELY_NO_WORD = 8
_SECRET = re.compile(r"(^|_)(token|key|secret|password|credentials)$|secret_", re.IGNORECASE)


def api_key() -> str:
    return (os.environ.get("VLLM_API_KEY") or os.environ.get("OPENAI_API_KEY") or "").strip()


def without_key(text: str, even_in_a_word: bool = False) -> str:
    """A short key may be part of any word, so it otherwise goes only where it stands by itself."""
    if not (key := api_key()):
        return text
    if even_in_a_word or len(key) >= _SURELY_NO_WORD:
        return text.replace(key, "[API key]")
    return re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", "[API key]", text)


def without_secrets(table: Mapping[str, T]) -> dict[str, T]:
    """Variables or arguments for a file that gets handed on, without such as `HF_TOKEN`."""
    return {name: value for name, value in table.items() if not _SECRET.search(name)}
