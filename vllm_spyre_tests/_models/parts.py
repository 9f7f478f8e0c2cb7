"""A decoder's parts, found by its structure, so that any implementation of it has the same."""

import re
from dataclasses import dataclass
from typing import Any, Literal

import torch

_MIXER = re.compile(r"mamba|delta|conv|recurrent|mixer|linearatt|lightning", re.IGNORECASE)


@dataclass(frozen=True)
class ModelPart:
    """The token embedding, a norm beside the layers, or a child of a layer that has weights."""

    module: Any
    layer: int | None
    kind: Literal["embedding", "norm", "attention", "mlp", "mixer"]

    @property
    def signature(self) -> tuple[int | None, bool]:
        """What it shares with its twin in another implementation, whose classes have other names."""
        return self.layer, self.kind == "norm"


def parts_of(model: Any) -> list[ModelPart]:
    """The embedding comes first. Empty unless a module holds both it and a list of layers."""
    trunks = [trunk for trunk in model.modules() if _tables(trunk) and _stacks(trunk)]
    if not trunks:
        return []
    # A vision tower may have a table too, of its few positions.
    trunk = max(trunks, key=lambda trunk: _tables(trunk)[0].num_embeddings)
    layers = enumerate(max(_stacks(trunk), key=len))
    inner = [(part, n) for n, layer in layers for part in layer.children() if has_weights(part)]
    return [
        ModelPart(_tables(trunk)[0], None, "embedding"),
        *(ModelPart(part, n, kind_of(part)) for part, n in inner),
        *(ModelPart(child, None, "norm") for child in trunk.children() if is_a_norm(child)),
    ]


def states_in(values: Any, width: int) -> list[Any]:
    """The hidden states among a call's arguments, or in its result."""
    return [
        value
        for value in (values if isinstance(values, tuple | list) else [values])
        if isinstance(value, torch.Tensor)
        and value.is_floating_point()
        and value.shape[-1:] == (width,)
    ]


def _tables(module: Any) -> list[Any]:
    return [child for child in module.children() if hasattr(child, "num_embeddings")]


def _stacks(module: Any) -> list[Any]:
    return [child for child in module.children() if isinstance(child, torch.nn.ModuleList)]


def has_weights(module: Any) -> bool:
    return next(module.parameters(), None) is not None


def is_a_norm(module: Any) -> bool:
    """vLLM may empty a product's weight once it has packed it, so the sizes alone do not tell."""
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
