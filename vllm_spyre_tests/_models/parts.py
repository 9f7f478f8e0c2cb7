"""This module finds a decoder's parts by its structure, so vLLM and transformers give the same list."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import torch

_MIXER = re.compile(r"mamba|delta|conv|recurrent|mixer|linearatt|lightning", re.IGNORECASE)
"""A mixer is a module that mixes tokens in place of ordinary attention."""


@dataclass(frozen=True)
class ModelPart:
    """A part is the token embedding, a norm outside the layers, or a layer's child that has weights."""

    module: Any
    layer: int | None
    kind: Literal["embedding", "norm", "attention", "mlp", "mixer"]

    @property
    def signature(self) -> tuple[int | None, bool]:
        """Return the key that matches vLLM's part with transformers'.

        Of the kinds it uses only "norm", which does not depend on the name of a class.
        """
        return self.layer, self.kind == "norm"


def parts_of(model: Any) -> list[ModelPart]:
    """Return the model's parts, with the embedding first.

    The list is empty unless one module, the trunk, holds both an embedding and a list of layers.
    """
    trunks = [trunk for trunk in model.modules() if _embeddings(trunk) and _layer_lists(trunk)]
    if not trunks:
        return []
    # A vision tower may have an embedding too, for its few positions.
    trunk = max(trunks, key=lambda trunk: _embeddings(trunk)[0].num_embeddings)
    layers = enumerate(max(_layer_lists(trunk), key=len))
    inner = [(part, n) for n, layer in layers for part in layer.children() if has_weights(part)]
    return [
        ModelPart(_embeddings(trunk)[0], None, "embedding"),
        *(ModelPart(part, n, kind_of(part)) for part, n in inner),
        *(ModelPart(child, None, "norm") for child in trunk.children() if is_a_norm(child)),
    ]


def states_in(values: Any, width: int) -> list[Any]:
    """Return the hidden states among a call's arguments, or in its result. `width` is
    `hidden_size`.
    """
    return [
        value
        for value in (values if isinstance(values, tuple | list) else [values])
        if isinstance(value, torch.Tensor)
        and value.is_floating_point()
        and value.shape[-1:] == (width,)
    ]


def _embeddings(module: Any) -> list[Any]:
    return [child for child in module.children() if hasattr(child, "num_embeddings")]


def _layer_lists(module: Any) -> list[Any]:
    return [child for child in module.children() if isinstance(child, torch.nn.ModuleList)]


def has_weights(module: Any) -> bool:
    return next(module.parameters(), None) is not None


def is_a_norm(module: Any) -> bool:
    """Return whether the module is a norm: a leaf whose weights are all vectors.

    Size alone does not tell, because vLLM may empty a linear layer's weight after packing it.
    """
    weights = list(module.parameters(recurse=False))
    is_leaf = not any(map(has_weights, module.children()))
    return bool(weights) and is_leaf and all(weight.dim() == 1 for weight in weights)


def kind_of(module: Any) -> Literal["norm", "attention", "mlp", "mixer"]:
    name = type(module).__name__
    if is_a_norm(module):
        return "norm"
    if _MIXER.search(name):
        return "mixer"
    return "attention" if "attention" in name.lower() else "mlp"
