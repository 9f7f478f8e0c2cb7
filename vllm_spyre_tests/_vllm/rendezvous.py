"""The store at which an engine's workers meet, on loopback. torch would listen everywhere."""

import contextlib
import importlib
import os
import socket
from typing import Any

from vllm_spyre_tests._processes.containment import SPAWN_HOOK

_LOOPBACK = "127.0.0.1"
_stores: list[Any] = []


def host() -> None:
    """For workers that meet at `MASTER_PORT`, however they are started."""
    _stores.append(_store(_LOOPBACK, 0, is_master=True, wait_for_workers=False))
    os.environ |= {"MASTER_PORT": str(_stores[-1].port), "TORCHELASTIC_USE_AGENT_STORE": "True"}


def confine() -> None:
    """For a store that vLLM opens itself, in this process or in any worker that it starts."""
    os.environ[SPAWN_HOOK] = f"{__name__}:{confine.__name__}"
    importlib.import_module("vllm")  # it sets variables that torch reads on import
    vars(importlib.import_module("torch.distributed.rendezvous"))["TCPStore"] = _store
    if os.environ.get("RAY_AUTH_TOKEN"):
        with contextlib.suppress(ImportError):
            vars(importlib.import_module("vllm.v1.executor.ray_executor_v2"))["TCPStore"] = _store


def _store(
    host_name: str,
    port: int,
    world_size: int | None = None,
    is_master: bool = False,
    *rest: Any,
    **options: Any,
) -> Any:
    from torch.distributed import TCPStore

    if is_master and host_name == _LOOPBACK:
        with contextlib.suppress(OSError):  # torch shares a port that it holds, or says who does
            listener = socket.create_server((host_name, port))
            port = listener.getsockname()[1]
            # In torch 2.7, the server that is built on libuv cannot be given a socket.
            options |= {"master_listen_fd": listener.detach(), "use_libuv": False}
    return TCPStore(host_name, port, world_size, is_master, *rest, **options)
