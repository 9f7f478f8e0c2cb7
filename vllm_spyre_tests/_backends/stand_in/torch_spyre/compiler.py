"""The device's compiler runs each graph as Dynamo traced it, and logs what a card would compile.

Tracing takes about a second, and the plugin has it done for each new length. So under
`TORCHDYNAMO_DISABLE=1` nothing is traced, and the log has a graph for each call that no earlier one
was like. Without that variable Dynamo traces every graph, and the log has the same lines.
"""

import functools
import inspect
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from .replay import Recording

_seen: set[Hashable] = set()
_recordings: dict[Hashable, Recording] = {}


def _announce(code: Any) -> None:
    """Write the line that the kit writes for each function that Dynamo compiles."""
    place = f"{code.co_name} of {code.co_filename}:{code.co_firstlineno}"
    os.write(2, f"[vllm-spyre-tests] torch compiled {place}\n".encode())


def _guards(value: Any) -> Hashable:
    """Return what a graph for static shapes assumes of an argument."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_cpu
    if isinstance(value, list | tuple):
        return tuple(map(_guards, value))
    if isinstance(value, dict):
        return _guards(list(value.items()))
    return value if isinstance(value, int | float | str) else type(value).__name__


def _note(function: Any, arguments: Any) -> tuple[Hashable, bool]:
    """Name the graph for this call, and announce it if no earlier call has needed it."""
    graph = function.__code__, _guards(arguments)
    if is_new := graph not in _seen:
        _seen.add(graph)
        _announce(function.__code__)
    return graph, is_new


def _without_tracing(function: Any = None, **options: Any) -> Any:
    """Take the place of `torch.compile`."""
    if function is None:
        return _without_tracing
    if isinstance(module := getattr(function, "__self__", function), torch.nn.Module):

        def count(_: Any, *arguments: Any) -> None:
            _note(module.forward, arguments)

        module.register_forward_pre_hook(count, with_kwargs=True)
    if not inspect.isfunction(function):
        return function

    @functools.wraps(function)
    def compiled(*arguments: Any, **keywords: Any) -> Any:
        constants = [cell.cell_contents for cell in function.__closure__ or ()]
        graph, is_new = _note(function, [constants, arguments, keywords])
        tensors = list(_tensors_in([arguments, [*keywords.values()]]))
        if recording := _recordings.get(graph):
            return recording.repeat(tensors)
        if not (is_new and all(map(_is_plain, tree_leaves([constants, arguments, keywords])))):
            return function(*arguments, **keywords)
        with Recording(tensors) as recording:
            result = function(*arguments, **keywords)
        recording.end(result)
        if recording.is_whole:
            _recordings[graph] = recording
        return result

    return compiled


def _is_plain(value: Any) -> bool:
    """A recording would not notice a change inside any other object."""
    return isinstance(value, torch.Tensor | int | float | str | None)


def _tensors_in(values: Sequence[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def _sparing_the_device(inductor: Callable[..., Any]) -> Callable[..., Any]:
    def compile_graph(self: Any, graph: Any, inputs: Any, **options: Any) -> Any:
        on_cpu = all(getattr(value, "is_cpu", True) for value in tree_leaves(inputs))
        return inductor(self, graph, inputs, **options) if on_cpu else graph.forward

    return compile_graph


def register() -> None:
    if os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        torch.compile = _without_tracing
    wrapper = torch._TorchCompileInductorWrapper
    wrapper.__call__ = _sparing_the_device(wrapper.__call__)
