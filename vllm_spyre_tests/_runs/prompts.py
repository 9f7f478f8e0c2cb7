"""The `prompts` fixture: token ids for the model under test."""

import functools
import random
from collections.abc import Sequence

from vllm_spyre_tests._data import corpus
from vllm_spyre_tests._reference.client import Reference

_RUN = 7


class Prompts:
    """Seeded by the test's name, so each test has its own prompts and gets them every time."""

    def __init__(self, reference: Reference, seed: str) -> None:
        self._reference = reference
        self._random = random.Random(seed)

    @property
    def eos(self) -> tuple[int, ...]:
        return self._reference.vocabulary.eos

    def of_length(self, length: int, start: Sequence[int] = ()) -> tuple[int, ...]:
        """`length` ids that begin with `start`, and then part from every other prompt."""
        pool = self._pool
        tokens = [*(start or self._opening[: length - 1]), *self._random.choices(pool, k=3)]
        while len(tokens) < length:
            first = self._random.randrange(len(pool) - _RUN)
            tokens += pool[first : first + _RUN]
        return tuple(tokens[:length])

    def encode(self, text: str, pair: str | None = None) -> tuple[int, ...]:
        """With the special tokens that the tokenizer adds."""
        return self._reference.encode(text, pair)

    def chat(self, messages: Sequence[dict[str, str]]) -> tuple[int, ...]:
        return self._reference.chat(messages)

    def decode(self, tokens: Sequence[int]) -> str:
        return self._reference.decode(tokens)

    def _question(self, text: str) -> tuple[int, ...]:
        """As a chat turn, if the model has a template."""
        can_chat = self._reference.vocabulary.has_chat_template
        return self.chat([{"role": "user", "content": text}]) if can_chat else self.encode(text)

    @functools.cached_property
    def _pool(self) -> tuple[int, ...]:
        return self._reference.encode(corpus.TEXT, special=False)

    @functools.cached_property
    def _opening(self) -> tuple[int, ...]:
        framed = self.encode("a")
        return framed[: framed.index(self._reference.encode("a", special=False)[0])]
