"""This module rounds a model's projections to 4 bits, and packs them as GPTQ's checkpoints do."""

from typing import Any

import torch

_GROUP, _ZERO, _PER_WORD = 64, 8, 8
CONFIG = {
    "torch_dtype": "float16",
    "quantization_config": {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": _GROUP,
        "sym": True,
        "desc_act": False,
    },
}


def rounded(tensors: dict[str, Any]) -> dict[str, Any]:
    """Return the values that the packed model has, in float32."""
    result = dict(tensors)
    for name in filter(_is_a_projection, tensors):
        levels, scales = _quantised(tensors[name])
        result[name] = ((levels - _ZERO) * scales.repeat_interleave(_GROUP, 0)).T.contiguous()
    return result


def packed(tensors: dict[str, Any]) -> dict[str, Any]:
    result = {name: tensor.half() for name, tensor in tensors.items() if not _is_a_projection(name)}
    for name in filter(_is_a_projection, tensors):
        levels, scales = _quantised(tensors[name])
        parts = {
            "qweight": _in_words(levels),
            "scales": scales.half(),
            "qzeros": _in_words(torch.full_like(scales.T, _ZERO - 1)).T,  # GPTQ stores one less.
            "g_idx": torch.arange(len(levels), dtype=torch.int32) // _GROUP,
        }
        result |= {name.replace("weight", key): part.contiguous() for key, part in parts.items()}
    return result


def _is_a_projection(name: str) -> bool:
    return name.endswith("_proj.weight")


def _quantised(weight: Any) -> tuple[Any, Any]:
    """Return the levels, with a row for each input, and a scale for each group of inputs.

    A scale is a multiple of 2 ** -8, so that every value is exact in 16 bits.
    """
    groups = weight.T.unflatten(0, (-1, _GROUP))
    scales = (groups.abs().amax(1) / (_ZERO - 1) * 2**8).ceil() / 2**8
    return (groups / scales[:, None]).round().flatten(0, 1) + _ZERO, scales


def _in_words(levels: Any) -> Any:
    """Pack each eight rows into one of 32-bit words, with the first in the lowest bits."""
    shifts = 4 * torch.arange(_PER_WORD)[:, None]
    return (levels.long().unflatten(0, (-1, _PER_WORD)) << shifts).sum(1).to(torch.int32)
