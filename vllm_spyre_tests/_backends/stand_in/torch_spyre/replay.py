"""Records the operations of a compiled function once, and then repeats them on the host.

A card also runs a graph that was traced for given shapes. Here that saves the making of a device
tensor for each intermediate result, which takes longer than the arithmetic of a small model.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .device import makes_new_numbers
from .memory import on_device, on_host, round_in_place


class _Step(NamedTuple):
    """One operation. `slots` has the positions of its tensors, and where each one's value is kept."""

    op: Callable[..., Any]
    arguments: list[Any]
    slots: list[tuple[int, int]]
    keywords: dict[str, Any]
    rounds: bool


class Recording(TorchDispatchMode):  # type: ignore[misc]
    """The operations of one call. `is_whole` says whether they are all that the call did."""

    def __init__(self, inputs: list[torch.Tensor]) -> None:
        super().__init__()
        self._values, self._steps = list(inputs), list[_Step]()
        self._inputs = len(inputs)
        self.is_whole = len({*map(id, inputs)}) == len(inputs) and not any(t.is_cpu for t in inputs)

    def __torch_dispatch__(self, op: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = op(*arguments, **(keywords := keywords or {}))
        known = {id(tensor): slot for slot, tensor in enumerate(self._values)}
        slots = [(n, known[id(value)]) for n, value in enumerate(arguments) if id(value) in known]
        others = [None if id(value) in known else value for value in arguments]
        # Anything else would need the device: a move, a cast, a new tensor, or a look at a value.
        self.is_whole &= (
            _is_a_half_or_an_integer(result)
            and not any(
                isinstance(value, torch.Tensor | torch.dtype | torch.device)
                for value in tree_leaves((others, keywords))
            )
            and bool(slots)
        )
        if self.is_whole:
            rounds = result.dtype is torch.float16 and makes_new_numbers(op)
            self._steps.append(_Step(op, others, slots, keywords, rounds))
            self._values.append(result)
        return result

    def end(self, result: Any) -> None:
        """Note the call's result, which must be None or a tensor that is no view of an input."""
        slots = [slot for slot, tensor in enumerate(self._values) if tensor is result]
        inputs = {tensor.untyped_storage().data_ptr() for tensor in self._values[: self._inputs]}
        self._result = (slots[-1], result.dtype) if slots else None
        is_new = slots and result.untyped_storage().data_ptr() not in inputs
        self.is_whole &= bool(result is None or is_new)
        self._values.clear()

    def repeat(self, inputs: list[torch.Tensor]) -> torch.Tensor | None:
        values = list(map(on_host, inputs))
        for op, arguments, slots, keywords, rounds in self._steps:
            given = arguments.copy()
            for position, slot in slots:
                given[position] = values[slot]
            values.append(result := op(*given, **keywords))
            if rounds:
                round_in_place(result)
        return self._result and on_device(values[self._result[0]], self._result[1])


def _is_a_half_or_an_integer(result: Any) -> bool:
    if not isinstance(result, torch.Tensor) or result.is_cpu:
        return False
    return result.dtype is torch.float16 or not result.dtype.is_floating_point
