"""Round what a graph computes to the 9 fraction bits of DLFloat16, a Spyre card's format."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

_FRACTION_BITS = 9
_LAYOUTS = {torch.float16: (torch.int16, 10), torch.float32: (torch.int32, 23)}
"""This maps each format to the integer type of its width, and to its fraction bits."""
_IN_PLACE = (operator.iadd, operator.isub, operator.imul, operator.itruediv)


def round_in_place(tensor: Any) -> None:
    """Round to nearest, ties to even.

    NaN stays, and so does a number that would round to infinity.
    """
    integer, fraction_bits = _LAYOUTS[tensor.dtype]
    dropped = fraction_bits - _FRACTION_BITS
    step = 1 << dropped
    overflows_above = torch.finfo(tensor.dtype).max * (1 - 2.0 ** -(_FRACTION_BITS + 1))
    # Nearly every tensor is within range, and is then rounded with no copy.
    ends = tensor.aminmax() if tensor.numel() else ()
    before = None if all(abs(float(end)) <= overflows_above for end in ends) else tensor.clone()
    bits = tensor.view(integer)
    # Add just under half a step, or exactly half if the last kept bit is odd, and then truncate.
    bits += (bits >> dropped).bitwise_and_(1).add_(step // 2 - 1)
    bits &= -step
    if before is not None:
        torch.where(before.abs() <= overflows_above, tensor, before, out=tensor)


def round_each_operation(module: Any) -> Callable[..., Any]:
    """Return the forward function of a dynamo graph, with each operation's result rounded.

    Rounding is done in place, so views and mutations keep working.
    """
    graph = module.graph
    for node in list(graph.nodes):
        if "paged_attn_compute" in str(node.target):
            _give_caches_the_querys_type(node)
        if _computes(node):
            with graph.inserting_after(node):
                graph.call_function(_round_result, (node,))
    module.recompile()
    forward: Callable[..., Any] = module.forward
    return forward


def _give_caches_the_querys_type(attention: Any) -> None:
    """vllm-spyre pairs float32 weights with a float16 cache, which the CPU's attention refuses."""
    query, *caches = attention.args[:3]
    with attention.graph.inserting_before(attention):
        for position, cache in enumerate(caches, start=1):
            attention.update_arg(position, attention.graph.call_method("type_as", (cache, query)))


def _round_result(result: Any) -> None:
    for tensor in _floats(result):
        round_in_place(tensor)


def _computes(node: Any) -> bool:
    """Say whether the node makes new numbers, and is not an input or a view of earlier ones."""
    results = _example(node)
    if not (node.op.startswith("call_") and results):
        return False
    name = str(node.target)
    if "paged_attn_store" in name:  # it returns the whole cache, to which it only copied
        return False
    if "c10d_functional" in name:  # a collective is still writing until it has been waited for
        return "wait_tensor" in name
    if node.target in _IN_PLACE or (name.endswith("_") and not name.endswith("__")):
        return True  # an in-place operation, such as `add_`
    inputs = [tensor for source in node.all_input_nodes for tensor in _example(source)]
    return not any(a.untyped_storage() is b.untyped_storage() for a in results for b in inputs)


def _example(node: Any) -> list[Any]:
    """Return the floating-point tensors that the node gave while it was traced."""
    return _floats(node.meta.get("example_value"))


def _floats(value: Any) -> list[Any]:
    values = value if isinstance(value, tuple | list) else [value]
    tensors = (v for v in values if isinstance(v, torch.Tensor) and v.dtype in _LAYOUTS)
    # torchao's quantised tensors hold FP8 but report a wider dtype, so they are left out.
    return [tensor for tensor in tensors if not is_traceable_wrapper_subclass(tensor)]
