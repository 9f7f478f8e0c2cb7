"""The `prompts` fixture makes token ids for the model under test.

The tokenizer is that of the reference, which is Hugging Face's model.
"""

import contextlib
import functools
import random
from collections.abc import Sequence
from typing import Any

from vllm_spyre_tests._base import corpus
from vllm_spyre_tests._config.prompt_entries import Conversation
from vllm_spyre_tests._records.images import Image
from vllm_spyre_tests._reference.client import Reference

_STRETCH_LENGTH = 7
"""A prompt is pieced together from stretches of the corpus that have this many tokens."""
_FILL_TRIES = 4
"""`filled` needs several tries, since decoded ids may encode to another number of ids."""


class Prompts:
    """Makes prompts, as token ids of the model under test.

    Random prompts are seeded by the test's name, so each test gets its own, and the same on every
    run.
    """

    def __init__(self, reference: Reference, seed: str) -> None:
        self._reference = reference
        self._random = random.Random(seed)

    @property
    def eos(self) -> tuple[int, ...]:
        """The ids of the model's end-of-sequence tokens."""
        return self._reference.vocabulary.eos

    @property
    def vocabulary_size(self) -> int:
        """The number of token ids that the model has."""
        return self._reference.vocabulary.size

    @property
    def has_chat_template(self) -> bool:
        """True if the tokenizer has a chat template, which `chat` needs."""
        return self._reference.vocabulary.has_chat_template

    @property
    def corpus(self) -> str:
        """These are a few paragraphs of ASCII text, which `of_length` cuts its prompts from."""
        return corpus.TEXT

    def reseeded(self, seed: str) -> "Prompts":
        """Return prompts that do not depend on the test's name, so tests can share a cached run."""
        return Prompts(self._reference, seed)

    def of_length(self, length: int, start: Sequence[int] = ()) -> tuple[int, ...]:
        """Return a new prompt of exactly `length` ids.

        It begins with `start`, or else with the tokenizer's BOS if it has one. Three random ids
        follow, so that no two prompts share a prefix by accident, and then text from the `corpus`.
        """
        corpus_tokens = self._corpus_tokens
        tokens = [
            *(start or self._leading_special_tokens[: length - 1]),
            *self._random.choices(corpus_tokens, k=3),
        ]
        while len(tokens) < length:
            first = self._random.randrange(len(corpus_tokens) - _STRETCH_LENGTH)
            tokens += corpus_tokens[first : first + _STRETCH_LENGTH]
        return tuple(tokens[:length])

    def encode(self, text: str, pair: str | None = None, special: bool = True) -> tuple[int, ...]:
        """Return the text's token ids. If `special`, the tokenizer adds its special tokens."""
        return self._reference.encode(text, pair, special)

    def chat(
        self, messages: Sequence[dict[str, str]], images: Sequence[Image] = (), **options: Any
    ) -> tuple[int, ...]:
        """Return the token ids of these messages under the model's chat template.

        Each `<image>` becomes the tokens that the model's processor gives the next image. Without images,
        `options` such as `tools` go to `apply_chat_template`.
        Raise `ValueError` if the chat template rejects the messages.
        """
        return self._reference.chat(messages, images, **options)

    def of_text(self, text: str) -> tuple[int, ...]:
        """Return the token ids of one of `own_prompts`. A conversation gets the chat template.

        It is joined into one text if no template suits it, as when it starts with an answer.
        """
        if isinstance(text, Conversation) and self.has_chat_template:
            with contextlib.suppress(ValueError):
                return self.chat(text.messages)
        return self.encode(text)

    def filled(self, text: str, images: Sequence[Image], multiple: int) -> list[dict[str, str]]:
        """Return a chat of one user message, which is `text` with filler words in place of `...`.

        If possible, the filler makes the number of token ids a multiple of `multiple`.
        """
        filler = 0
        for _ in range(_FILL_TRIES):
            words = self.decode(self.of_length(filler + 1)[1:], skip_special=True)
            messages = [{"role": "user", "content": text.replace("...", words)}]
            lacking = -len(self.chat(messages, images)) % multiple
            if not lacking:
                break
            filler = (filler + lacking) % multiple
        return messages

    def decode(self, tokens: Sequence[int], skip_special: bool = False) -> str:
        """Return the text of these token ids."""
        return self._reference.decode(tokens, skip_special)

    def decoder_prompt(self, given: tuple[int, ...] | None) -> tuple[int, ...]:
        """Return the decoder prompt that vLLM must build from `given`, in an encoder-decoder model."""
        return self._reference.vocabulary.decoder_prompt(given)

    @functools.cached_property
    def _corpus_tokens(self) -> tuple[int, ...]:
        return self._reference.encode(corpus.TEXT, special=False)

    @functools.cached_property
    def _leading_special_tokens(self) -> tuple[int, ...]:
        """These are the special tokens that the tokenizer puts before a text, such as BOS."""
        framed = self.encode("a")
        return framed[: framed.index(self._reference.encode("a", special=False)[0])]
