"""The environment variables that keep a vLLM process on loopback, and turn off its telemetry."""

import os
from collections.abc import Callable

CONTAINED = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's switch for staying on 127.0.0.1
    "RAY_ADDRESS": "local",
    "HF_HUB_OFFLINE": "1",  # models arrive as folders
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OTEL_SDK_DISABLED": "true",  # transformers 4.53 exports metrics as soon as it is imported
    "VLLM_API_KEY": "",  # the user's key is for `--base-url`, not for the kit's own servers
    "TOKENIZERS_PARALLELISM": "false",
}
SPAWN_HOOK = "_VLLM_SPYRE_TESTS_SPAWN_HOOK"
"""This variable lists each `module:function` that a spawned vLLM worker calls first. Unlike a forked
one, such a worker inherits nothing that was monkeypatched in its parent.
"""


def call_in_spawned_workers(function: Callable[[], None]) -> None:
    hooks = [*os.environ.get(SPAWN_HOOK, "").split(), f"{function.__module__}:{function.__name__}"]
    os.environ[SPAWN_HOOK] = " ".join(dict.fromkeys(hooks))
