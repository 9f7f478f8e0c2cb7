"""The model's tokenizer and processor, as Hugging Face applies them."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoConfig, AutoProcessor, AutoTokenizer, GenerationConfig

from vllm_spyre_tests._models import contents
from vllm_spyre_tests._records.expected import Expected, Query, Vocabulary
from vllm_spyre_tests._records.images import Image, with_images
from vllm_spyre_tests._reference import mistral

_UNFINISHED = "\ufffd"
"""A tokenizer decodes an incomplete character as this."""
_CONTEXT_TOKENS = 16
"""An output is decoded after at most this many tokens from the end of its prompt."""


def _tokenizer_and_config(folder: Path, trust: bool) -> tuple[Any, Any]:
    if mistral_file := contents.mistrals_tokenizer(folder):
        tokenizer = mistral.Tokenizer(mistral_file)
    else:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
    if contents.config_file(folder).name == "config.json":
        return tokenizer, AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    return tokenizer, mistral.config_of(folder)


class Text:
    """A model's tokenizer and image processor, which turn text into ids and back."""

    def __init__(self, folder: str, trust_remote_code: bool) -> None:
        self._tokenizer, config = _tokenizer_and_config(Path(folder), trust_remote_code)
        self._folder, self._trust = folder, trust_remote_code
        self._tokenizer_size = len(self._tokenizer)  # slow to ask for
        ends = getattr(config, "eos_token_id", None)
        if hasattr(config, "vision_config"):
            ends = ends or getattr(config.get_text_config(), "eos_token_id", None)
        with contextlib.suppress(OSError):
            ends = GenerationConfig.from_pretrained(folder).eos_token_id
        eos = [self._tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        start = [getattr(config, f"{name}_token_id", None) for name in ("decoder_start", "bos")]
        self.vocabulary = Vocabulary(
            size=config.get_text_config().vocab_size,
            eos=tuple(dict.fromkeys(token for token in eos if token is not None)),
            has_chat_template=bool(self._tokenizer.chat_template),
            decoder_start=tuple(t for t in start if t is not None and config.is_encoder_decoder),
        )

    def encode(self, text: str, pair: str | None = None, special: bool = True) -> list[int]:
        return list(self._tokenizer(text, pair, add_special_tokens=special)["input_ids"])

    def chat(
        self, messages: Sequence[dict[str, Any]], options: Mapping[str, Any] | None = None
    ) -> list[int]:
        if hasattr(self._tokenizer, "chat"):  # Mistral's tokenizer gives ids directly
            if options:
                raise TemplateError("Mistral's tokenizer has no template to take options")
            return list(self._tokenizer.chat(messages))
        given = {"add_generation_prompt": True, **(options or {})}
        text = self._tokenizer.apply_chat_template(messages, tokenize=False, **given)
        return self.encode(text, special=False)

    def chat_with_images(
        self, messages: Sequence[dict[str, str]], images: Sequence[dict[str, Any]]
    ) -> list[int]:
        inputs = self.processed(messages, [Image.model_validate(image) for image in images])
        return list(inputs["input_ids"][0].tolist())

    def processed(self, messages: Sequence[dict[str, str]], images: Sequence[Image]) -> Any:
        """Return all of the model's inputs for a conversation with images."""
        text = self._processor.apply_chat_template(
            with_images(messages, images), tokenize=False, add_generation_prompt=True
        )
        pixels = [image.pixels() for image in images]
        return self._processor(
            text=text, images=pixels, add_special_tokens=False, return_tensors="pt"
        )

    @functools.cached_property
    def _processor(self) -> Any:
        return AutoProcessor.from_pretrained(self._folder, trust_remote_code=self._trust)

    def decode(self, tokens: Sequence[int], skip_special: bool = False) -> str:
        # The model's vocabulary may be larger than the tokenizer's.
        known = [token for token in tokens if token < self._tokenizer_size]
        return str(
            self._tokenizer.decode(
                known, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False
            )
        )

    def spellings(self, word: str) -> list[list[int]]:
        """Return the ids that a bad word bans: the word as it stands, and the word after a space if
        that has as many tokens and another first one.
        """
        bare, spaced = (self.encode(space + word.lstrip(), special=False) for space in ("", " "))
        return [bare, spaced] if len(bare) == len(spaced) and bare[0] != spaced[0] else [bare]

    @functools.cached_property
    def token_pieces(self) -> list[str]:
        """The text of each token in mid-sentence. A special token's text is empty."""
        before = self.encode("a", special=False)
        start = len(self.decode(before))
        return [
            self.decode([*before, t], skip_special=True)[start:]
            for t in range(self._tokenizer_size)
        ]

    def pieces(self, query: Query) -> tuple[list[str], Expected]:
        """Return the text that each token completes, and an `Expected` with only its text fields.

        Tokens are decoded after the end of the prompt, which decides about a leading space.
        """
        skip_special = query.request.skip_special_tokens
        context = query.request.prompt[-_CONTEXT_TOKENS:]
        while len(context) > _CONTEXT_TOKENS - 4 and self.decode(context).startswith(_UNFINISHED):
            context = context[1:]  # the cut fell inside a character
        done = self.decode(context, skip_special)
        mid_character, rewritten = done.endswith(_UNFINISHED), False
        done = done.rstrip(_UNFINISHED)
        # `unfinished` has the text that is held back after each token. Its last two are returned.
        pieces, unfinished = [], ["", ""]
        for count, token in enumerate(query.tokens, start=1):
            text = self.decode([*context, *query.tokens[:count]], skip_special)
            new = text[len(done) :]
            if text.endswith(_UNFINISHED) and text != done:
                pieces.append("")
                unfinished.append(new)
                continue
            if not text.startswith(done):  # invalid bytes made the tokenizer take back text
                new, rewritten = self.decode([token], skip_special), True
            pieces.append(new)
            unfinished.append("")
            done = text
        left_over = unfinished[-2], unfinished[-1]
        return pieces, Expected(
            unfinished=left_over, ragged_start=mid_character, rewritten=rewritten
        )
