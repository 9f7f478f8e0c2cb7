"""Hooks that scale the output of any module of a model. The modules are found by its structure.

Each scale factor is named by a `Direction`: the way that the logits move as that factor changes. A
stack is a list of layers, and a part is a child of a layer, such as its attention.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from vllm_spyre_tests._models.parts import has_weights, is_a_norm, kind_of
from vllm_spyre_tests._records.directions import Direction
from vllm_spyre_tests._records.locations import Part


@dataclass(frozen=True, eq=False)
class Scale:
    """One factor on a module's output, or one for each head on the input of attention's output
    projection.
    """

    module: Any
    directions: tuple[Direction, ...]

    @property
    def is_by_head(self) -> bool:
        return self.directions[0].head is not None


@contextlib.contextmanager
def scaled(amounts: Mapping[Scale, torch.Tensor]) -> Iterator[None]:
    """Scale each module by one plus its amount, which has a number for each direction."""

    def before(amount: torch.Tensor, _: Any, given: Any) -> Any:
        by_head = given[0].unflatten(-1, (len(amount), -1)) * (1 + amount[:, None])
        return by_head.flatten(-2), *given[1:]

    def after(amount: torch.Tensor, module: Any, given: Any, result: Any) -> Any:
        if isinstance(result, tuple):
            return after(amount, module, given, result[0]), *result[1:]
        return result * (1 + amount[0]) if _is_a_float(result) else result

    with contextlib.ExitStack() as hooks:
        for scale, amount in amounts.items():
            if scale.is_by_head:
                hook = scale.module.register_forward_pre_hook(functools.partial(before, amount))
            else:
                hook = scale.module.register_forward_hook(functools.partial(after, amount))
            hooks.enter_context(hook)
        yield


def scales_of(model: Any, heads: int, run: Callable[[], object]) -> list[Scale]:
    """Return the model's scales, in the order in which the modules finish. `run` is a forward pass,
    which shows that order.
    """
    modules = {path: module for path, module in model.named_modules() if has_weights(module)}
    calls = _input_widths(modules, run)  # the input width of each module that ran
    order = {path: number for number, path in enumerate(calls)}
    lists = [path for path, module in modules.items() if isinstance(module, torch.nn.ModuleList)]
    stacks = [path for path in lists if not any(_is_inside(path, outer) for outer in lists)]
    called = [stack for path in calls for stack in stacks if _is_inside(path, stack)]
    scales = []
    for path in sorted(modules, key=lambda path: order.get(path, -1)):
        module, stack = modules[path], next((s for s in stacks if _is_inside(path, s)), "")
        is_a_leaf = not any(map(has_weights, module.children()))
        if not stack:
            if is_a_leaf:
                direction = _outside_the_layers(path, module, order, called[-1:])
                scales.append(Scale(module, (direction,)))
            continue
        layer, *inner = path.removeprefix(f"{stack}.").split(".")
        part_path = ".".join([stack, layer, *inner[:1]])
        matmuls = [
            inner_path
            for inner_path in calls
            if _is_inside(inner_path, part_path) and _has_a_weight_matrix(modules[inner_path])
        ]
        # Inside a layer, scale each leaf, and each whole part that does not end in a norm.
        has_a_norm_last = len(inner) == 1 and _ends_in_a_norm(path, calls, modules)
        if not inner or not (is_a_leaf or len(inner) == 1) or has_a_norm_last:
            continue
        part: Part = kind_of(modules[part_path])
        is_norm_after_the_part = (
            len(inner) > 1 and is_a_norm(module) and _ends_in_a_norm(part_path, calls, modules)
        )
        direction = Direction(
            module=path,
            part="norm" if is_norm_after_the_part else part,
            layer=int(layer),
            is_whole_part=len(inner) == 1 and not is_a_leaf,
            tower="" if [stack] == called[-1:] else stack,
        )
        if (
            part == "attention"
            and [path] == matmuls[-1:]  # the output projection
            and heads > 1
            and not calls[path] % heads
        ):
            by_head = tuple(direction.but(head=head) for head in range(heads))
            scales.append(Scale(module, by_head))
        scales.append(Scale(module, (direction,)))
    return scales


def _input_widths(modules: Mapping[str, Any], run: Callable[[], object]) -> dict[str, int]:
    """Return the width of each module's input, in the order in which the modules first finish."""
    widths: dict[str, int] = {}

    def note(path: str, _: Any, given: Any, result: Any) -> None:
        widths.setdefault(path, given[0].shape[-1] if given and _is_a_float(given[0]) else 1)

    with contextlib.ExitStack() as hooks:
        for path, module in modules.items():
            hooks.enter_context(module.register_forward_hook(functools.partial(note, path)))
        run()
    return widths


def _outside_the_layers(
    path: str, module: Any, order: Mapping[str, int], last_stack: list[str]
) -> Direction:
    """Return the direction of a module that is in no layer. What runs before the last list of
    layers is an embedding, and what runs after it is a norm or a head.
    """
    layers = [
        order[inner_path]
        for inner_path in order
        if last_stack and _is_inside(inner_path, last_stack[0])
    ]
    if path not in order:  # The module runs only for images.
        return Direction(module=path, part="embedding", tower=path)
    if order[path] < min(layers, default=0):
        return Direction(module=path, part="embedding")
    return Direction(module=path, part="norm" if is_a_norm(module) else "head")


def _ends_in_a_norm(path: str, calls: Mapping[str, int], modules: Mapping[str, Any]) -> bool:
    """Say whether a part ends in a norm, as in BERT, where it also holds the residual sum."""
    leaves = [
        inner_path
        for inner_path in calls
        if _is_inside(inner_path, path) and not [*modules[inner_path].children()]
    ]
    return bool(leaves) and is_a_norm(modules[leaves[-1]])


def _is_inside(path: str, outer: str) -> bool:
    return path.startswith(f"{outer}.")


def _has_a_weight_matrix(module: Any) -> bool:
    return any(weight.dim() == 2 for weight in module.parameters(recurse=False))


def _is_a_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.dim() > 0
