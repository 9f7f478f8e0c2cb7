"""Control calls, such as `sleep` and `reload_weights`, on `vllm.LLM`."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm_spyre_tests._vllm import workers
from vllm_spyre_tests._vllm.control import PROMPT, Controls


class OfflineControls(Controls):
    """Makes control calls in the process that holds the `LLM`."""

    def __init__(self, llm: Any, scratch: Path) -> None:
        super().__init__(Path(llm.llm_engine.model_config.model), scratch)
        self._llm = llm

    def call(self, method: str, **arguments: Any) -> bool | None:
        result = getattr(self._llm, method)(**arguments)
        return result if isinstance(result, bool) else None

    def load(self, weights: Path | None) -> None:
        path = {"weights_path": str(weights)} if weights else {}
        self._llm.collective_rpc("reload_weights", kwargs=path)

    def top_logprobs(self) -> dict[int, float]:
        from vllm import SamplingParams

        params = SamplingParams(temperature=0, max_tokens=1, logprobs=5)
        (result,) = self._llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False)
        return {token: entry.logprob for token, entry in result.outputs[0].logprobs[0].items()}

    def reports_sleeping(self) -> bool:
        return bool(self._llm.llm_engine.is_sleeping())

    def watch_for_sleep(self) -> Callable[[], bool]:
        """Take the engine for asleep once it has freed more than half the size of its weights.

        vLLM reports sleep even if the worker ignores the call.
        """
        awake = workers.memory(self._llm).memory

        def sleeps() -> bool:
            now = workers.memory(self._llm).memory
            freed = (awake.get(g, 0) - now.get(g, 0) for g in ("host memory", "device in use"))
            return 2 * max(freed) > awake["weights"]

        return sleeps

    def describe_error(self, error: Exception) -> str:
        traceback.print_exception(error)
        return super().describe_error(error)
