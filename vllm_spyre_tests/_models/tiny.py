"""The tiny models that carry the whole suite, generated from a seed.

They are written with numpy alone, so every stack gets the same bytes and no torch is loaded.
The weights are wide enough that one wrong position moves logprobs by whole units.

`tiny-llama` gets every test, and `tiny-granite` those that depend on the model. `tiny-long` has a
context of 65,536, and `tiny-embedding` one of 4,096.
"""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from vllm_spyre_tests._models import tiny_embedding

_REVISION = 2
"""Part of the folder's name. Stored transcripts need these exact files: add models, change none."""

_SPECIAL_TOKENS = ("<pad>", "<s>", "</s>")
_PAD, _BOS, _EOS = 256, 257, 258
_VOCABULARY, _HIDDEN, _INNER, _LAYERS, _HEADS, _KV_HEADS = 259, 128, 256, 2, 4, 2

_ARCHITECTURES: dict[str, dict[str, Any]] = {
    "tiny-llama": {"architectures": ["LlamaForCausalLM"], "model_type": "llama"},
    # No multiplier is 1, so a plugin that drops any of them is caught.
    "tiny-granite": {
        "architectures": ["GraniteForCausalLM"],
        "model_type": "granite",
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.13,
        "residual_multiplier": 0.6,
        "logits_scaling": 0.8,
    },
    "tiny-long": {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "max_position_embeddings": 65536,
        "rope_theta": 500000.0,
    },
}
NAMES = (*_ARCHITECTURES, tiny_embedding.NAME)

CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role[0] }}:{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)
_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")


def build(name: str, parent: Path) -> Path:
    """Return the model's folder under `parent`, generating it if it is not there."""
    folder = parent / f"{name}-r{_REVISION}"
    files = (*_FILES, *(tiny_embedding.FILES if name == tiny_embedding.NAME else ()))
    if is_whole(folder, files):
        return folder
    draft = Path(tempfile.mkdtemp(dir=parent, prefix=".draft-"))
    try:
        if name == tiny_embedding.NAME:
            tiny_embedding.write(draft, _VOCABULARY, _PAD)
        else:
            _write_config(name, draft)
            _write_weights(NAMES.index(name), draft)
        write_tokenizer(draft)
        # File by file: a run that builds at the same time puts the same bytes in place.
        for file in files:
            (folder / file).parent.mkdir(parents=True, exist_ok=True)
            (draft / file).replace(folder / file)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    return folder


def is_whole(folder: Path, files: tuple[str, ...]) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        for file in files:
            if file.endswith(".json"):
                json.loads((folder / file).read_bytes())
            else:
                safe_open(folder / file, framework="numpy")
    except (OSError, ValueError, SafetensorError):
        return False
    return True


def _write_config(name: str, folder: Path) -> None:
    config = _ARCHITECTURES[name] | {
        "vocab_size": _VOCABULARY,
        "hidden_size": _HIDDEN,
        "intermediate_size": _INNER,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _KV_HEADS,
        "hidden_act": "silu",
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "pad_token_id": _PAD,
        "bos_token_id": _BOS,
        "eos_token_id": _EOS,
        "torch_dtype": "float32",
    }
    (folder / "config.json").write_text(json.dumps(config | _ARCHITECTURES[name], indent=2))


def _write_weights(seed: int, folder: Path) -> None:
    import numpy as np
    from safetensors.numpy import save

    random = np.random.RandomState(seed)  # numpy keeps this generator's stream fixed
    kv_width = _HIDDEN // _HEADS * _KV_HEADS
    shapes: dict[str, tuple[int, ...]] = {
        "model.embed_tokens": (_VOCABULARY, _HIDDEN),
        "model.norm": (_HIDDEN,),
        "lm_head": (_VOCABULARY, _HIDDEN),
    }
    for layer in range(_LAYERS):
        for part, shape in {
            "input_layernorm": (_HIDDEN,),
            "self_attn.q_proj": (_HIDDEN, _HIDDEN),
            "self_attn.k_proj": (kv_width, _HIDDEN),
            "self_attn.v_proj": (kv_width, _HIDDEN),
            "self_attn.o_proj": (_HIDDEN, _HIDDEN),
            "post_attention_layernorm": (_HIDDEN,),
            "mlp.gate_proj": (_INNER, _HIDDEN),
            "mlp.up_proj": (_INNER, _HIDDEN),
            "mlp.down_proj": (_HIDDEN, _INNER),
        }.items():
            shapes[f"model.layers.{layer}.{part}"] = shape
    weights = {
        f"{name}.weight": random.normal(1.0 if len(shape) == 1 else 0.0, 0.14, shape).astype("<f4")
        for name, shape in shapes.items()
    }
    weights["lm_head.weight"][_EOS] *= 1.5  # so that some answers end by themselves
    (folder / "model.safetensors").write_bytes(save(weights, metadata={"format": "pt"}))


def byte_spellings() -> list[str]:
    """Byte-level vocabularies spell unprintable bytes from U+0100 upwards."""
    from tokenizers import pre_tokenizers

    printable, substitutes = set(pre_tokenizers.ByteLevel.alphabet()), iter(range(256, 512))
    return [chr(byte if chr(byte) in printable else next(substitutes)) for byte in range(256)]


def write_tokenizer(folder: Path, more_tokens: tuple[str, ...] = (), pairs: bool = False) -> None:
    """Ids 0 to 255 are bytes, and the special tokens follow. With `pairs` it frames texts as BERT's."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    vocabulary = {spelling: byte for byte, spelling in enumerate(byte_spellings())}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([*_SPECIAL_TOKENS, *more_tokens])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", _BOS)]
    )
    names = ("pad_token", "bos_token", "eos_token")
    special: dict[str, Any] = dict(zip(names, _SPECIAL_TOKENS, strict=True))
    if pairs:
        tokenizer.post_processor = processors.BertProcessing(("</s>", _EOS), ("<s>", _BOS))
        inputs = ["input_ids", "token_type_ids", "attention_mask"]
        special |= {"sep_token": "</s>", "model_input_names": inputs, "model_max_length": 512}
        special["chat_template"] = None  # sentence-transformers would put each pair through it
    save_tokenizer(tokenizer, special, folder)


def save_tokenizer(tokenizer: Any, special: dict[str, Any], folder: Path) -> None:
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False}
    config |= {"chat_template": CHAT_TEMPLATE, **special}
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2))
