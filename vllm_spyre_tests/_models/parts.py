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
    for trunk in model.modules():
        children = list(trunk.children())
        tables = [child for child in children if hasattr(child, "num_embeddings")]
        stacks = [child for child in children if isinstance(child, torch.nn.ModuleList)]
        if tables and stacks:
            layers = enumerate(max(stacks, key=len))
            inner = [(part, n) for n, layer in layers for part in layer.children()]
            return [
                ModelPart(tables[0], None, "embedding"),
                *(ModelPart(part, n, _kind(part)) for part, n in inner if _has_weights(part)),
                *(ModelPart(child, None, "norm") for child in children if _is_a_norm(child)),
            ]
    return []


def states_in(values: Any, width: int) -> list[Any]:
    """The hidden states among a call's arguments, or in its result."""
    return [
        value
        for value in (values if isinstance(values, tuple | list) else [values])
        if isinstance(value, torch.Tensor)
        and value.is_floating_point()
        and value.shape[-1:] == (width,)
    ]


def _has_weights(module: Any) -> bool:
    return next(module.parameters(), None) is not None


def _is_a_norm(module: Any) -> bool:
    return _has_weights(module) and all(weight.dim() == 1 for weight in module.parameters())


def _kind(module: Any) -> Literal["norm", "attention", "mlp", "mixer"]:
    name = type(module).__name__
    if _is_a_norm(module):
        return "norm"
    if _MIXER.search(name):
        return "mixer"
    return "attention" if "attention" in name.lower() else "mlp"
