"""What several parts of the suite share."""

from typing import Any

import pytest

from vllm_spyre_tests import Engine, Prompts, Request

NATURAL = (
    "The lighthouse keeper opened the door and saw",
    "def fibonacci(n):\n    if n < 2:\n        return",
    "東京の天気は晴れ。 Привет, мир! Γειά",
    "Party time 🎉🎂 “cheers” 👩‍🚀 and",
)
"""Each fits a block even at one token per byte."""

SHORT = 12
"""A prompt length for tests that are not about length."""


def need_slots(engine: Engine, count: int) -> None:
    if engine.slots < count:
        pytest.skip(f"it needs {count} slots, and the engine has {engine.slots}")


def need_room(engine: Engine, prompt_length: int, max_tokens: int) -> None:
    if engine.room(prompt_length) < max_tokens:
        pytest.skip(f"the engine has no room for {prompt_length} + {max_tokens} tokens")


def crowd(engine: Engine, prompts: Prompts, **fields: Any) -> list[Request]:
    """A full batch whose prompts fit the pool between them, and whose answers do not."""
    need_slots(engine, 2)
    assert engine.shapes.pool, "the engine's pool should have a size"
    block = engine.shapes.block
    length = (engine.shapes.pool - 1) // engine.slots * block - 6
    return [
        Request(prompts.of_length(length - row), **{"max_tokens": 20 - 2 * row, **fields})
        for row in range(engine.slots)
    ]
