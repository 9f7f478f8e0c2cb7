"""A process that writes the layouts which it is given. All hold the same model."""

import base64
import itertools
import json
import shutil
import string
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from vllm_spyre_tests._models import layouts, mistral, tiny, zoo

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
    *zoo.ROLES.values(),
    *("[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]"),
    *("[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
]
"""A tekken tokenizer always has these, so the others have them too."""
_OTHERS = {"additional_special_tokens": _SPECIAL[len(zoo.ROLES) :]}
_MERGES = [*itertools.product(" ", string.ascii_letters), *itertools.product("etaoinsh", "etaoins")]
_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
"""How a byte-level tokenizer splits a text."""
_OWN_CODE = """from transformers import LlamaConfig


class OwnConfig(LlamaConfig):
    def __init__(self, **given):
        super().__init__(**given | {"rms_norm_eps": 0.003})
"""


def _drawn(name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Each value is one that bfloat16 and float16 hold exactly."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    values = np.round(128 * random.normal(float(len(shape) == 1), 0.14, shape)) / 128
    return torch.from_numpy(values.astype("<f4"))


def _tensors(head: bool = False, seed: str = "") -> dict[str, torch.Tensor]:
    shapes: dict[str, tuple[int, ...]] = {"model.embed_tokens": (_VOCABULARY, _WIDTH)}
    shapes["model.norm"] = (_WIDTH,)
    rows = {"k": _KV_WIDTH, "v": _KV_WIDTH, "q": _WIDTH, "o": _WIDTH}
    parts = {f"self_attn.{part}_proj": (count, _WIDTH) for part, count in rows.items()}
    parts |= {"mlp.gate_proj": (_INNER, _WIDTH), "mlp.up_proj": (_INNER, _WIDTH)}
    parts |= {"mlp.down_proj": (_WIDTH, _INNER)}
    for layer in range(2):
        shapes |= {f"model.layers.{layer}.{part}": shape for part, shape in parts.items()}
        for norm in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"model.layers.{layer}.{norm}"] = (_WIDTH,)
    tensors = {f"{name}.weight": _drawn(seed + name, shape) for name, shape in shapes.items()}
    return tensors | (
        {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()} if head else {}
    )


def _save(tensors: dict[str, torch.Tensor], path: Path) -> None:
    save_file(tensors, path, metadata={"format": "pt"})


def _dump(path: Path, content: Any) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2))


def _change(folder: Path, file: str = "config.json", **changes: Any) -> None:
    _dump(folder / file, json.loads((folder / file).read_bytes()) | changes)


def safetensors(folder: Path) -> None:
    _save(_tensors(), folder / "model.safetensors")


def untied(folder: Path) -> None:
    _save(_tensors(head=True), folder / "model.safetensors")


def bfloat16(folder: Path) -> None:
    _save({name: t.bfloat16() for name, t in _tensors().items()}, folder / "model.safetensors")


def pickled(folder: Path) -> None:
    """torch saves a tied head under both its names."""
    tensors = _tensors()
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    torch.save(tensors, folder / "pytorch_model.bin")


def sharded(folder: Path) -> None:
    """A shard ends in mid-layer, as they do."""
    tensors, places = _tensors(), dict[str, str]()
    for number in range(3):
        file = f"model-{number + 1:05}-of-00003.safetensors"
        part = dict(list(tensors.items())[7 * number : 7 * number + 7])
        _save(part, folder / file)
        places |= dict.fromkeys(part, file)
    size = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": size}, "weight_map": places}
    _dump(folder / "model.safetensors.index.json", index)


def consolidated(folder: Path) -> None:
    _save(_in_mistrals_names(), folder / "consolidated.safetensors")


def consolidated_with_a_tower(folder: Path) -> None:
    tower = {f"{own}.weight": tensor for own, _, tensor in _tower()}
    _save(_in_mistrals_names() | tower, folder / "consolidated.safetensors")


def with_a_tower(folder: Path) -> None:
    text = {f"language_model.{name}": tensor for name, tensor in _tensors(head=True).items()}
    tower = {f"{usual}.weight": tensor for _, usual, tensor in _tower()}
    _save(text | tower, folder / "model.safetensors")


