"""This module adds weights to a built-in model (`zoo.py`) or a shrunk real one (`miniature.py`).

It runs in the process of `generator.py`. transformers only tells which tensors a checkpoint has.
Each tensor is seeded by its name, so every installation writes the same bytes. The weights are
large enough that a fault in an engine moves the logprobs far.
"""

import functools
import math
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from vllm_spyre_tests._models import contents, folders, weights
from vllm_spyre_tests._models.weights import Normal, Shape, Uniform

MAX_PARAMETERS = 2_000_000_000
_GAIN = 1.6
"""A linear layer's output has this standard deviation when its input has one of 1."""
_FP8_GAIN = 0.9
"""With `_GAIN`, attention is so peaked that FP8's own rounding errs as much as a fault does."""
_LOGITS_STD = 2.0
_FP8_MAX = 448.0
_EMBEDDING = re.compile(r"(embed_tokens|wte|wpe|shared|embed_positions|_embeddings?)\.weight$")
_NORM = re.compile(r"(norm[^.]*|ln_\w+)\.weight$", re.IGNORECASE)
_FINAL_NORM = re.compile(r"(model\.norm|ln_f|(model|decoder)\.final_layer_?norm)\.weight$")
_INTO_RESIDUAL = re.compile(r"(o_proj|down_proj|output_linear|out_proj|w2)\.weight$")
_LINEAR_IN_A_LAYER = re.compile(r"\.layers\.\d+\..*_(proj|linear)\.weight$")


def generate(folder: str) -> None:
    """Add the weights to a folder that already has its `config.json`."""
    folders.ensure(Path(folder), functools.partial(_write, Path(folder)), part="weights")


def refuse_too_large(model_class: Any, config: Any, max_parameters: int) -> None:
    """Raise `ValueError` if the model would have too many parameters. No memory is allocated."""
    with torch.device("meta"):
        count = model_class(config).num_parameters()
    if count > max_parameters:
        raise ValueError(f"shrunk, it still has {count:,} parameters")


