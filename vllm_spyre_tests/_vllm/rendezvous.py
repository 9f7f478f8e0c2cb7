"""The stores at which an engine's workers meet, on loopback. torch would listen everywhere."""

import contextlib
import functools
import importlib
import os
import socket
from typing import Any

from vllm_spyre_tests._processes.containment import SPAWN_HOOK

_LOOPBACK = "127.0.0.1"
_stores: list[Any] = []


def host() -> None:
    """For workers that meet at `MASTER_PORT`, however they are started."""
    _confine_every_store()
    from torch.distributed import TCPStore

    _stores.append(TCPStore(_LOOPBACK, 0, is_master=True, wait_for_workers=False))
    os.environ |= {"MASTER_PORT": str(_stores[-1].port), "TORCHELASTIC_USE_AGENT_STORE": "True"}


def confine() -> None:
    """For a store that vLLM opens itself, in this process or in any worker that it starts."""
    os.environ[SPAWN_HOOK] = f"{__name__}:{confine.__name__}"
    importlib.import_module("vllm")  # it sets variables that torch reads on import
    _confine_every_store()


@functools.cache
def _confine_every_store() -> None:
    from torch.distributed import TCPStore

    plain = TCPStore.__init__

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
            with contextlib.suppress(
                OSError
            ):  # torch shares a port that it holds, or says who does
                listener = socket.create_server((_LOOPBACK, port))
                port = listener.getsockname()[1]
                # In torch 2.7, the server that is built on libuv cannot be given a socket.
                options |= {"master_listen_fd": listener.detach(), "use_libuv": False}
        plain(store, host_name, port, world_size, is_master, *rest, **options)

    TCPStore.__init__ = on_loopback
