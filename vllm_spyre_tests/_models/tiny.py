"""Most of the suite runs on four tiny models, which the kit generates from a seed. Their weights
are large enough that one token in the wrong position moves logprobs by 1 or more.

- `tiny-llama` gets every test.
- `tiny-granite` gets the tests that depend on the model's own code.
- `tiny-long` has a context (`max_position_embeddings`) of 65,536 tokens.
- `tiny-embedding` is a BERT with a context of 4,096 tokens. It uses mean pooling, so every token
  affects its result.
"""

# The models are written with numpy alone, so every installation gets the same bytes and no torch is
# loaded.

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vllm_spyre_tests._models import folders, tokenizer_files, weights
from vllm_spyre_tests._models.tokenizer_files import BOS, EOS, PAD
from vllm_spyre_tests._models.weights import Normal, Shape


@dataclass(frozen=True)
class _Model:
    """A tiny model consists of this data and the byte-level tokenizer."""

    json_files: Mapping[str, Any]
    tensors: weights.Description
    seed: int
    row_scales: Mapping[tuple[str, int], float] = field(default_factory=dict)
    """Each key names a tensor and one of its rows, which is multiplied by the value."""


_SIZES = {"vocab_size": 259, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
_DECODER = {
    **_SIZES,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "hidden_act": "silu",
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "torch_dtype": "float32",
}
_LAYER_ORDER = (
    *("input_layernorm", "q_proj", "k_proj", "v_proj", "o_proj"),
    *("post_attention_layernorm", "gate_proj", "up_proj", "down_proj"),
)
"""A layer's weights are drawn from one random stream in this order, so it fixes their values."""


def _decoder(seed: int, **settings: Any) -> _Model:
    # The model's own settings win, and also come first, since the file's bytes must not change.
    config = settings | _DECODER | settings
    shapes = weights.llama_shapes(config, _LAYER_ORDER, lm_head=True)
    # A weight of one dimension is a norm's, so its mean is 1.
    tensors = {f"{name}.weight": Normal(s, mean=float(len(s) == 1)) for name, s in shapes.items()}
    # A larger row for the EOS token lets some answers end by themselves.
    return _Model({"config.json": config}, tensors, seed, {("lm_head.weight", EOS): 1.5})


def _bert(seed: int, positions: int) -> _Model:
    hidden, inner = _SIZES["hidden_size"], _SIZES["intermediate_size"]
    config = {
        "architectures": ["BertModel"],
        "model_type": "bert",
        **_SIZES,
        "num_attention_heads": 2,
        "max_position_embeddings": positions,
        "type_vocab_size": 2,
        "position_embedding_type": "absolute",
        "pad_token_id": PAD,
        "torch_dtype": "float32",
    }
    steps = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
    pooling = {"word_embedding_dimension": hidden, "pooling_mode_mean_tokens": True}
    files = {
        "config.json": config,
        "modules.json": [
            {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for n, (path, kind) in enumerate(steps.items())
        ],
        "sentence_bert_config.json": {"max_seq_length": positions, "do_lower_case": False},
        "1_Pooling/config.json": pooling,
    }
    in_a_layer: dict[str, Shape] = {
        "attention.self.query": (hidden, hidden),
        "attention.self.key": (hidden, hidden),
        "attention.self.value": (hidden, hidden),
        "attention.output.dense": (hidden, hidden),
        "attention.output.LayerNorm": (hidden,),
        "intermediate.dense": (inner, hidden),
        "output.dense": (hidden, inner),
        "output.LayerNorm": (hidden,),
    }
    modules = {"embeddings.LayerNorm": (hidden,), "pooler.dense": (hidden, hidden)} | {
        f"encoder.layer.{layer}.{name}": shape
        for layer in range(_SIZES["num_hidden_layers"])
        for name, shape in in_a_layer.items()
    }
    rows = {"word": _SIZES["vocab_size"], "position": positions, "token_type": 2}
    tensors = {
        **{f"embeddings.{name}_embeddings.weight": Normal((n, hidden)) for name, n in rows.items()},
        **{f"{name}.weight": Normal(s, mean=float(len(s) == 1)) for name, s in modules.items()},
        **{f"{name}.bias": Normal(shape[:1]) for name, shape in modules.items()},
    }
    return _Model(files, tensors, seed)


# Stored test runs hold hashes of these models' files. Add models, and change none.
_MODELS = {
    "tiny-llama": _decoder(seed=0, architectures=["LlamaForCausalLM"], model_type="llama"),
    # No multiplier is 1, so a plugin that drops any of them is caught.
    "tiny-granite": _decoder(
        seed=1,
        architectures=["GraniteForCausalLM"],
        model_type="granite",
        embedding_multiplier=3.0,
        attention_multiplier=0.13,
        residual_multiplier=0.6,
        logits_scaling=0.8,
    ),
    "tiny-long": _decoder(
        seed=2,
        architectures=["LlamaForCausalLM"],
        model_type="llama",
        max_position_embeddings=65536,
        rope_theta=500000.0,
    ),
    "tiny-embedding": _bert(seed=0, positions=4096),
}
NAMES = tuple(_MODELS)


def write(name: str, folder: Path) -> None:
    """Write all files of the tiny model `name`."""
    model = _MODELS[name]
    for file, content in model.json_files.items():
        folders.write_json(folder / file, content)
    tensors = weights.draw(model.tensors, model.seed)
    for (tensor, row), scale in model.row_scales.items():
        tensors[tensor][row] *= scale
    weights.save(tensors, folder / weights.FILE)
    tokenizer_files.write_byte_level(folder)
