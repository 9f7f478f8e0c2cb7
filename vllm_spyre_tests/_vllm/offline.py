"""Run vLLM's offline engine in a child process. `offline_child.py` is the other end.

The child gets a scenario, which is a list of timed requests in phases that run one after another.
The resulting `Transcript` holds the requests and all that came back.
"""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vllm_spyre_tests._base.terms import Mode
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._processes.children import ChildEnded
from vllm_spyre_tests._records.crashes import Crash
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import Bounds, EngineFacts, Output, Transcript
from vllm_spyre_tests._vllm.arguments import engine_arguments, preparations, with_scratch
from vllm_spyre_tests._vllm.base import Spawn, observed
from vllm_spyre_tests._vllm.hangs import Watchdog, failed_start, where_stuck
from vllm_spyre_tests._vllm.hooks import VllmHooks
from vllm_spyre_tests._vllm.late_compilations import Compilations
from vllm_spyre_tests._vllm.tracebacks import crash_of, with_its_origin

_MAIN = "vllm_spyre_tests._vllm.offline_child:main"
_NO_STEPS: dict[str, object] = {
    "arrived": None,
    "prefill_steps": (),
    "token_steps": (),
    "drafts": {},
}
"""These values clear the fields of `Output` that hold step numbers."""


class OfflineEngine:
    """The handle on a child that holds a `vllm.LLM`."""

    def __init__(
        self, spec: EngineSpec, features: Sequence[VllmHooks], spawn: Spawn, scratch: Path
    ) -> None:
        self._spec, setup = spec, spec.setup
        startup = {
            "arguments": with_scratch(engine_arguments(spec), scratch),
            "kind": setup.kind,
            "features": features,
            "volume_variable": spec.backend.volume_variable,
        }
        self.child = spawn(_MAIN, {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}, ())
        self.child.send(startup | preparations(spec, scratch))
        try:
            self.facts: EngineFacts = self.child.receive(spec.start_timeout)
        except (ChildEnded, TimeoutError) as error:
            failure = failed_start("engine", self.child, error, spec.start_timeout)
            self.close()
            raise failure from None
        self._watchdog = Watchdog(spec, self.child)
        setup = spec.setup_that_ran(self.facts)
        # No step may exceed these limits. Slots is `max_num_seqs`, context is `max_model_len`, pool
        # is the KV cache's blocks, and volume caps a decode batch's size times its longest length.
        self._bounds = Bounds(
            tokens=self.facts.step_budget,
            # A plugin that pages its own KV cache reports `max_model_len` as its block size.
            block=min(self.facts.block, setup.shapes.block),
            warmup=setup.shapes.warmup if setup.mode is Mode.STATIC else (),
            pads_by_blocks=spec.backend.pads_by_blocks(setup),
            **self.facts.model_dump(include={"slots", "context", "pool", "volume"}),
        )

    def capture(self, request: int, path: Path) -> None:
        """Have the next scenario save this request's hidden states. The forward hooks stay on."""
        self.child.send({"request": request, "path": str(path)})

    def run(self, requests: Sequence[Request]) -> Transcript:
        return self._run_phases_separately(requests) if requests[0].measure else self._run(requests)

    def _run_phases_separately(self, requests: Sequence[Request]) -> Transcript:
        """Send each phase as a scenario of its own, to measure the engine's resources.

        Otherwise the earlier phases' outputs would stay in the child, and look like a memory leak.
        """
        outputs, whole = list[Output](), Transcript(requests=tuple(requests))
        for phase in sorted({request.phase for request in requests}):
            indices = [index for index, request in enumerate(requests) if request.phase == phase]
            part = self._run([requests[index] for index in indices])
            outputs += [o.but(request=indices[o.request], **_NO_STEPS) for o in part.outputs]
            whole = whole.but(
                outputs=outputs,
                crash=part.crash,
                rounds=whole.rounds + part.rounds,
                compilations=whole.compilations + part.compilations,
            )
            if part.crash:
                break
        return whole

    def _run(self, requests: Sequence[Request]) -> Transcript:
        compilations = Compilations(self._spec, self.child, self.facts)
        self.child.send([request.compact() for request in requests])  # dicts of non-default fields
        try:
            fields = self._wait_for_the_scenario()
        except ChildEnded as ended:
            log, exit_code = self.child.log(compilations.start, whole=True), self.child.exit_code
            fields = {"crash": crash_of("crash", f"the engine {ended}", log, exit_code)}
        if "outputs" not in fields:
            return Transcript(requests=tuple(requests), **fields)
        fields |= observed([compilations], fields["outputs"])
        if (crash := fields.get("crash")) and crash.kind == "crash":
            fields["crash"] = with_its_origin(crash, self.child.log(compilations.start, whole=True))
        return Transcript(requests=tuple(requests), bounds=self._bounds, **fields)

    def _wait_for_the_scenario(self) -> dict[str, Any]:
        """Return the transcript's fields. Until then the child sends whether each step got further."""
        progressed, message = time.monotonic(), True

        def is_stuck() -> bool:
            return self._watchdog.is_stuck(progressed)

        with contextlib.suppress(TimeoutError):
            while message or not is_stuck():
                message = self.child.receive(self._spec.step_timeout, is_stuck)
                if isinstance(message, dict):
                    return message
                progressed = time.monotonic() if message else progressed
        what = "did not finish a step in" if message else "kept stepping, and got nowhere in"
        cause = f"the engine {what} {time.monotonic() - progressed:.0f} s"
        way = None if message else "stalled"
        return {"crash": Crash(kind="hang", way=way, cause=cause, stack=where_stuck(self.child))}

    def close(self) -> None:
        self.child.close()
