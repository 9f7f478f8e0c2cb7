"""What a launcher imports, and the variables that it starts with."""

import hashlib
import os
import sys

from vllm_spyre_tests._backends.base import installed_version
from vllm_spyre_tests._base.files import cache_folder
from vllm_spyre_tests._processes.containment import CONTAINED

PRELOAD = (
    "vllm.entrypoints.llm",
    "vllm.v1.engine.llm_engine",
    "vllm.v1.sample.sampler",
    "vllm.v1.core.sched.scheduler",
    "vllm.model_executor.model_loader",
    "torch._inductor.compile_fx",
    "vllm_spyre_tests._vllm.offline_child",
)
"""What nearly every engine imports. None of it computes anything or opens a device."""


def for_services(threads: int) -> dict[str, str]:
    stack = hashlib.sha256(f"{sys.prefix} {installed_version('vllm')}".encode()).hexdigest()[:12]
    unless_set = {
        "OMP_NUM_THREADS": str(threads),
        "OPENBLAS_NUM_THREADS": "1",
        "GOMP_SPINCOUNT": "10000",  # threads that spin for long starve the other processes
        "VLLM_CACHE_ROOT": str(cache_folder(f"vllm-{stack}")),
    }
    return {name: os.environ.get(name) or value for name, value in unless_set.items()} | CONTAINED
