"""The `prompts` fixture: token ids for the model under test."""

import functools
import random
from collections.abc import Sequence

from vllm_spyre_tests._base import corpus
from vllm_spyre_tests._records.images import Image
from vllm_spyre_tests._reference.client import Reference

_RUN, _TRIES = 7, 4


class Prompts:
    """Seeded by the test's name, so each test has its own prompts and gets them every time."""

    def __init__(self, reference: Reference, seed: str) -> None:
        self._reference = reference
        self._random = random.Random(seed)

    @property
    def eos(self) -> tuple[int, ...]:
        return self._reference.vocabulary.eos

    @property
    def vocabulary_size(self) -> int:
        return self._reference.vocabulary.size

    @property
    def has_chat_template(self) -> bool:
        return self._reference.vocabulary.has_chat_template

    @property
    def corpus(self) -> str:
        """A few paragraphs of ASCII text, which `of_length` cuts its prompts from."""
        return corpus.TEXT

    def reseeded(self, seed: str) -> "Prompts":
        """Prompts that do not depend on the test's name, for tests that share a baseline."""
        return Prompts(self._reference, seed)

    def of_length(self, length: int, start: Sequence[int] = ()) -> tuple[int, ...]:
        """`length` ids that begin with `start`, and then part from every other prompt."""
        pool = self._pool
        tokens = [*(start or self._opening[: length - 1]), *self._random.choices(pool, k=3)]
        while len(tokens) < length:
            first = self._random.randrange(len(pool) - _RUN)
            tokens += pool[first : first + _RUN]
        return tuple(tokens[:length])

    def encode(self, text: str, pair: str | None = None, special: bool = True) -> tuple[int, ...]:
        """With the special tokens that the tokenizer adds, if `special`."""
        return self._reference.encode(text, pair, special)

    def chat(
        self, messages: Sequence[dict[str, str]], images: Sequence[Image] = ()
    ) -> tuple[int, ...]:
        """Each `<image>` becomes the tokens that the model's processor gives the next image.

        Raises `ValueError` if the chat template rejects the messages.
        """
        return self._reference.chat(messages, images)

    def filled(self, text: str, images: Sequence[Image], multiple: int) -> list[dict[str, str]]:
        """A user's message, with words at `...` so that its ids come to a multiple, if they can."""
        filler = 0
        for _ in range(_TRIES):
            words = self.decode(self.of_length(filler + 1)[1:], skip_special=True)
            messages = [{"role": "user", "content": text.replace("...", words)}]
            lacking = -len(self.chat(messages, images)) % multiple
            if not lacking:
                break
            filler = (filler + lacking) % multiple
        return messages

    def decode(self, tokens: Sequence[int], skip_special: bool = False) -> str:
        return self._reference.decode(tokens, skip_special)

    def decoder_prompt(self, given: tuple[int, ...] | None) -> tuple[int, ...]:
        """What an encoder-decoder engine must make of this `decoder_prompt`."""
        return self._reference.vocabulary.decoder_prompt(given)

    @functools.cached_property
    def _pool(self) -> tuple[int, ...]:
        return self._reference.encode(corpus.TEXT, special=False)

    @functools.cached_property
    def _opening(self) -> tuple[int, ...]:
        framed = self.encode("a")
        return framed[: framed.index(self._reference.encode("a", special=False)[0])]
