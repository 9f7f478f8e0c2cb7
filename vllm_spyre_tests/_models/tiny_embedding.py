"""A tiny BERT that embeds thousands of tokens, with mean pooling so that each of them counts."""

import json
from pathlib import Path

NAME = "tiny-embedding"
_HIDDEN, _INNER, _LAYERS, _HEADS, _POSITIONS = 128, 256, 2, 2, 4096
_MODULES = {"": "Transformer", "1_Pooling": "Pooling", "2_Normalize": "Normalize"}
_SETTINGS = {
    "modules.json": [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (path, kind) in enumerate(_MODULES.items())
    ],
    "sentence_bert_config.json": {"max_seq_length": _POSITIONS, "do_lower_case": False},
    "1_Pooling/config.json": {
        "word_embedding_dimension": _HIDDEN,
        "pooling_mode_mean_tokens": True,
    },
}
FILES = tuple(_SETTINGS)
"""Besides those that every tiny model has."""


def write(folder: Path, vocabulary: int, pad: int) -> None:
    """All but the tokenizer."""
    config = {
        "architectures": ["BertModel"],
        "model_type": "bert",
        "vocab_size": vocabulary,
        "hidden_size": _HIDDEN,
        "intermediate_size": _INNER,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": _HEADS,
        "max_position_embeddings": _POSITIONS,
        "type_vocab_size": 2,
        "position_embedding_type": "absolute",
        "pad_token_id": pad,
        "torch_dtype": "float32",
    }
    for name, content in {**_SETTINGS, "config.json": config}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2))
    _write_weights(folder, vocabulary)


def _write_weights(folder: Path, vocabulary: int) -> None:
    import numpy as np
    from safetensors.numpy import save

    tables = {"word": vocabulary, "position": _POSITIONS, "token_type": 2}
    layers: dict[str, tuple[int, ...]] = {
        "embeddings.LayerNorm": (_HIDDEN,),
        "pooler.dense": (_HIDDEN, _HIDDEN),
    }
    for layer in range(_LAYERS):
        for part, shape in {
            "attention.self.query": (_HIDDEN, _HIDDEN),
            "attention.self.key": (_HIDDEN, _HIDDEN),
            "attention.self.value": (_HIDDEN, _HIDDEN),
            "attention.output.dense": (_HIDDEN, _HIDDEN),
            "attention.output.LayerNorm": (_HIDDEN,),
            "intermediate.dense": (_INNER, _HIDDEN),
            "output.dense": (_HIDDEN, _INNER),
            "output.LayerNorm": (_HIDDEN,),
        }.items():
            layers[f"encoder.layer.{layer}.{part}"] = shape
    shapes = {f"embeddings.{name}_embeddings.weight": (n, _HIDDEN) for name, n in tables.items()}
    parts = {**shapes, **{f"{name}.weight": shape for name, shape in layers.items()}}
    parts |= {f"{name}.bias": shape[:1] for name, shape in layers.items()}
    random = np.random.RandomState(0)
    weights = {
        name: random.normal(float(name.endswith("LayerNorm.weight")), 0.14, shape).astype("<f4")
        for name, shape in parts.items()
    }
    (folder / "model.safetensors").write_bytes(save(weights, metadata={"format": "pt"}))
