"""This module writes the layouts of `layouts.py`, which are the ways to save a model's files.

Every layout holds the same small Llama. A `Layout` names the functions here that write its files,
and each of them takes the model's folder. They run in the child process of `generator.py`.
"""

import base64
import functools
import itertools
import math
import shutil
import string
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from vllm_spyre_tests._models import (
    contents,
    folders,
    gptq_files,
    layouts,
    mistral,
    scripted_files,
    tokenizer_files,
    weights,
)
from vllm_spyre_tests._models.folders import update_json, write_json
from vllm_spyre_tests._models.tokenizer_files import LLAMA_SPECIAL_TOKENS
from vllm_spyre_tests._models.weights import Normal, Shape

_WIDTH, _HEAD, _KV_WIDTH, _INNER, _VOCABULARY = 128, 32, 64, 256, 384
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": _VOCABULARY,
    "hidden_size": _WIDTH,
    "intermediate_size": _INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": _WIDTH // _HEAD,
    "num_key_value_heads": _KV_WIDTH // _HEAD,
    "head_dim": _HEAD,
    "hidden_act": "silu",
    "max_position_embeddings": 8192,
    "rms_norm_eps": 0.003,
    "rope_theta": 3000.0,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "torch_dtype": "float32",
}
_AS_MISTRAL = {
    "architectures": ["MistralForCausalLM"],
    "model_type": "mistral",
    "sliding_window": None,
}
_LAYER_ORDER = (
    *("k_proj", "v_proj", "q_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
    *("input_layernorm", "post_attention_layernorm"),
)
"""This order decides which shard holds a tensor, and the bytes of `pytorch_model.bin`."""
_TOWER = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_channels": 3,
    "image_size": 64,
    "patch_size": 8,
    "rope_theta": 300,
}
_SPECIAL = [
    *LLAMA_SPECIAL_TOKENS.values(),
    *("[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]"),
    *("[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
]
"""Mistral's tokenizer, tekken, always has these special tokens, so the others have them too."""
_ADDITIONAL_SPECIAL = {"additional_special_tokens": _SPECIAL[len(LLAMA_SPECIAL_TOKENS) :]}
_MERGES = [*itertools.product(" ", string.ascii_letters), *itertools.product("etaoinsh", "etaoins")]
_PRE_TOKENIZER_PATTERN = (
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
)
"""A byte-level tokenizer splits a text into words with this pattern."""
_OWN_CODE = """from transformers import LlamaConfig


class OwnConfig(LlamaConfig):
    def __init__(self, **given):
        super().__init__(**given | {"rms_norm_eps": 0.003})
"""


def generate(name: str) -> None:
    """Write the layout of this name into the cache."""
    folders.ensure(layouts.root(name), functools.partial(_write, layouts.ALL[name]))


def _write(layout: layouts.Layout, root: Path) -> None:
    (root / layout.folder).mkdir(parents=True)
    for function in (*layout.weights, *layout.tokenizer, *layout.config):
        globals()[function](root / layout.folder)


def _draw(shapes: dict[str, Shape], seed_prefix: str = "") -> dict[str, torch.Tensor]:
    """Draw the weight of each module, with values that bfloat16 and float16 hold exactly.

    A norm's weight, which is one-dimensional, has the mean 1. All others have the mean 0.
    """
    description = {
        name: Normal(s, mean=float(len(s) == 1), step=2**-7) for name, s in shapes.items()
    }
    drawn = weights.draw_by_name(description, seed_prefix)
    return {f"{name}.weight": torch.from_numpy(values) for name, values in drawn}


def _tensors(lm_head: bool = False, seed_prefix: str = "") -> dict[str, torch.Tensor]:
    """Return the Llama's tensors. With `lm_head`, they include a copy of the tied embedding."""
    tensors = _draw(weights.llama_shapes(_CONFIG, _LAYER_ORDER, lm_head=False), seed_prefix)
    if lm_head:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    return tensors


def safetensors(folder: Path) -> None:
    weights.save(_tensors(), folder / weights.FILE)


def untied(folder: Path) -> None:
    weights.save(_tensors(lm_head=True), folder / weights.FILE)


def bfloat16(folder: Path) -> None:
    weights.save({name: t.bfloat16() for name, t in _tensors().items()}, folder / weights.FILE)


def pickled(folder: Path) -> None:
    """Write `pytorch_model.bin`, in which torch saves a tied embedding under both of its names."""
    tensors = _tensors()
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    torch.save(tensors, folder / "pytorch_model.bin")


def scripted(folder: Path) -> None:
    """Write the weights and the tokenizer of `scripted_files.py`."""
    vocabulary, tensors = scripted_files.write_tokenizer(folder), _tensors(lm_head=True)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = tensors[name][: len(vocabulary)].clone()
    scripted_files.follow_the_script(tensors, vocabulary)
    weights.save(tensors, folder / weights.FILE)


def says_scripted(folder: Path) -> None:
    vocabulary, _ = contents.tensor_shapes(folder)["lm_head.weight"]
    update_json(folder / "config.json", {"tie_word_embeddings": False, "vocab_size": vocabulary})


def gptq(folder: Path) -> None:
    weights.save(gptq_files.packed(_tensors()), folder / weights.FILE)


def four_bits(folder: Path) -> None:
    weights.save(gptq_files.rounded(_tensors()), folder / weights.FILE)


def says_gptq(folder: Path) -> None:
    update_json(folder / "config.json", gptq_files.CONFIG)


def sharded(folder: Path) -> None:
    save_in_shards(_tensors(), folder)


def save_in_shards(tensors: dict[str, torch.Tensor], folder: Path) -> None:
    """Write an index and three shards, which end mid-layer as published ones do."""
    places, count = dict[str, str](), math.ceil(len(tensors) / 3)
    for number in range(3):
        file = f"model-{number + 1:05}-of-00003.safetensors"
        part = dict(list(tensors.items())[count * number : count * (number + 1)])
        weights.save(part, folder / file)
        places |= dict.fromkeys(part, file)
    size = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": size}, "weight_map": places}
    write_json(folder / "model.safetensors.index.json", index)


def consolidated(folder: Path) -> None:
    """Write the weights in Mistral's format."""
    weights.save(_in_mistrals_names(), folder / "consolidated.safetensors")


def consolidated_with_a_tower(folder: Path) -> None:
    tower = {native: tensor for native, _, tensor in _tower()}
    weights.save(_in_mistrals_names() | tower, folder / "consolidated.safetensors")


def with_a_tower(folder: Path) -> None:
    """Write the weights of a Mistral 3, which has a vision tower, in Hugging Face's format."""
    text = {f"language_model.{name}": tensor for name, tensor in _tensors(lm_head=True).items()}
    tower = {hf: tensor for _, hf, tensor in _tower()}
    weights.save(text | tower, folder / weights.FILE)


def _tower() -> Iterator[tuple[str, str, torch.Tensor]]:
    """Yield (Mistral's name, Hugging Face's name, tensor) for the vision tower.

    No test sends this model an image, so the tower runs only in the engine's warm-up.
    """
    width, patch = _TOWER["hidden_size"], _TOWER["patch_size"]
    inside = {
        ("patch_conv", "patch_conv"): (width, 3, patch, patch),
        ("ln_pre", "ln_pre"): (width,),
    }
    for native, hf in mistral.TENSORS.items():
        if native.startswith(("attention", "f")):  # a layer's: "f" is ffn_norm or feed_forward
            # Hugging Face's tower keeps Mistral's name for the module, with names such as `q_proj`.
            hf = f"{native.partition('.')[0]}.{hf.partition('.')[2]}".rstrip(".")
            names = f"transformer.layers.0.{native}", f"transformer.layers.0.{hf}"
            inside[names] = (width, width) if "." in native else (width,)
    shapes = {(f"vision_encoder.{a}", f"vision_tower.{b}"): size for (a, b), size in inside.items()}
    for native, hf, size in [
        ("pre_mm_projector_norm", "norm", (width,)),
        ("patch_merger.merging_layer", "patch_merger.merging_layer", (width, 4 * width)),
        ("vision_language_adapter.w_in", "linear_1", (_WIDTH, width)),
        ("vision_language_adapter.w_out", "linear_2", (_WIDTH, _WIDTH)),
    ]:
        shapes[native, f"multi_modal_projector.{hf}"] = size
    tensors = _draw({native: size for (native, _), size in shapes.items()})
    for native, hf in shapes:
        yield f"{native}.weight", f"{hf}.weight", tensors[f"{native}.weight"]


def _in_mistrals_names() -> dict[str, torch.Tensor]:
    hf, tensors = _tensors(lm_head=True), {}
    for start, part in itertools.product(("", "layers.0.", "layers.1."), mistral.TENSORS):
        name = f"{start}{part}.weight"
        if (tensor := hf.get(mistral.name_in_transformers(name) or "")) is not None:
            tensors[name] = tensor.clone()
            if part.endswith(("wq", "wk")):
                tensors[name][mistral.rotary_rows(len(tensor), _HEAD)] = tensor
    return tensors


def llama(folder: Path) -> None:
    write_json(folder / "config.json", _CONFIG)


def says_bfloat16(folder: Path) -> None:
    update_json(folder / "config.json", {"torch_dtype": "bfloat16"})


def says_untied(folder: Path) -> None:
    update_json(folder / "config.json", {"tie_word_embeddings": False})


def says_mistral(folder: Path) -> None:
    update_json(folder / "config.json", _AS_MISTRAL)


def params(folder: Path) -> None:
    """Write Mistral's `params.json`."""
    given = {key: _CONFIG[hf] for key, hf in mistral.KEYS.items() if hf in _CONFIG}
    write_json(folder / mistral.PARAMS, given | {"tied_embeddings": False})


def mistral3(folder: Path) -> None:
    """Write the `config.json` of a Mistral 3, and the processor files that Ministral 3 has."""
    config = {
        "architectures": ["Mistral3ForConditionalGeneration"],
        "model_type": "mistral3",
        "text_config": _CONFIG | _AS_MISTRAL | {"tie_word_embeddings": False},
        "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 32, "hidden_act": "silu"},
        "image_token_index": _SPECIAL.index("[IMG]"),
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
    }
    write_json(folder / "config.json", config)
    processor = {"processor_class": "PixtralProcessor", "patch_size": _TOWER["patch_size"]}
    write_json(folder / "processor_config.json", processor | {"spatial_merge_size": 2})
    images = {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 64}}
    write_json(folder / "preprocessor_config.json", processor | images)


