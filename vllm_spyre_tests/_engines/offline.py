"""vLLM's offline engine in a child process."""

import json
from collections.abc import Sequence

from vllm_spyre_tests._data.scenarios import Request
from vllm_spyre_tests._data.schedules import Bounds
from vllm_spyre_tests._data.transcripts import Breakdown, EngineFacts, Transcript
from vllm_spyre_tests._engines.base import Launch, StartFailed
from vllm_spyre_tests._engines.logs import breakdown_of
from vllm_spyre_tests._processes.children import ChildEnded

_MAIN = "vllm_spyre_tests._engines.offline_child:main"


class OfflineEngine:
    """The handle on a child that holds a `vllm.LLM`."""

    def __init__(self, launch: Launch) -> None:
        self._compilations = launch.compilations
        self._timeout = launch.step_timeout
        self._child = launch.child(_MAIN, {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
        order = {
            "arguments": launch.arguments,
            "kind": launch.kind,
            **launch.preparations,
            "volume_variable": launch.volume_variable,
        }
        self._child.send(order)
        try:
            self.facts = EngineFacts.model_validate(self._child.receive(launch.start_timeout))
        except (ChildEnded, TimeoutError) as error:
            log, exit_code = self.log(), self._child.exit_code
            self.close()
            if isinstance(error, TimeoutError):
                event = f"the engine did not start in {launch.start_timeout:g} s"
                raise StartFailed(breakdown_of("start", event, ""), log) from None
            event = f"the engine {error} while starting"
            raise StartFailed(breakdown_of("start", event, log, exit_code), log) from None
        self._bounds = Bounds(
            tokens=self.facts.step_budget,
            # A plugin that pages for itself tells vLLM that a block is a whole context.
            block=min(self.facts.block, launch.block),
            warmup=launch.warmup,
            pads_by_blocks=launch.pads_by_blocks,
            **self.facts.model_dump(include={"slots", "context", "pool", "volume"}),
        )

    def run(self, requests: Sequence[Request]) -> Transcript:
        start = self._child.log_size()
        self._child.send([request.compact() for request in requests])
        try:
            while (reply := self._child.receive(self._timeout)) is None:
                pass
            compilations = self._compilations(self._child.log(start, whole=True))
            added = {"requests": requests, "compilations": compilations, "bounds": self._bounds}
            return Transcript.model_validate(json.loads(reply) | added)
        except ChildEnded as ended:
            log, exit_code = self._child.log(start), self._child.exit_code
            breakdown = breakdown_of("crash", f"the engine {ended}", log, exit_code)
        except TimeoutError:
            breakdown = Breakdown(
                kind="hang", cause=f"the engine did not finish a step in {self._timeout:g} s"
            )
        return Transcript(requests=tuple(requests), breakdown=breakdown)

    def log(self, whole: bool = False) -> str:
        return self._child.log(whole=whole)

    def close(self) -> None:
        self._child.close()
