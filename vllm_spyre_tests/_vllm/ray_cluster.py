"""An engine on Ray gets a private cluster: on loopback, behind a token, and with no usage reports
and no calls to cloud metadata addresses.

The head and its workers end with the engine, even after SIGKILL. Tests that use Ray skip if the
platform names no `ray_device_key`, and on a TPU, where Ray always asks a metadata server.
"""

# Even without a dashboard, `ray.init` starts the dashboard's process, which asks three cloud
# metadata addresses what it runs on. So the kit starts Ray's head without that process, and vLLM
# only joins it. The variables in `containment.py` turn off usage reports and the search for an
# external address.

import os
import secrets
import subprocess
import sys
from unittest import mock

from vllm_spyre_tests._vllm.base import NO_RAY

_ANSWER_PREFIX = "vllm-spyre-tests:"
"""This prefix tells the head's answers from its other output."""
_heads: list[subprocess.Popen[str]] = []
"""This holds the head's process after `start`."""


def start(workers: int, scratch: str) -> None:
    """Start the head, which ends when this process does. Call this before Ray is imported."""
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    if not (resource := current_platform.ray_device_key):
        raise ValueError(f"{NO_RAY}: the platform names no ray_device_key")
    if resource == "TPU":
        raise ValueError(f"{NO_RAY}: on TPUs, Ray asks a metadata server")
    command = [sys.executable, "-P", "-m", __name__, resource, str(workers), scratch]
    _heads.append(
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    )
    os.environ["RAY_ADDRESS"] = _read_answer()


def actors() -> int:
    """Return the number of live actors in the private cluster."""
    if not (_heads and (questions := _heads[0].stdin)):
        return 0
    print(file=questions, flush=True)
    return int(_read_answer())


def _read_answer() -> str:
    for line in _heads[0].stdout or ():
        if line.startswith(_ANSWER_PREFIX):
            return line.removeprefix(_ANSWER_PREFIX).strip()
    raise RuntimeError("the private Ray has ended")


def _run_head(resource: str, workers: int, scratch: str) -> None:
    """Start Ray and print its address. Then answer each line of input with the count of actors."""
    os.environ |= {
        "RAY_preload_python_modules": "vllm_spyre_tests._vllm.ray_worker",
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_memory_monitor_refresh_ms": "0",  # it would kill a worker for another job's memory
        "RAY_enable_metrics_collection": "0",
    }
    import ray
    from ray._private import node, state

    resources = {"GPU": 0, "TPU": 0} | {resource: workers}
    with mock.patch.object(node.Node, "start_api_server"):
        context = ray.init(
            address="local",
            include_dashboard=False,
            num_gpus=resources.pop("GPU"),
            resources=resources,
            object_store_memory=2**28,
            log_to_driver=False,
            # A socket's path must be short, so `scratch` is reached through a file descriptor.
            _temp_dir=f"/proc/{os.getpid()}/fd/{os.open(scratch, os.O_RDONLY)}",
        )
    print(_ANSWER_PREFIX, context.address_info["gcs_address"], flush=True)
    for _ in sys.stdin:
        print(
            _ANSWER_PREFIX, sum(a["State"] == "ALIVE" for a in state.actors().values()), flush=True
        )
    ray.shutdown()


if __name__ == "__main__":
    _run_head(sys.argv[1], int(sys.argv[2]), sys.argv[3])