def params_with_a_tower(folder: Path) -> None:
    params(folder)
    tower = {
        **_TOWER,
        "image_token_id": _SPECIAL.index("[IMG]"),
        "image_break_token_id": _SPECIAL.index("[IMG_BREAK]"),
        "image_end_token_id": _SPECIAL.index("[IMG_END]"),
        "max_image_size": _TOWER["image_size"],
        "adapter_bias": False,
        "spatial_merge_size": 2,
        "add_pre_mm_projector_layer_norm": True,
        "mm_projector_id": "patch_merge",
    }
    update_json(folder / mistral.PARAMS, {"vision_encoder": tower})
    image = {"image_patch_size": 8, "max_image_size": 64, "spatial_merge_size": 2}
    update_json(folder / "tekken.json", {"multimodal": image})


def metas_params(folder: Path) -> None:
    """Write Meta's `params.json`, which has the same name as Mistral's but other keys."""
    shared = ("dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "norm_eps", "rope_theta")
    given = {key: _CONFIG[mistral.KEYS[key]] for key in shared}
    write_json(folder / mistral.PARAMS, given | {"ffn_dim_multiplier": 0.75, "multiple_of": 256})


def metas_params_in_original(folder: Path) -> None:
    metas_params(folder / "original")


def own_code(folder: Path) -> None:
    """Add remote code. Only that code has the right `rms_norm_eps`, so an engine must run it."""
    (folder / "configuration_own.py").write_text(_OWN_CODE)
    auto_map = {"AutoConfig": "configuration_own.OwnConfig"}
    update_json(folder / "config.json", {"auto_map": auto_map, "rms_norm_eps": 0.5})


def later_commit(folder: Path) -> None:
    add_later_commit(_tensors(seed_prefix="later"), folder)


def add_later_commit(tensors: dict[str, torch.Tensor], folder: Path) -> None:
    """Add a later commit with other weights as `main`, so an engine that drops `revision` is wrong."""
    shutil.copytree(folder, later := folder.with_name(layouts.MAIN))
    weights.save(tensors, later / weights.FILE)
    (folder.parents[1] / "refs").mkdir()
    (folder.parents[1] / "refs" / "main").write_text(layouts.MAIN)


def _vocabulary_and_merges() -> tuple[dict[str, int], list[tuple[str, str]]]:
    """Return the vocabulary and its merges, as byte-level tokenizers write them."""
    of_byte = tokenizer_files.byte_characters()
    merges = [(of_byte[ord(first)], of_byte[ord(second)]) for first, second in _MERGES]
    pieces = [*_SPECIAL, *of_byte, *map("".join, merges)]
    return {piece: index for index, piece in enumerate(pieces)}, merges


def tokenizer_json(folder: Path) -> None:
    tokenizer = tokenizer_files.byte_level_bpe(*_vocabulary_and_merges(), _SPECIAL)
    tokenizer_files.save(tokenizer, LLAMA_SPECIAL_TOKENS | _ADDITIONAL_SPECIAL, folder)


def vocab_and_merges(folder: Path) -> None:
    vocabulary, merges = _vocabulary_and_merges()
    write_json(folder / "vocab.json", vocabulary)
    lines = ["#version: 0.2", *map(" ".join, merges), ""]
    (folder / "merges.txt").write_text("\n".join(lines), encoding="utf-8")
    _write_tokenizer_config(folder, "GPT2Tokenizer", **_ADDITIONAL_SPECIAL)


def tekken(folder: Path) -> None:
    pieces = [*(bytes([byte]) for byte in range(256)), *("".join(m).encode() for m in _MERGES)]
    sizes = {"num_vocab_tokens": len(pieces), "default_vocab_size": _VOCABULARY}
    config = {
        "pattern": _PRE_TOKENIZER_PATTERN,
        "default_num_special_tokens": len(_SPECIAL),
        "version": "v3",
    }
    vocabulary = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(pieces)
    ]
    special = [{"rank": n, "token_str": s, "is_control": True} for n, s in enumerate(_SPECIAL)]
    whole = {"config": config | sizes, "vocab": vocabulary, "special_tokens": special}
    write_json(folder / "tekken.json", whole)


def pieces_json(folder: Path) -> None:
    """Write the SentencePiece vocabulary as `tokenizer.json`."""
    tokenizer_files.write_sentencepiece(folder)


def sentencepiece(folder: Path) -> None:
    """Write the vocabulary of `pieces_json` as SentencePiece's own `tokenizer.model`."""
    from transformers.utils import sentencepiece_model_pb2_new

    model = sentencepiece_model_pb2_new.ModelProto()
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    model.normalizer_spec.name, model.normalizer_spec.remove_extra_whitespaces = "identity", False
    kinds = ["UNKNOWN", "CONTROL", "CONTROL", *["BYTE"] * 256]
    for index, (piece, kind) in enumerate(itertools.zip_longest(tokenizer_files.PIECES, kinds)):
        model.pieces.add(piece=piece, score=0 if kind else -index, type=kind or "NORMAL")
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    _write_tokenizer_config(folder, "LlamaTokenizer", legacy=True)


def _write_tokenizer_config(folder: Path, kind: str, **more: Any) -> None:
    usual = {"add_bos_token": True, "clean_up_tokenization_spaces": False, **LLAMA_SPECIAL_TOKENS}
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": kind, **usual, **more})
