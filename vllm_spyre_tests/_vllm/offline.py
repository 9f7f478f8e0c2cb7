"""Run vLLM's offline engine in a child process. `offline_child.py` is the other end.

The child gets a scenario, which is a list of timed requests in phases that run one after another.
The resulting `Transcript` holds the requests and all that came back.
"""

from collections.abc import Sequence
from pathlib import Path

from vllm_spyre_tests._base.terms import Mode
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._processes.children import ChildEnded
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import Bounds, Crash, EngineFacts, Output, Transcript
from vllm_spyre_tests._vllm.arguments import engine_arguments, preparations, with_scratch
from vllm_spyre_tests._vllm.base import Spawn, StartFailed, observed
from vllm_spyre_tests._vllm.hooks import VllmHooks
from vllm_spyre_tests._vllm.logs import Compilations, crash_of, with_the_first_error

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
            log, exit_code = self.child.log(), self.child.exit_code
            self.close()
            if isinstance(error, TimeoutError):
                event = f"the engine did not start in {spec.start_timeout:g} s"
                raise StartFailed(crash_of("start", event, ""), log) from None
            event = f"the engine {error} while starting"
            raise StartFailed(crash_of("start", event, log, exit_code), log) from None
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
        compilations, timeout = (
            Compilations(self._spec, self.child, self.facts),
            self._spec.step_timeout,
        )
        self.child.send([request.compact() for request in requests])  # dicts of non-default fields
        try:
            while (fields := self.child.receive(timeout)) is None:
                pass  # None is a heartbeat
            fields |= observed([compilations], fields["outputs"])
            has_workers = self._spec.ranks > 1 or self.facts.executor == "mp"
            if (crash := fields.get("crash")) and has_workers:
                fields["crash"] = with_the_first_error(
                    crash, self.child.log(compilations.start, whole=True)
                )
            return Transcript(requests=tuple(requests), bounds=self._bounds, **fields)
        except ChildEnded as ended:
            log, exit_code = self.child.log(compilations.start), self.child.exit_code
            crash = crash_of("crash", f"the engine {ended}", log, exit_code)
        except TimeoutError:
            crash = Crash(kind="hang", cause=f"the engine did not finish a step in {timeout:g} s")
        return Transcript(requests=tuple(requests), crash=crash)

    def close(self) -> None:
        self.child.close()
