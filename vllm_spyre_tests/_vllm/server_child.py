"""The process that runs `vllm serve`, through vLLM's own command line."""

import sys
from collections.abc import Awaitable, Callable
from multiprocessing.connection import Connection
from typing import Any

from vllm_spyre_tests._processes import debugger
from vllm_spyre_tests._vllm import vllm_api
from vllm_spyre_tests._vllm.refusals import print_what_pydantic_hides

_pending_report: list[tuple[Connection, dict[str, Any]]] = []
"""`main` leaves one entry here for `ReportFacts`, which vLLM constructs: the pipe to the kit, and
what the kit sent at the start.
"""


def main(connection: Connection) -> None:
    startup = connection.recv()
    _pending_report.append((connection, startup))
    vllm_api.prepare(startup)

    from vllm.entrypoints.cli.main import main as vllm

    debugger.install()
    sys.argv = [*startup["command"], "--middleware", f"{__name__}.{ReportFacts.__name__}"]
    try:
        vllm()
    except Exception as error:
        print_what_pydantic_hides(error)
        raise


class ReportFacts:
    """ASGI middleware that sends the kit the engine's settings once, at the first request."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self._app = app

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        if _pending_report and scope["type"] == "http":
            connection, startup = _pending_report.pop()
            facts = vllm_api.facts(scope["app"].state.vllm_config, startup["features"])
            fields = vllm_api.request_fields(startup["kind"], server=True)
            connection.send(facts.but(request_fields=fields))
        await self._app(scope, receive, send)
