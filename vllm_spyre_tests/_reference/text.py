"""The model's tokenizer, as Hugging Face applies it."""

import contextlib
from collections.abc import Sequence
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from vllm_spyre_tests._data.expected import Query, Vocabulary

_UNFINISHED = "\ufffd"
_CONTEXT = 16


class Text:
    def __init__(self, folder: str, trust_remote_code: bool) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        self._known = len(self._tokenizer)  # slow to ask for
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        ends = getattr(config, "eos_token_id", None)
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

    def chat(self, messages: Sequence[dict[str, Any]]) -> list[int]:
        text = self._tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )
        return self.encode(text, special=False)

    def decode(self, tokens: Sequence[int], skip_special: bool = False) -> str:
        known = [token for token in tokens if token < self._known]
        return str(
            self._tokenizer.decode(
                known, skip_special_tokens=skip_special, clean_up_tokenization_spaces=False
            )
        )

    def spellings(self, word: str) -> list[list[int]]:
        """A bad word is banned as it stands, and after a space if that only changes its start."""
        bare, spaced = (self.encode(space + word.lstrip(), special=False) for space in ("", " "))
        return [bare, spaced] if len(bare) == len(spaced) and bare[0] != spaced[0] else [bare]

    def pieces(self, query: Query) -> tuple[list[str], tuple[str, str], bool]:
        """The text that each token completes, with `Expected.tails` and `ragged_start`.

        Tokens are decoded after the end of the prompt, which decides about a leading space.
        """
        request = query.request
        context = request.prompt[-_CONTEXT:]
        done = self.decode(context, request.skip_special_tokens)
        ragged = done.endswith(_UNFINISHED)
        done = done.rstrip(_UNFINISHED)
        pieces, tails = [], ["", ""]
        for count in range(1, len(query.tokens) + 1):
            text = self.decode([*context, *query.tokens[:count]], request.skip_special_tokens)
            new = text[len(done) :]
            unfinished = new.endswith(_UNFINISHED)
            pieces.append("" if unfinished else new)
            tails.append(new if unfinished else "")
            done = done if unfinished else text
        return pieces, (tails[-2], tails[-1]), ragged
