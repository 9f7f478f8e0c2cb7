"""The cores and memory that this process may really use, container limits included."""

import contextlib
import math
import os
import platform
import re
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

_OVERHEAD = 1.25
_CGROUP = Path("/sys/fs/cgroup")
_MEMORY_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)
"""For cgroup v2 and v1: the limit's file, the statistics' file, and its key for memory in use."""


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):
        quota, period = (_CGROUP / "cpu.max").read_text().split()
        return min(count or 1, math.ceil(int(quota) / int(period)))
    return count or 1


def description() -> str:
    """Name the processor, and count the cores that may be used."""
    named = re.search(r"^(model name|cpu)\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M)
    return f"{cores()} cores of {named[2] if named else platform.machine()}"


def yardstick_seconds() -> float:
    """Time a fixed piece of work on every core. It takes longer if something else is running."""
    data, count = b" ".join(b"%d" % number**3 for number in range(12_000)), cores()
    with ThreadPoolExecutor(count) as pool:
        began = time.perf_counter()
        list(pool.map(zlib.compress, [data] * count))
        return time.perf_counter() - began


def free_memory() -> int:
    free = psutil.virtual_memory().available
    for limit, statistics, key in _MEMORY_FILES:
        with contextlib.suppress(OSError, ValueError, KeyError):
            used = dict(line.split() for line in (_CGROUP / statistics).read_text().splitlines())
            free = min(free, int((_CGROUP / limit).read_text()) - int(used[key]))
    return free


def memory_for(float32_size: int) -> int:
    """Estimate the bytes to load and run a model: its size, a margin, and 512 MiB."""
    return int(float32_size * _OVERHEAD) + 2**29
