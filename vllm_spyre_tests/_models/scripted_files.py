"""This module writes the layout `scripted`, a Llama that reasons, answers and calls a tool.

Each piece of the script is a token, whose embedding is so large that the layers hardly change it.
The head maps that embedding to the next piece. So greedy decoding follows the script on any engine,
and the other logprobs still depend on the whole model.
"""

import itertools
from pathlib import Path
from typing import Any

from vllm_spyre_tests._models import tokenizer_files

SCRIPT = (
    *("<think>", "They want", " the weather.", "</think>", "Let me", " look.", "<tool_call>"),
    *('\n{"name": "', "forecast", '", "arguments": {"', 'city": "Os', 'lo", "days": ', "2}}\n"),
    "</tool_call>",
)
_GAIN = 128
_TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for message in messages %}<s>{{ message.role[0] }}:{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:<think>{% endif %}"
)


def write_tokenizer(folder: Path) -> dict[str, int]:
    """Write a tokenizer of bytes that also has the script's pieces, and return its vocabulary."""
    special = tokenizer_files.LLAMA_SPECIAL_TOKENS
    pieces = [*special.values(), *tokenizer_files.byte_characters()]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizer_files.byte_level_bpe(vocabulary, [], [*special.values()])
    tokenizer.post_processor = None  # As in Qwen's, only the template has special tokens.
    tokenizer.add_tokens([*SCRIPT])
    tokenizer_files.save(tokenizer, special | {"chat_template": _TEMPLATE}, folder)
    return dict(tokenizer.get_vocab())


def follow_the_script(tensors: dict[str, Any], vocabulary: dict[str, int]) -> None:
    """Change the embedding and the head. The chat template ends with the script's first piece."""
    embedding, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    head.copy_(head.flip(1))  # or each token would be followed by itself
    ids = [vocabulary[piece] for piece in (*SCRIPT, "</s>")]
    for token, following in itertools.pairwise(ids):
        head[following] = embedding[token]
        embedding[token] *= _GAIN
