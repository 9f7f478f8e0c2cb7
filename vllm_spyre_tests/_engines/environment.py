"""The variables that keep an engine on loopback, silent and within its cores."""

import hashlib
import os
import sys

from vllm_spyre_tests._backends.base import installed_version
from vllm_spyre_tests._data.files import cache_folder

CONTAINED = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's switch for staying on 127.0.0.1
    "RAY_ADDRESS": "local",
    "HF_HUB_OFFLINE": "1",  # models arrive as folders
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",  # transformers 4.53 exports metrics as soon as it is imported
    "VLLM_API_KEY": "",
    "TOKENIZERS_PARALLELISM": "false",
}

PRELOAD = (
    "vllm.entrypoints.llm",
    "vllm.v1.engine.llm_engine",
    "vllm.v1.sample.sampler",
    "vllm.v1.core.sched.scheduler",
    "vllm.model_executor.model_loader",
    "torch._inductor.compile_fx",
    "vllm_spyre_tests._engines.offline_child",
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