def _tower() -> Iterator[tuple[str, str, torch.Tensor]]:
    """Each tensor under Mistral's name and under Hugging Face's. Only warm-up gives it an image."""
    width, patch = _TOWER["hidden_size"], _TOWER["patch_size"]
    inside = {
        ("patch_conv", "patch_conv"): (width, 3, patch, patch),
        ("ln_pre", "ln_pre"): (width,),
    }
    for own, usual in mistral.TENSORS.items():
        if own.startswith(("attention", "f")):
            usual = f"{own.partition('.')[0]}.{usual.partition('.')[2]}".rstrip(".")
            names = f"transformer.layers.0.{own}", f"transformer.layers.0.{usual}"
            inside[names] = (width, width) if "." in own else (width,)
    shapes = {(f"vision_encoder.{a}", f"vision_tower.{b}"): size for (a, b), size in inside.items()}
    for own, usual, size in [
        ("pre_mm_projector_norm", "norm", (width,)),
        ("patch_merger.merging_layer", "patch_merger.merging_layer", (width, 4 * width)),
        ("vision_language_adapter.w_in", "linear_1", (_WIDTH, width)),
        ("vision_language_adapter.w_out", "linear_2", (_WIDTH, _WIDTH)),
    ]:
        shapes[own, f"multi_modal_projector.{usual}"] = size
    for (own, usual), size in shapes.items():
        yield own, usual, _drawn(own, size)


def _in_mistrals_names() -> dict[str, torch.Tensor]:
    usual, tensors = _tensors(head=True), {}
    for start, part in itertools.product(("", "layers.0.", "layers.1."), mistral.TENSORS):
        name = f"{start}{part}.weight"
        if (tensor := usual.get(mistral.name_in_transformers(name) or "")) is not None:
            tensors[name] = tensor.clone()
            if part.endswith(("wq", "wk")):
                tensors[name][mistral.rotary_rows(len(tensor), _HEAD)] = tensor
    return tensors


def llama(folder: Path) -> None:
    _dump(folder / "config.json", _CONFIG)


def says_bfloat16(folder: Path) -> None:
    _change(folder, torch_dtype="bfloat16")


def says_untied(folder: Path) -> None:
    _change(folder, tie_word_embeddings=False)


def says_mistral(folder: Path) -> None:
    _change(folder, architectures=["MistralForCausalLM"], model_type="mistral", sliding_window=None)


def params(folder: Path) -> None:
    own = {key: _CONFIG[usual] for key, usual in mistral.KEYS.items() if usual in _CONFIG}
    _dump(folder / mistral.PARAMS, own | {"tied_embeddings": False})


def mistral3(folder: Path) -> None:
    """With the files of a processor, as Ministral 3 has them."""
    says = {"architectures": ["MistralForCausalLM"], "model_type": "mistral"}
    config = {
        "architectures": ["Mistral3ForConditionalGeneration"],
        "model_type": "mistral3",
        "text_config": _CONFIG | says | {"sliding_window": None, "tie_word_embeddings": False},
        "vision_config": _TOWER | {"model_type": "pixtral", "head_dim": 32, "hidden_act": "silu"},
        "image_token_index": _SPECIAL.index("[IMG]"),
        "tie_word_embeddings": False,
        "torch_dtype": "float32",
    }
    _dump(folder / "config.json", config)
    processor = {"processor_class": "PixtralProcessor", "patch_size": _TOWER["patch_size"]}
    _dump(folder / "processor_config.json", processor | {"spatial_merge_size": 2})
    images = {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 64}}
    _dump(folder / "preprocessor_config.json", processor | images)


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
    _change(folder, mistral.PARAMS, vision_encoder=tower)
    image = {"image_patch_size": 8, "max_image_size": 64, "spatial_merge_size": 2}
    _change(folder, "tekken.json", multimodal=image)


def metas_params(folder: Path) -> None:
    """Meta's file has the name of Mistral's, and other keys."""
    shared = ("dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size", "norm_eps", "rope_theta")
    own = {key: _CONFIG[mistral.KEYS[key]] for key in shared}
    _dump(folder / mistral.PARAMS, own | {"ffn_dim_multiplier": 0.75, "multiple_of": 256})


def metas_params_in_original(folder: Path) -> None:
    metas_params(folder / "original")


