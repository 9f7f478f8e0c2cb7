"""Control calls, such as `sleep` and `reload_weights`, by the routes of `VLLM_SERVER_DEV_MODE`."""

from pathlib import Path
from typing import Any

import openai

from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._vllm import payloads
from vllm_spyre_tests._vllm.control import PROMPT, Controls
from vllm_spyre_tests._vllm.http import Driver


class ServerControls(Controls):
    """Makes control calls on a server that the kit started."""

    def __init__(self, driver: Driver, model: Path, scratch: Path) -> None:
        super().__init__(model, scratch)
        self._driver = driver

    def call(self, method: str, **arguments: Any) -> bool | None:
        reply = self._driver.ask("post", f"/{method}", options={"params": arguments})
        return payloads.parsed(reply or "{}").get("success")

    def load(self, weights: Path | None) -> None:
        path = {"weights_path": str(weights)} if weights else {}
        self._driver.ask(
            "post", "/collective_rpc", body={"method": "reload_weights", "kwargs": path}
        )

    def top_logprobs(self) -> dict[int, float]:
        """Return the logprobs after a fixed prompt, which tell one set of weights from another."""
        transcript = self._driver.run([Request(PROMPT, max_tokens=1)])
        if not (logprobs := transcript[0].logprobs):
            raise RuntimeError(transcript.crash.cause if transcript.crash else "no answer came")
        return logprobs[0]

    def reports_sleeping(self) -> bool:
        return bool(payloads.parsed(self._driver.ask("get", "/is_sleeping"))["is_sleeping"])

    def describe_error(self, error: Exception) -> str:
        if isinstance(error, openai.NotFoundError):
            return "the server has no such route, so it is not supported"
        return payloads.storable(super().describe_error(error))
