"""Mistral's own format: `params.json`, `consolidated.safetensors` and `tekken.json`.

The reference is then Hugging Face's Mistral with those weights, and mistral-common's tokenizer.
Such a model is judged on text alone, and is refused if its `params.json` has experts, scaled
positions or quantisation. Where a repository has both formats, the kit downloads both and judges by
Hugging Face's.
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
"""Each with its name in `config.json`."""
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
_NAME = re.compile(r"(layers\.\d+\.)?(.+)\.weight")
_HARMLESS = {"max_seq_len", "vision_encoder", "multimodal", "dtype", "model_type"}
"""Without its tower, such a model is judged on text."""


def config(params: Mapping[str, Any]) -> dict[str, Any]:
    """As `config.json` would have it. What `params.json` leaves out is as vLLM takes it."""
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
    """The keys that `config` does not carry over, although they change the answers."""
    odd = {key for key, value in params.items() if value and key not in {*KEYS, *_HARMLESS}}
    return sorted(odd | {k for k in KEYS if isinstance(params.get(k), list)})


def tokenizer_file(folder: Path) -> Path | None:
    return next((p for pattern in TOKENIZERS for p in sorted(folder.glob(pattern))[::-1]), None)


def name_in_transformers(name: str) -> str | None:
    """None for a tensor that is not the language model's."""
    if not ((match := _NAME.fullmatch(name)) and match[2] in TENSORS):
        return None
    return f"{f'model.{match[1]}' if match[1] else ''}{TENSORS[match[2]]}.weight"


def rotary_rows(rows: int, head: int) -> list[int]:
    """For each row of a query or key weight in transformers, that row's place here.

    Mistral rotates neighbours, and transformers the two halves of a head.
    """
    return [
        start + n for start in range(0, rows, head) for odd in (0, 1) for n in range(odd, head, 2)
    ]
