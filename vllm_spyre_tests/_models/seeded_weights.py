"""A process that fills folders with weights which make faults loud.

transformers says only which tensors a checkpoint has. Each is drawn by numpy from a seed that its
name gives, so every stack writes the same bytes.
"""

import json
import math
import re
import sys
import tempfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import save_file

from vllm_spyre_tests._models import contents

_MOST_PARAMETERS = 600_000_000
_SMALL, _GAIN, _LOGITS = 0.14, 1.6, 2.0
"""The spread of embeddings and biases, of a layer's output for a unit input, and of the logits."""
_FP8_GAIN = 0.9
"""At the usual gain, sharp attention makes FP8's own rounding as loud as a fault."""
_FP8_LARGEST = 448.0
_TABLE = re.compile(r"(embed_tokens|wte|wpe|shared|embed_positions|_embeddings?)\.weight$")
_NORM = re.compile(r"(norm[^.]*|ln_\w+)\.weight$", re.IGNORECASE)
_LAST_NORM = re.compile(r"(model\.norm|ln_f|(model|decoder)\.final_layer_?norm)\.weight$")
_INTO_RESIDUAL = re.compile(r"(o_proj|down_proj|output_linear|out_proj|w2)\.weight$")
_IN_A_LAYER = re.compile(r"\.layers\.\d+\..*_(proj|linear)\.weight$")


def _shapes(folder: Path, config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """By their names in a checkpoint, which are not those of the modules in every version."""
    architecture = "".join(config.get("architectures") or ())
    model_class = getattr(transformers, architecture, None)
    if not model_class:
        raise ValueError(f"transformers {transformers.__version__} has no {architecture!r}")
    settings = transformers.AutoConfig.from_pretrained(folder)
    vars(settings).pop("quantization_config", None)
    with torch.device("meta"):
        count = model_class(settings).num_parameters()
    if count > _MOST_PARAMETERS:
        raise ValueError(f"shrunk, it still has {count:,} parameters")
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".draft-") as draft:
        model_class(settings).to(torch.bfloat16).save_pretrained(draft)
        saved = safe_open(Path(draft) / "model.safetensors", framework="pt")
        shapes = {name: tuple(saved.get_slice(name).get_shape()) for name in saved.keys()}  # noqa: SIM118
    return as_published(shapes, config)


def as_published(by_name: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 has dropped a level that published checkpoints, and so the plugins, have."""
    if not config.get("vision_config", {}).get("model_type", "").endswith("_vision_model"):
        return by_name
    tower = re.compile(r"^vision_tower\.(?!vision_model\.)")
    return {tower.sub("vision_tower.vision_model.", name): own for name, own in by_name.items()}


def _drawn(name: str, shape: tuple[int, ...], config: dict[str, Any], tied: bool) -> Any:
    """The model's multipliers are offset, so that attention is sharp and the logits are wide."""
    text = {} if "vision_tower" in name else config | config.get("text_config", {})
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    table = _SMALL / text.get("embedding_multiplier", 1)
    if _LAST_NORM.search(name) and text:
        head = table * math.sqrt(shape[0]) if tied else _GAIN
        return (1 + _SMALL * values) * (_LOGITS * text.get("logits_scaling", 1) / head)
    if _NORM.search(name):
        return 1 + _SMALL * values
    if len(shape) < 2:
        return _SMALL * values
    if _TABLE.search(name) and len(shape) == 2:
        return table * values
    gain = _FP8_GAIN if "quantization_config" in config and "lm_head" not in name else _GAIN
    if name.endswith(("q_proj.weight", "k_proj.weight")) and "attention_multiplier" in text:
        size = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
        gain /= math.sqrt(text["attention_multiplier"] * math.sqrt(size))
    elif _INTO_RESIDUAL.search(name):
        gain /= text.get("residual_multiplier", 1)
    inputs = shape[-1] if len(shape) == 3 else math.prod(shape[1:])  # experts come stacked
    return values * (gain / math.sqrt(inputs))


def _in_fp8(name: str, values: torch.Tensor, scheme: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Scales differ up to eightfold, so that a row with another's is far off."""
    random = np.random.RandomState(zlib.crc32(f"{name}_scale".encode()))
    by_row = scheme["weights"]["strategy"] == "channel"
    largest = values.abs().amax(1, keepdim=True) if by_row else values.abs().max().view(1)
    headroom = torch.from_numpy(random.uniform(1, 8, tuple(largest.shape))).float()
    scale = (largest * headroom / _FP8_LARGEST).bfloat16()
    tensors = {name: (values / scale.float()).to(torch.float8_e4m3fn), f"{name}_scale": scale}
    if not (scheme.get("input_activations") or {"dynamic": True})["dynamic"]:
        tensors[name.replace(".weight", ".input_scale")] = torch.tensor([0.25]).bfloat16()
    return tensors


def _write(folder: Path) -> None:
    config = contents.config(folder)
    shapes = _shapes(folder, config)
    tied = not any("lm_head" in name for name in shapes)
    dtype = getattr(torch, config.get("dtype") or config.get("torch_dtype") or "float32")
    quantization = config.get("quantization_config") or {}
    tensors: dict[str, torch.Tensor] = {}
    for name, shape in shapes.items():
        values = torch.from_numpy(np.asarray(_drawn(name, shape, config, tied), np.float32))
        if quantization and _IN_A_LAYER.search(name) and not _is_ignored(name, quantization):
            tensors |= _in_fp8(name, values, next(iter(quantization["config_groups"].values())))
        else:
            tensors[name] = values.to(dtype)
    save_file(tensors, folder / ".weights.draft", metadata={"format": "pt"})
    (folder / ".weights.draft").replace(folder / "model.safetensors")


def _is_ignored(name: str, quantization: dict[str, Any]) -> bool:
    module = name.removesuffix(".weight")
    return any(
        re.match(entry[3:], module) if entry.startswith("re:") else entry == module
        for entry in quantization.get("ignore") or ()
    )


if __name__ == "__main__":
    _causes = {}
    for _folder in sys.argv[1:]:
        try:
            _write(Path(_folder))
        except Exception as error:
            _causes[_folder] = " ".join(f"{type(error).__name__}: {error}".split())[:400]
    print(json.dumps(_causes))
