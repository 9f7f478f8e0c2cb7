"""The key of a running server, which no report or message may hold."""

import os
import re

_SURELY_NO_WORD = 8


def api_key() -> str:
    return (os.environ.get("VLLM_API_KEY") or os.environ.get("OPENAI_API_KEY") or "").strip()


def without_key(text: str, even_in_a_word: bool = False) -> str:
    """A short key may be part of any word, so it otherwise goes only where it stands by itself."""
    if not (key := api_key()):
        return text
    if even_in_a_word or len(key) >= _SURELY_NO_WORD:
        return text.replace(key, "[API key]")
    return re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", "[API key]", text)
