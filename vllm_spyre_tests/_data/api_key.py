"""The key of a running server, which no report or message may hold."""

import os

_SHORTEST = 8
"""A shorter key is a placeholder such as EMPTY, which a model may say by itself."""


def api_key() -> str:
    return (os.environ.get("VLLM_API_KEY") or os.environ.get("OPENAI_API_KEY") or "").strip()


def without_key(text: str, however_short: bool = False) -> str:
    key = api_key()
    return (
        text.replace(key, "[API key]") if len(key) >= (1 if however_short else _SHORTEST) else text
    )
