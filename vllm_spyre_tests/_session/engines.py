"""A session keeps one engine running, and runs scenarios on it.

A scenario is a list of requests with their timing, and a transcript is what came back. A spec
describes one engine, with its backend, model, mode and sizes.
"""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_spyre_tests._backends.base import DevicesBusy
from vllm_spyre_tests._base.secrets import hidden
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._processes.children import Child
from vllm_spyre_tests._processes.logs import EngineLogs
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import EngineFacts, Transcript
from vllm_spyre_tests._session.references import References
from vllm_spyre_tests._session.refused_starts import EngineRefused
from vllm_spyre_tests._session.services import Services
from vllm_spyre_tests._session.starting import Starter
from vllm_spyre_tests._vllm.base import RunningEngine, StartFailed
from vllm_spyre_tests._vllm.offline import OfflineEngine


@dataclass(kw_only=True)
class Started:
    """A running engine, with the resources that it holds."""

    spec: EngineSpec
    engine: RunningEngine
    resources: contextlib.ExitStack
    """Closing this stops the engine, and gives its devices back."""
    start_log: str = ""
    """The engine had logged this by the end of its start."""
    scenario_offset: int = 0
    """The latest scenario's part of the log begins here."""

    @property
    def child(self) -> Child | None:
        """This is the engine's process, or None for a server that someone else started."""
        return getattr(self.engine, "child", None)


class Engines:
    """This class runs one engine at a time, and keeps it running until another is needed."""

    def __init__(self, services: Services, references: References) -> None:
        self.logs = EngineLogs()
        self.starter = Starter(services, references, self.logs)
        self.running: Started | None = None
        self.facts: dict[EngineSpec, EngineFacts] = {}
        """For each spec, this is what the engine reported about itself at its latest start."""
        self.history: list[Sequence[Request]] = []
        """The latest engine has run these scenarios. They stay here after it has stopped."""
        self._failed_starts: dict[EngineSpec, StartFailed | EngineRefused] = {}

    def start(self, spec: EngineSpec) -> Started:
        """Start the engine unless it is running. A spec that failed to start is not tried again."""
        if not (self.running and self.running.spec == spec):
            self.stop()
            self.running = self._start(spec)
        return self.running

    def fitted_to_a_running_server(self, spec: EngineSpec) -> EngineSpec:
        """Fit the spec to the `max_model_len` at `--base-url`, the only size that a server tells."""
        if spec.is_external:
            with contextlib.suppress(StartFailed):  # The first scenario reports it.
                told, shapes = self.start(spec).engine.facts.context, spec.setup.shapes
                fitted = shapes.but(context=min(told or shapes.context, shapes.context))
                return replace(spec, setup=replace(spec.setup, shapes=fitted))
        return spec

    def run(self, spec: EngineSpec, requests: Sequence[Request]) -> Transcript:
        """Run a scenario. A failed start or a crash comes back as the transcript's `crash`."""
        # "work" times the steps. A used engine would hide compilations, which happen only once.
        if requests[0].measure == "work" and self.history:
            self.stop()
        try:
            started = self.start(spec)
            if started.child:
                started.scenario_offset = started.child.log_size()
            transcript = started.engine.run(requests)
        except StartFailed as failure:
            return failure.transcript(requests)
        except KeyboardInterrupt:
            self.abandon()
            raise
        self.history.append(requests)
        if crash := transcript.crash:
            self.stop()
            # Mask secrets in the cause, and in `words`, the engine's own error text.
            words = crash.words and hidden(crash.words)
            transcript = transcript.but(crash=crash.but(cause=hidden(crash.cause), words=words))
        return transcript

    def run_on_fresh_engine(
        self, spec: EngineSpec, requests: Sequence[Request], capture: tuple[int, Path] | None = None
    ) -> Transcript:
        """Run a scenario on a new engine, and stop that engine afterwards.

        `capture` is the index of a request, and the file that gets its hidden states.
        """
        self.stop()
        try:
            if capture:
                with contextlib.suppress(StartFailed):  # `run` reports the failure.
                    if isinstance(engine := self.start(spec).engine, OfflineEngine):
                        engine.capture(*capture)
            return self.run(spec, requests)
        finally:
            self.stop()

    def stop(self) -> None:
        started, self.running = self.running, None
        if started:
            started.resources.close()

    def abandon(self) -> None:
        """Drop the engine without waiting for it to stop. The process that launched it ends it."""
        self.running = None
        self.logs.release()

    def _start(self, spec: EngineSpec) -> Started:
        self.facts.pop(spec, None)
        self.history = []
        if failed := self._failed_starts.get(spec):
            raise failed.with_traceback(None)
        with contextlib.ExitStack() as resources:
            try:
                engine = self.starter.start(spec, resources)
            except (StartFailed, EngineRefused) as failure:
                if not isinstance(failure.__cause__, DevicesBusy):  # devices may free up later
                    self._failed_starts[spec] = failure
                raise
            started = Started(spec=spec, engine=engine, resources=resources.pop_all())
        self.facts[spec] = engine.facts
        if child := started.child:
            started.start_log, started.scenario_offset = child.log(whole=True), child.log_size()
        return started