def own_code(folder: Path) -> None:
    """Only that code has the right epsilon."""
    (folder / "configuration_own.py").write_text(_OWN_CODE)
    _change(folder, auto_map={"AutoConfig": "configuration_own.OwnConfig"}, rms_norm_eps=0.5)


def later_commit(folder: Path) -> None:
    """`main` has moved on to other weights, so a load that drops the revision is wrong."""
    shutil.copytree(folder, later := folder.with_name(layouts.MAIN))
    _save(_tensors(seed="later"), later / "model.safetensors")
    (folder.parents[1] / "refs").mkdir()
    (folder.parents[1] / "refs" / "main").write_text(layouts.MAIN)


def _spelled() -> tuple[dict[str, int], list[tuple[str, str]]]:
    """The vocabulary and its merges, as byte-level tokenizers write them."""
    of_byte = tiny.byte_spellings()
    merges = [(of_byte[ord(first)], of_byte[ord(second)]) for first, second in _MERGES]
    pieces = [*_SPECIAL, *of_byte, *map("".join, merges)]
    return {piece: index for index, piece in enumerate(pieces)}, merges


def tokenizer_json(folder: Path) -> None:
    tokenizer = Tokenizer(models.BPE(*_spelled()))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tiny.save_tokenizer(tokenizer, zoo.ROLES | _OTHERS, folder)


def vocab_and_merges(folder: Path) -> None:
    vocabulary, merges = _spelled()
    _dump(folder / "vocab.json", vocabulary)
    lines = ["#version: 0.2", *map(" ".join, merges), ""]
    (folder / "merges.txt").write_text("\n".join(lines), encoding="utf-8")
    _describe(folder, "GPT2Tokenizer", **_OTHERS)


def tekken(folder: Path) -> None:
    pieces = [*(bytes([byte]) for byte in range(256)), *("".join(m).encode() for m in _MERGES)]
    sizes = {"num_vocab_tokens": len(pieces), "default_vocab_size": _VOCABULARY}
    config = {"pattern": _WORDS, "default_num_special_tokens": len(_SPECIAL), "version": "v3"}
    vocabulary = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(pieces)
    ]
    special = [{"rank": n, "token_str": s, "is_control": True} for n, s in enumerate(_SPECIAL)]
    whole = {"config": config | sizes, "vocab": vocabulary, "special_tokens": special}
    _dump(folder / "tekken.json", whole)


def pieces_json(folder: Path) -> None:
    zoo.write_sentencepiece(folder)


def sentencepiece(folder: Path) -> None:
    """The pieces of `pieces_json`, in SentencePiece's own file."""
    from transformers.utils import sentencepiece_model_pb2_new

    model = sentencepiece_model_pb2_new.ModelProto()
    model.trainer_spec.model_type, model.trainer_spec.byte_fallback = model.trainer_spec.BPE, True
    model.normalizer_spec.name, model.normalizer_spec.remove_extra_whitespaces = "identity", False
    kinds = ["UNKNOWN", "CONTROL", "CONTROL", *["BYTE"] * 256]
    for index, (piece, kind) in enumerate(itertools.zip_longest(zoo.PIECES, kinds)):
        model.pieces.add(piece=piece, score=0 if kind else -index, type=kind or "NORMAL")
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    _describe(folder, "LlamaTokenizer", legacy=True)


def _describe(folder: Path, kind: str, **more: Any) -> None:
    usual = {"add_bos_token": True, "clean_up_tokenization_spaces": False, **zoo.ROLES}
    _dump(folder / "tokenizer_config.json", {"tokenizer_class": kind, **usual, **more})


def _write(name: str) -> None:
    layout, root = layouts.ALL[name], layouts.root(name)
    draft = root.with_name(f".draft-{root.name}")
    for stale in (draft, root):
        shutil.rmtree(stale, ignore_errors=True)
    (draft / layout.folder).mkdir(parents=True)
    for part in (*layout.weights, *layout.tokenizer, *layout.config):
        globals()[part](draft / layout.folder)
    draft.rename(root)


if __name__ == "__main__":
    _causes = {}
    for _name in sys.argv[1:]:
        try:
            _write(_name)
        except Exception as error:
            _causes[_name] = " ".join(f"{type(error).__name__}: {error}".split())[:400]
    print(json.dumps(_causes))
