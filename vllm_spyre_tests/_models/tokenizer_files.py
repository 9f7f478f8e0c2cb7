"""This module writes the tokenizers and chat templates that the generated models share."""

import string
from pathlib import Path
from typing import Any

from vllm_spyre_tests._models import folders

PAD, BOS, EOS = 256, 257, 258
"""These are the ids of the special tokens in the byte-level tokenizer."""
_BYTE_LEVEL_SPECIAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
LLAMA_SPECIAL_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}

_SPACE = "\u2581"
_MERGES = [(_SPACE, letter) for letter in string.ascii_letters]
PIECES = (
    *(*LLAMA_SPECIAL_TOKENS.values(), *(f"<0x{byte:02X}>" for byte in range(256)), _SPACE),
    *(*string.ascii_letters, *string.digits, *".,:;?!()'-", *map("".join, _MERGES)),
)
"""This is the SentencePiece vocabulary, in the order of its ids."""

_CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role[0] }}:{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)
_CHAT_TEMPLATE_WITH_IMAGES = (
    "{% for message in messages %}<s>{{ message.role[0] }}:"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}{% else %}IMAGE{% endif %}"
    "{% endfor %}{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<s>a:{% endif %}"
)


def byte_characters() -> list[str]:
    """Return the character that stands for each byte in a byte-level vocabulary.

    A printable byte stands for itself, and the others get the characters from U+0100 upwards.
    """
    from tokenizers import pre_tokenizers

    printable, substitutes = set(pre_tokenizers.ByteLevel.alphabet()), iter(range(256, 512))
    return [chr(byte if chr(byte) in printable else next(substitutes)) for byte in range(256)]


def byte_level_bpe(
    vocabulary: dict[str, int], merges: list[tuple[str, str]], special_tokens: list[str]
) -> Any:
    """Return a byte-level BPE tokenizer that puts `<s>` before each text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    tokenizer = Tokenizer(models.BPE(vocabulary, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special_tokens)
    _add_bos(tokenizer)
    return tokenizer


def write_byte_level(folder: Path, more_tokens: tuple[str, ...] = (), pairs: bool = False) -> None:
    """Write a tokenizer whose ids 0 to 255 are the bytes. The special tokens follow them,
    and then `more_tokens`, which are special too.

    With `pairs`, the tokenizer takes pairs of texts, and separates them as BERT's does.
    """
    from tokenizers import processors

    settings: dict[str, Any] = dict(_BYTE_LEVEL_SPECIAL_TOKENS)
    vocabulary = {character: byte for byte, character in enumerate(byte_characters())}
    tokenizer = byte_level_bpe(vocabulary, [], [*settings.values(), *more_tokens])
    if pairs:
        tokenizer.post_processor = processors.BertProcessing(("</s>", EOS), ("<s>", BOS))
        inputs = ["input_ids", "token_type_ids", "attention_mask"]
        settings |= {"sep_token": "</s>", "model_input_names": inputs, "model_max_length": 512}
        settings["chat_template"] = None  # or sentence-transformers would apply it to each pair
    save(tokenizer, settings, folder)


def write_sentencepiece(folder: Path) -> None:
    """Write a `tokenizer.json` like Llama 2's, which has byte fallback and U+2581 for a space."""
    from tokenizers import Tokenizer, decoders, models, normalizers

    vocabulary = {piece: index for index, piece in enumerate(PIECES)}
    tokenizer = Tokenizer(models.BPE(vocabulary, _MERGES, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(list(LLAMA_SPECIAL_TOKENS.values()))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(_SPACE), normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    _add_bos(tokenizer)
    save(tokenizer, LLAMA_SPECIAL_TOKENS, folder)


def write_template_with_images(folder: Path, placeholder: str) -> None:
    """Write a chat template that puts `placeholder` where a message has an image."""
    template = _CHAT_TEMPLATE_WITH_IMAGES.replace("IMAGE", placeholder)
    (folder / "chat_template.jinja").write_text(template)


def save(tokenizer: Any, settings: dict[str, Any], folder: Path) -> None:
    """Write `tokenizer.json`, and a `tokenizer_config.json` that includes `settings`."""
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    config |= {"chat_template": _CHAT_TEMPLATE, **settings}
    folders.write_json(folder / "tokenizer_config.json", config)


def _add_bos(tokenizer: Any) -> None:
    from tokenizers import processors

    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.token_to_id("<s>"))]
    )
