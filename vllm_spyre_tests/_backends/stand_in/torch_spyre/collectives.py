"""The device's collectives, `spyreccl`. gloo moves the numbers between the workers' hosts."""

import functools
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from .memory import DEVICE_TYPE, on_host, round_in_place

_OPERATIONS = ("allreduce_", "allgather_", "broadcast_", "gather_", "send", "recv_")
"""The plugin's source says that the card's library has these, and lacks the others."""
_library = torch.library.Library("c10d", "IMPL")


def _run(op: Any, *arguments: Any) -> Any:
    results = op(*tree_map_only(torch.Tensor, on_host, arguments))
    work = results[-1] if isinstance(results, tuple) else results
    if work is not None:
        dist.Work.unbox(work).wait()
    for tensor in tree_leaves(arguments[0]):
        if tensor.dtype is torch.float16:
            round_in_place(on_host(tensor))
    return (arguments[0], work) if isinstance(results, tuple) else work


def register() -> None:
    dist.Backend.register_backend("spyreccl", dist.ProcessGroupGloo, devices=[DEVICE_TYPE])
    for name in _OPERATIONS:
        op = getattr(torch.ops.c10d, name).default
        with warnings.catch_warnings(action="ignore"):  # torch's own kernel is replaced
            _library.impl(name, functools.partial(_run, op), "PrivateUse1")
