"""Bind the workers' rendezvous `TCPStore` to loopback. torch would listen on every interface."""

import contextlib
import functools
import importlib
import os
import socket
from typing import Any

from vllm_spyre_tests._processes.containment import call_in_spawned_workers

_LOOPBACK = "127.0.0.1"
_stores: list[Any] = []


def host() -> None:
    """Host the store for workers that meet at `MASTER_PORT`, however they are started."""
    _confine_every_store()
    from torch.distributed import TCPStore

    _stores.append(TCPStore(_LOOPBACK, 0, is_master=True, wait_for_workers=False))
    # With the second variable, rank 0 joins this store and opens none of its own.
    os.environ |= {"MASTER_PORT": str(_stores[-1].port), "TORCHELASTIC_USE_AGENT_STORE": "True"}


def confine() -> None:
    """Bind to loopback each store that vLLM opens, in this process or in its workers."""
    call_in_spawned_workers(confine)
    importlib.import_module("vllm")  # it sets variables that torch reads on import
    _confine_every_store()


@functools.cache
def _confine_every_store() -> None:
    """Patch `TCPStore` so that a master for a loopback address listens only there."""
    from torch.distributed import TCPStore

    original_init = TCPStore.__init__

    def on_loopback(
        store: Any,
        host_name: str,
        port: int,
        world_size: int | None = None,
        is_master: bool = False,
        *rest: Any,
        **options: Any,
    ) -> None:
        if (
            is_master
            and host_name in (_LOOPBACK, "localhost")
            and not options.get("master_listen_fd")
        ):
            # A taken port is left to torch, which reuses its own store there or reports the error.
            with contextlib.suppress(OSError):
                listener = socket.create_server((_LOOPBACK, port))
                port = listener.getsockname()[1]
                # In torch 2.7, the server that is built on libuv cannot be given a socket.
                options |= {"master_listen_fd": listener.detach(), "use_libuv": False}
        original_init(store, host_name, port, world_size, is_master, *rest, **options)

    TCPStore.__init__ = on_loopback
