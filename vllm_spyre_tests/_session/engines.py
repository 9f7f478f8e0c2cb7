"""The engines that a session has running."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from vllm_spyre_tests._backends.base import DevicesBusy
from vllm_spyre_tests._base.secrets import api_key, hidden, without_key
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._processes.children import Child
from vllm_spyre_tests._processes.logs import EngineLogs
from vllm_spyre_tests._records.scenarios import Request
from vllm_spyre_tests._records.transcripts import EngineFacts, Transcript
from vllm_spyre_tests._session.references import References
from vllm_spyre_tests._session.refused_starts import NotAsAsked
from vllm_spyre_tests._session.services import Services
from vllm_spyre_tests._session.starting import Starter
from vllm_spyre_tests._vllm.base import NoAnswer, RunningEngine, StartFailed
from vllm_spyre_tests._vllm.offline import OfflineEngine


class Engines:
    """An engine runs until another is needed. Those that were started together stay together."""

    def __init__(self, services: Services, references: References) -> None:
        self.logs = EngineLogs()
        self.starter = Starter(services, references, self.logs)
        self.facts: dict[EngineSpec, EngineFacts] = {}
        """What each said at its last start."""
        self.start_logs: dict[EngineSpec, str] = {}
        """What each of those that run had logged by the end of its start."""
        self.last_scenario_at: dict[EngineSpec, int] = {}
        """Where in its log each one's last scenario began."""
        self.history: dict[EngineSpec, list[Sequence[Request]]] = defaultdict(list)
        """What each has been through since then."""
        self.running: dict[EngineSpec, RunningEngine] = {}
        self._references = references
        self._held: dict[EngineSpec, contextlib.ExitStack] = {}
        self._together: tuple[EngineSpec, ...] = ()
        self._failed_starts: dict[EngineSpec, StartFailed | NotAsAsked] = {}

    def start(self, *specs: EngineSpec) -> None:
        """Have these running, and no others. One that has failed to start is not tried again."""
        if not {*specs} <= {*self._together}:
            self._together = specs
            for other in self.running.keys() - specs:
                self.stop(other)
            self.history = defaultdict(list, {spec: self.history[spec] for spec in self.running})
        for spec in specs:
            if spec not in self.running:
                self._start(spec)

    def run(self, spec: EngineSpec, requests: Sequence[Request]) -> Transcript:
        if requests[0].measure == "work" and self.history.get(spec):
            self.stop(spec)
        try:
            self.start(spec)
            if child := self.child_of(spec):
                self.last_scenario_at[spec] = child.log_size()
            transcript = self.running[spec].run(requests)
        except StartFailed as failure:
            return Transcript(requests=tuple(requests), crash=failure.crash)
        except NoAnswer as silence:
            silence.transcript = silence.transcript and self._keyless(spec, silence.transcript)
            raise
        except KeyboardInterrupt:
            self.abandon()
            raise
        self.history[spec].append(requests)
        if crash := transcript.crash:
            self.stop(spec)
            words = crash.words and hidden(crash.words)
            transcript = transcript.but(crash=crash.but(cause=hidden(crash.cause), words=words))
        return self._keyless(spec, transcript)

    def run_afresh(
        self, spec: EngineSpec, requests: Sequence[Request], capture: tuple[int, Path] | None = None
    ) -> Transcript:
        """On an engine that runs nothing else. With `capture`, it saves that request's states."""
        self.stop()
        try:
            if capture:
                with contextlib.suppress(StartFailed):  # the run tells of it
                    self.start(spec)
                if isinstance(engine := self.running.get(spec), OfflineEngine):
                    engine.capture(*capture)
            return self.run(spec, requests)
        finally:
            self.stop()

    def child_of(self, spec: EngineSpec) -> Child | None:
        """None for a server that someone else started."""
        return getattr(self.running[spec], "child", None)

    def stop(self, *specs: EngineSpec) -> None:
        """These, or else all."""
        for spec in specs or list(self._held):
            self.running.pop(spec, None)
            self.start_logs.pop(spec, None)
            self._held.pop(spec, contextlib.ExitStack()).close()

    def abandon(self) -> None:
        """Let go of the engines without waiting out their `stop_timeout`. Their launcher ends them."""
        self.running, self._held = {}, {}
        self.logs.release()

    def _start(self, spec: EngineSpec) -> None:
        self.facts.pop(spec, None)
        self.history[spec] = []
        if failed := self._failed_starts.get(spec):
            raise failed.with_traceback(None)
        self._held[spec] = contextlib.ExitStack()
        try:
            self.running[spec] = self.starter.start(spec, self._held[spec])
            self.facts[spec] = self.running[spec].facts
            if child := self.child_of(spec):
                self.start_logs[spec] = child.log(whole=True)
                self.last_scenario_at[spec] = child.log_size()
        except (StartFailed, NotAsAsked) as failure:
            if not isinstance(failure.__cause__, DevicesBusy):
                self._failed_starts[spec] = failure
            raise
        finally:
            if spec not in self.running:
                self.stop(spec)

    def _keyless(self, spec: EngineSpec, transcript: Transcript) -> Transcript:
        """A running server may echo the API key. Where the ids spell it, it is the model's own word."""
        if not (spec.url and (key := api_key())):
            return transcript
        outputs = []
        for output in transcript.outputs:
            texts = output.model_dump(include={"text", "reasoning", "finish_reason"})
            echoes = {name: text for name, text in texts.items() if text and key in text}
            if output.finish_reason in ("stop", "length", "abort"):
                echoes.pop("finish_reason", None)
            if echoes and key not in self._spelling(spec, output.tokens):
                output = output.but(**{name: without_key(t, True) for name, t in echoes.items()})
            outputs.append(output)
        return transcript.but(outputs=outputs)

    def _spelling(self, spec: EngineSpec, tokens: Sequence[int]) -> str:
        reference = self._references.of_spec(spec)
        return reference.decode([t for t in tokens if 0 <= t < reference.vocabulary.size], True)
