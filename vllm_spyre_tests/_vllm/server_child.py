"""The process that runs `vllm serve`, through vLLM's own command line."""

import sys
from collections.abc import Awaitable, Callable, Sequence
from multiprocessing.connection import Connection
from typing import Any

from vllm_spyre_tests._processes import debugger
from vllm_spyre_tests._vllm import vllm_api
from vllm_spyre_tests._vllm.hooks import VllmHooks
from vllm_spyre_tests._vllm.refusals import print_what_pydantic_hides

_waiting: list[tuple[Connection, Sequence[VllmHooks]]] = []
"""Until the facts are sent, this holds the connection to the kit, and the features that read them."""


def main(wire: Connection) -> None:
    order = wire.recv()
    _waiting.append((wire, order["features"]))
    vllm_api.prepare(order)

    from vllm.entrypoints.cli.main import main as vllm

    debugger.install()
    sys.argv = [*order["command"], "--middleware", f"{__name__}.{ReportFacts.__name__}"]
    try:
        vllm()
    except Exception as error:
        print_what_pydantic_hides(error)
        raise


class ReportFacts:
    """ASGI middleware that reports the engine's configuration at the first request, and no more."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if _waiting and scope["type"] == "http":
            wire, features = _waiting.pop()
            wire.send(vllm_api.facts(scope["app"].state.vllm_config, features))
        await self._app(scope, receive, send)
