"""The device `spyre`, made with torch's support for backends in Python.

One function serves all of torch's operations. It runs the CPU's kernel on the host's numbers, and
rounds what that kernel wrote. As on any accelerator, an operation fails if it is given tensors on
two devices.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from .memory import CPU_KERNEL, DEVICE_TYPE, host_dtype, on_device, on_host, round_in_place

_KEY = "PrivateUse1"
_DEVICE_COUNT = 8
_CPU = torch.device("cpu")
_TAKE_CPU_TENSORS = ("copy_", "index", "index_put", "index_put_", "_index_put_impl_")
"""torch lets these operations mix devices: they copy, or they take their indices from the CPU."""
_FUSED = ("linear", "matmul")
"""torch would make several calls of each of these, with one product among them."""
_EXACT = (
    *("clone", "cat", "stack", "index", "index_select", "index_copy_", "embedding"),
    *("amax", "maximum", "neg", "zero_"),
)
"""These operations make no new numbers, so the time to round their results is saved."""
_EXPLICIT = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_library = torch.library.Library("aten", "IMPL")


def _is_a_view(op: Any) -> bool:
    name = op.overloadpacket.__name__
    return bool(op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view")


def makes_new_numbers(op: Any) -> bool:
    return not (_is_a_view(op) or op.overloadpacket.__name__ in _EXACT)


class Operation:
    """The kernel of one of torch's operations on the device."""

    def __init__(self, op: Any) -> None:
        self._op, self._rounds = op, makes_new_numbers(op)
        self._dtypes: dict[tuple[object, ...], list[torch.dtype]] = {}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        kinds: list[object] = []
        on_hosts = [self._to_host(value, kinds) for value in arguments]
        options = {name: self._to_host(value, kinds) for name, value in keywords.items()}
        if (dtypes := self._dtypes.get(key := tuple(kinds))) is None:
            dtypes = self._dtypes[key] = self._dtypes_on_cpu(arguments, keywords)
        results = self._op(*on_hosts, **options)
        if self._written:
            named = dict(zip(self._parameters, arguments, strict=False)) | keywords
            hosts = dict(zip(self._parameters, on_hosts, strict=False)) | options
            written = [self._write_back(named[name], hosts[name]) for name in self._written]
            if results is not None and self._op._schema.returns[0].alias_info:
                return written[0] if len(written) == 1 else tuple(written)
        if isinstance(results, torch.Tensor):
            return self._result(results, dtypes[0])
        if isinstance(results, tuple | list):
            each = iter(dtypes)
            return tree_map_only(
                torch.Tensor, lambda one: self._result(one, next(each, dtypes[0])), results
            )
        return results

    @functools.cached_property
    def _parameters(self) -> list[str]:
        return [parameter.name for parameter in self._op._schema.arguments]

    @functools.cached_property
    def _written(self) -> list[str]:
        return [
            p.name for p in self._op._schema.arguments if p.alias_info and p.alias_info.is_write
        ]

    def _to_host(self, value: Any, kinds: list[object]) -> Any:
        """Return an argument for the CPU's kernel. `kinds` gets what the result's dtype depends on."""
        if isinstance(value, torch.Tensor):
            kinds += value.dtype, value.ndim > 0
            if not value.is_cpu:
                return on_host(value)
            if value.ndim and self._op.overloadpacket.__name__ not in _TAKE_CPU_TENSORS:
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {self._op} "
                    f"got tensors on {DEVICE_TYPE} and on cpu"
                )
            return value.to(host_dtype(value.dtype))
        if isinstance(value, list | tuple):
            return [self._to_host(part, kinds) for part in value]
        if isinstance(value, torch.dtype):
            kinds.append(value)
            return host_dtype(value)
        kinds.append(type(value))
        return _CPU if isinstance(value, torch.device) else value

    def _dtypes_on_cpu(self, arguments: Any, keywords: Any) -> list[torch.dtype]:
        """Run the operation on copies in the true dtypes, to learn those of its results.

        This also raises torch's error for dtypes that do not go together.
        """

        def copy(value: Any) -> Any:
            if isinstance(value, torch.device):
                return _CPU
            return (value if value.is_cpu else on_host(value)).to(value.dtype, copy=True)

        arguments, keywords = tree_map_only(
            (torch.Tensor, torch.device), copy, (arguments, keywords)
        )
        results = tree_leaves(self._op(*arguments, **keywords))
        return [result.dtype for result in results if isinstance(result, torch.Tensor)]

    def _write_back(self, tensor: Any, numbers: Any) -> Any:
        if isinstance(tensor, list | tuple):
            return [*map(self._write_back, tensor, numbers)]
        if tensor is None or tensor.is_cpu:
            return tensor if tensor is None else tensor.copy_(numbers)
        if tensor.dtype is torch.float16 and self._rounds:
            round_in_place(numbers)
        if tensor.shape != numbers.shape:  # the kernel has resized its `out`
            tensor.data = on_device(numbers, tensor.dtype)
        return tensor

    def _result(self, numbers: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if dtype is torch.float16 and self._rounds:
            round_in_place(numbers)
        return on_device(numbers, dtype)


def _allocate(
    op: Any, *sizes: Any, dtype: torch.dtype | None = None, **options: Any
) -> torch.Tensor:
    """Allocate a tensor. A card's memory holds old data, so this one's floats begin as NaN."""
    dtype = dtype or torch.get_default_dtype()
    numbers = op(*sizes, **options | {"dtype": host_dtype(dtype), "device": _CPU})
    return on_device(numbers.fill_(torch.nan if dtype.is_floating_point else 0), dtype)


def _has(name: str, *keys: str) -> bool:
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key) for key in keys)


def _kernel_for(name: str) -> Callable[..., Any] | None:
    """Return the device's kernel, or None where torch's own makes calls of other operations."""
    packet, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, packet), overload or "default")
    if name in ("empty.memory_format", "empty_strided"):
        return functools.partial(_allocate, op)
    if _is_a_view(op):
        return functools.partial(op.redispatch, CPU_KERNEL) if _has(name, "CPU") else None
    if any(parameter.name == "device" for parameter in op._schema.arguments):
        return None  # It allocates its result, and then fills it or copies to it.
    return Operation(op) if _has(name, "CPU", *_EXPLICIT) or name in _FUSED else None


def _ignoring_layouts(to: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(to)
    def moved(*arguments: Any, device_layout: object = None, **keywords: Any) -> torch.Tensor:
        return to(*arguments, **keywords)

    return moved


def register() -> None:
    module = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: _DEVICE_COUNT,
        current_device=lambda: 0,
        set_device=lambda device: None,
        synchronize=lambda device=None: None,
        manual_seed_all=lambda seed: None,
    )
    _setup_privateuseone_for_python_backend(DEVICE_TYPE, module)
    for name, kernel in _KERNELS.items():
        _library.impl(name, kernel, _KEY)
    torch.Tensor.to = _ignoring_layouts(torch.Tensor.to)


_NAMES = (n[6:] for n in torch._C._dispatch_get_all_op_names() if n.startswith("aten::"))
_KERNELS = {name: kernel for name in _NAMES if (kernel := _kernel_for(name))}
