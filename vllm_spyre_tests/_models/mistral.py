"""Mistral's own format consists of `params.json`, `consolidated.safetensors` and `tekken.json`.

For a model in that format, the engine is compared with Hugging Face's Mistral (the reference),
which gets those weights and mistral-common's tokenizer. The model is judged on text alone, and the
kit refuses it if its `params.json` has experts, RoPE scaling or quantisation. Where a repository
has both formats, the kit downloads both and the reference loads Hugging Face's.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

PARAMS, WEIGHTS = "params.json", "consolidated*.safetensors"
TOKENIZERS = ("tekken.json", "tokenizer.model.v*")
KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "hidden_dim": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "vocab_size": "vocab_size",
    "rope_theta": "rope_theta",
    "sliding_window": "sliding_window",
    "max_position_embeddings": "max_position_embeddings",
    "tied_embeddings": "tie_word_embeddings",
}
"""This maps each key of `params.json` to its name in `config.json`."""
TENSORS = {
    "tok_embeddings": "model.embed_tokens",
    "norm": "model.norm",
    "output": "lm_head",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    **{f"attention.w{part}": f"self_attn.{part}_proj" for part in "qkvo"},
    "feed_forward.w1": "mlp.gate_proj",
    "feed_forward.w2": "mlp.down_proj",
    "feed_forward.w3": "mlp.up_proj",
}
"""This maps Mistral's name for each module to its name in transformers."""
_NAME = re.compile(r"(layers\.\d+\.)?(.+)\.weight")
_IGNORED_KEYS = {"max_seq_len", "vision_encoder", "multimodal", "dtype", "model_type"}
"""These keys do not change the answer to a text, which is all that the model is judged on."""


def config(params: Mapping[str, Any]) -> dict[str, Any]:
    """Translate `params.json` into `config.json`. A key that is left out gets vLLM's default."""
    if missing := {"dim", "n_layers", "n_heads", "hidden_dim", "vocab_size"} - params.keys():
        raise ValueError(f"it has no {min(missing)!r}, so it is not Mistral's")
    return {
        "architectures": ["MistralForCausalLM"],
        "model_type": "mistral",
        "max_position_embeddings": 128_000,
        "sliding_window": None,
        "tie_word_embeddings": False,
        **{KEYS[key]: value for key, value in params.items() if key in KEYS},
    }


def beyond_the_reference(params: Mapping[str, Any]) -> list[str]:
    """Return the keys that change the model's answers, but that `config` cannot translate."""
    unknown = {key for key, value in params.items() if value and key not in {*KEYS, *_IGNORED_KEYS}}
    return sorted(unknown | {k for k in KEYS if isinstance(params.get(k), list)})


def tokenizer_file(folder: Path) -> Path | None:
    return next((p for pattern in TOKENIZERS for p in sorted(folder.glob(pattern))[::-1]), None)


def name_in_transformers(name: str) -> str | None:
    """Return a tensor's name in transformers, or None if it is not part of the language model."""
    if not ((match := _NAME.fullmatch(name)) and match[2] in TENSORS):
        return None
    layer, module = match.groups()
    return f"{f'model.{layer}' if layer else ''}{TENSORS[module]}.weight"


def rotary_rows(rows: int, head: int) -> list[int]:
    """Return, for each row of a query or key weight in transformers, its index in Mistral's format.

    Mistral's RoPE rotates neighbouring rows, and transformers' rotates the two halves of a head.
    `head` is the head size.
    """
    return [
        start + n for start in range(0, rows, head) for odd in (0, 1) for n in range(odd, head, 2)
    ]