def with_published_names(by_name: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Put `vision_model.` back into the names of a vision tower's tensors.

    transformers 5 saves them without it, but published checkpoints have it and the plugins expect it.
    """
    if not config.get("vision_config", {}).get("model_type", "").endswith("_vision_model"):
        return by_name
    tower = re.compile(r"^vision_tower\.(?!vision_model\.)")
    return {tower.sub("vision_tower.vision_model.", name): own for name, own in by_name.items()}


def _write(model: Path, draft: Path) -> None:
    config = contents.config(model)
    shapes = _checkpoint_shapes(model, config, draft)
    tied = not any("lm_head" in name for name in shapes)
    description = {name: _describe(name, shape, config, tied) for name, shape in shapes.items()}
    dtype = getattr(torch, config.get("dtype") or config.get("torch_dtype") or "float32")
    quantization = config.get("quantization_config") or {}
    tensors: dict[str, torch.Tensor] = {}
    for name, array in weights.draw_by_name(description):
        values = torch.from_numpy(array)
        if quantization and _LINEAR_IN_A_LAYER.search(name) and not _is_ignored(name, quantization):
            scheme = next(iter(quantization["config_groups"].values()))
            tensors |= (_in_int8 if scheme["weights"]["type"] == "int" else _in_fp8)(
                name, values, scheme
            )
        else:
            tensors[name] = values.to(dtype)
    weights.save(tensors, draft / weights.FILE)


def _checkpoint_shapes(model: Path, config: dict[str, Any], scratch: Path) -> dict[str, Shape]:
    """Return the shape of each tensor, by its name in a checkpoint.

    The model is saved to find those names, because some versions of transformers rename on saving.
    """
    architecture = "".join(config.get("architectures") or ())
    model_class = getattr(transformers, architecture, None)
    if not model_class:
        raise ValueError(f"transformers {transformers.__version__} has no {architecture!r}")
    settings = transformers.AutoConfig.from_pretrained(model)
    vars(settings).pop("quantization_config", None)
    refuse_too_large(model_class, settings, MAX_PARAMETERS)
    with tempfile.TemporaryDirectory(dir=scratch) as saved:
        with torch.device("meta"):
            blank = model_class(settings).to(torch.bfloat16)
        blank.to_empty(device="cpu").tie_weights()
        blank.save_pretrained(saved)
        return with_published_names(contents.tensor_shapes(Path(saved)), config)


def _describe(name: str, shape: Shape, config: dict[str, Any], tied: bool) -> Normal:
    """Choose a tensor's distribution from its name.

    The weights make up for Granite's multipliers, so attention stays peaked and the logits spread.
    """
    # `text` is the language model's configuration, and is empty for a vision tower.
    text = {} if "vision_tower" in name else config | config.get("text_config", {})
    embedding_std = weights.STD / text.get("embedding_multiplier", 1)
    if _FINAL_NORM.search(name) and text:
        # This norm's scale gives the logits a standard deviation of `_LOGITS_STD`.
        head_gain = embedding_std * math.sqrt(shape[0]) if tied else _GAIN
        return Normal(shape, mean=1, scale=_LOGITS_STD * text.get("logits_scaling", 1) / head_gain)
    if _NORM.search(name):
        return Normal(shape, mean=1)
    if len(shape) < 2:
        return Normal(shape)
    if _EMBEDDING.search(name) and len(shape) == 2:
        return Normal(shape, std=embedding_std)
    gain = _FP8_GAIN if "quantization_config" in config and "lm_head" not in name else _GAIN
    if name.endswith(("q_proj.weight", "k_proj.weight")) and "attention_multiplier" in text:
        head_size = text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"]
        gain /= math.sqrt(text["attention_multiplier"] * math.sqrt(head_size))
    elif _INTO_RESIDUAL.search(name):
        gain /= text.get("residual_multiplier", 1)
    fan_in = shape[-1] if len(shape) == 3 else math.prod(shape[1:])  # experts come stacked
    return Normal(shape, std=gain / math.sqrt(fan_in))


def _in_fp8(name: str, values: torch.Tensor, scheme: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Quantize a weight, and return it with its scales as compressed-tensors stores them.

    The scales differ up to eightfold, so an engine that gives a row the wrong scale is far off.
    """
    by_row = scheme["weights"]["strategy"] == "channel"
    largest = values.abs().amax(1, keepdim=True) if by_row else values.abs().max().view(1)
    description = {f"{name}_scale": Uniform(tuple(largest.shape), low=1, high=8)}
    scale_name, headroom = next(weights.draw_by_name(description))
    scale = (largest * torch.from_numpy(headroom) / _FP8_MAX).bfloat16()
    tensors = {name: (values / scale.float()).to(torch.float8_e4m3fn), scale_name: scale}
    if not (scheme.get("input_activations") or {"dynamic": True})["dynamic"]:
        tensors[name.replace(".weight", ".input_scale")] = torch.tensor([0.25]).bfloat16()
    return tensors


def _in_int8(name: str, values: torch.Tensor, scheme: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Have compressed-tensors quantize a weight, with scales that differ up to twofold."""
    from compressed_tensors.quantization import QuantizationArgs, quantize

    arguments = QuantizationArgs(**scheme["weights"])
    by_row = scheme["weights"]["strategy"] == "channel"
    largest = values.abs().amax(1, keepdim=True) if by_row else values.abs().max().view(1)
    description = {f"{name}_scale": Uniform(tuple(largest.shape), low=1.01, high=2)}
    scale_name, headroom = next(weights.draw_by_name(description))
    scale = (largest * torch.from_numpy(headroom) / torch.iinfo(torch.int8).max).bfloat16()
    levels = quantize(values, scale.float(), None, arguments, dtype=torch.int8)
    return {name: levels, scale_name: scale}


def _is_ignored(name: str, quantization: dict[str, Any]) -> bool:
    module = name.removesuffix(".weight")
    return any(
        re.match(entry[3:], module) if entry.startswith("re:") else entry == module
        for entry in quantization.get("ignore") or ()
    )
