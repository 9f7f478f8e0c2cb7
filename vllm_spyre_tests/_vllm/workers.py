"""Read how an offline engine's workers split the model, and their memory, by `collective_rpc`."""

import ctypes
import gc
import os
import sys
from collections import Counter
from typing import Any

import psutil

from vllm_spyre_tests._records.transcripts import Round

_TEST_ALLOCATION_BYTES = 2**20
"""An allocation of this size tests whether glibc's count of the heap follows this process."""


def layout(llm: Any) -> dict[str, Any]:
    """Return how the model is really spread over the workers, as fields of `EngineFacts`."""
    parts, experts = zip(*llm.collective_rpc(_worker_layout), strict=True)
    return {"pipeline_parallel": len(set(parts)), "expert_parallel": all(experts)}


def memory(llm: Any) -> Round:
    """Sum each gauge, such as "host memory" or "open files", over the engine's processes.

    The `Round` is one measurement, and its `given` has the limits that the configuration sets.
    """
    processes = {os.getpid(): (_process_gauges(), {}), **dict(llm.collective_rpc(_worker_gauges))}
    held, allowed = Counter[str](), Counter[str]()
    for gauges, limits in processes.values():
        held.update(gauges)
        allowed.update(limits)
    return Round(memory=held, given=allowed)


def _worker_layout(worker: Any) -> tuple[frozenset[str], bool]:
    """Return the names of the worker's parameters, and whether it uses expert parallelism."""
    model = worker.model_runner.model
    names = frozenset(name for name, _ in model.named_parameters())
    return names, any(getattr(module, "use_ep", False) for module in model.modules())


def _worker_gauges(worker: Any) -> tuple[int, tuple[dict[str, int], dict[str, int]]]:
    """Return the worker's pid, its gauges, and the limits that its configuration sets."""
    import torch

    gauges, limits = _process_gauges(), {}
    runner, config = worker.model_runner, worker.vllm_config.cache_config
    gauges["weights"] = _size_of(list(runner.model.parameters()))
    if cache := _size_of(getattr(runner, "kv_caches", ())):
        gauges["KV cache"] = cache
        if getattr(config, "kv_cache_memory_bytes", None) and not config.num_gpu_blocks_override:
            limits["KV cache"] = config.kv_cache_memory_bytes
    device = getattr(torch, getattr(getattr(worker, "device", None), "type", ""), None)
    if device and hasattr(device, "memory_allocated") and hasattr(device, "mem_get_info"):
        free, total = device.mem_get_info()
        gauges |= {"device memory": device.memory_allocated(), "device in use": total - free}
        if "KV cache" not in limits:
            limits["device memory"] = int(config.gpu_memory_utilization * total)
    return os.getpid(), (gauges, limits)


def _size_of(tensors: Any) -> int:
    """Return the bytes of the tensors. Views share a storage, and a layer may have a list."""
    flat = (t for entry in tensors for t in (entry if isinstance(entry, list | tuple) else [entry]))
    storages = (t.untyped_storage() for t in flat if hasattr(t, "untyped_storage"))
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _process_gauges() -> dict[str, int]:
    """Count what is allocated. Resident memory would also rise as the KV cache is first written."""
    gc.collect()
    sys._clear_type_cache()  # noqa: SLF001
    if sharing := sys.modules.get("torch.multiprocessing.reductions"):
        sharing.shared_cache.free_dead_references()  # torch itself waits for 128 dead ones
    process = psutil.Process()
    gauges = {
        "Python objects": sys.getallocatedblocks(),
        "open files": process.num_fds(),
        "threads": process.num_threads(),
    }
    heap, trial = _heap(), bytearray(_TEST_ALLOCATION_BYTES)
    heap_is_tracked = _heap() - heap >= len(trial)  # this may be false with another allocator
    return gauges | {"host memory": heap} if heap_is_tracked else gauges


class _Mallinfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [
        (name, ctypes.c_size_t)
        for name in (
            "arena",
            "ordblks",
            "smblks",
            "hblks",
            "hblkhd",
            "usmblks",
            "fsmblks",
            "uordblks",
            "fordblks",
            "keepcost",
        )
    ]


def _heap() -> int:
    """Return the bytes that glibc's malloc has handed out, or 0 without `mallinfo2`."""
    if not (mallinfo := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        return 0
    mallinfo.restype = _Mallinfo
    return int((info := mallinfo()).uordblks + info.hblkhd)  # in the arenas, and by mmap
