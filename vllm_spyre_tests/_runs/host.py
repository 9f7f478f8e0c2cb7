"""Holds one engine at a time, and replaces it when another is needed."""

import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from vllm_spyre_tests._backends.base import DevicesBusy
from vllm_spyre_tests._config.settings import Settings
from vllm_spyre_tests._data.api_key import api_key, without_key
from vllm_spyre_tests._data.cases import UNSUPPORTED
from vllm_spyre_tests._data.scenarios import Request
from vllm_spyre_tests._data.terms import Mode
from vllm_spyre_tests._data.transcripts import Breakdown, EngineFacts, Transcript
from vllm_spyre_tests._engines.base import Launch, NoAnswer, RunningEngine, StartFailed
from vllm_spyre_tests._engines.offline import OfflineEngine
from vllm_spyre_tests._models import contents, hub, locate
from vllm_spyre_tests._processes import machine
from vllm_spyre_tests._processes.containment import CONTAINED
from vllm_spyre_tests._processes.journal import Journal
from vllm_spyre_tests._reference.client import Reference
from vllm_spyre_tests._runs.arguments import engine_arguments
from vllm_spyre_tests._runs.own_engines import OwnEngines
from vllm_spyre_tests._runs.references import References, memory_for
from vllm_spyre_tests._runs.services import Services
from vllm_spyre_tests._runs.targets import Target

_GRACE = 4.0
_REFUSALS = ("ValueError", "ValidationError")
"""What vLLM raises for a configuration that it will not take."""
_BUSY_PAUSES = (2, 10, 30)
"""Seconds before each new try, after a start that met a busy device."""
_PATIENT_VLLM = dict.fromkeys(
    ["VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "VLLM_ENGINE_READY_TIMEOUT_S"], str(24 * 3600)
)


class NotAsAsked(Exception):
    """The engine cannot be had, in a way that is no breakdown, so the test skips."""


class EngineHost:
    """Starts, keeps and stops the one engine that a process has at a time."""

    def __init__(self, settings: Settings, services: Services, say: Callable[[str], None]) -> None:
        self.settings = settings
        self.record_only = False
        self.own_engines = OwnEngines()
        self.references = References(services, settings.model_dir, say)
        self.references.free_up = self._give_way
        self.journal = Journal()
        self.debugging = False
        """The user may keep a worker at a prompt for longer than vLLM would wait for it."""
        self.facts: EngineFacts | None = None
        self.history: list[Sequence[Request]] = []
        """What the running engine has been through."""
        self.baselines: dict[object, Transcript] = {}
        self.calibrations: dict[tuple[Target, bool], Transcript] = {}
        self.before_giving_way: Callable[[], None] = lambda: None
        """Called before an engine is stopped in mid-test, while what it leaked can still show."""
        self._services, self._say = services, say
        self._running: tuple[Target, RunningEngine] | None = None
        self._held = contextlib.ExitStack()
        self._failed_starts: dict[Target, StartFailed | NotAsAsked] = {}
        self._announced: set[Target] = set()
        self._waited_in_vain = False
        """Until cards are had again, each test looks for them once, and does not wait."""

    def folder(self, target: Target) -> Path:
        model = target.model
        folder = locate.fetch(model.id, model.revision, self.settings.model_dir, self._say)
        if model.trust_remote_code:
            hub.fetch_borrowed_code(folder, self._say)
        return folder

    def reference(self, target: Target) -> Reference:
        model = target.model
        source, revision = (
            (model.reference, None) if model.reference else (model.id, model.revision)
        )
        return self.references.of(source, revision, target.setup.kind, model.trust_remote_code)

    def prepare(self, target: Target) -> None:
        """Begin the slow imports, so that they overlap."""
        if not target.url:
            self._launcher(target)
        reference = self.reference(target)
        compares = not (self.record_only or target.model.liveness_only)
        if compares and machine.free_memory() > 3 * memory_for(reference.size):
            reference.preload()

    def run(self, target: Target, requests: Sequence[Request]) -> Transcript:
        try:
            transcript = self.start(target).run(requests)
        except StartFailed as failure:
            return Transcript(requests=tuple(requests), breakdown=failure.breakdown)
        except NoAnswer as silence:
            silence.transcript = silence.transcript and self._keyless(target, silence.transcript)
            raise
        except KeyboardInterrupt:
            self.abandon()
            raise
        self.history.append(requests)
        if transcript.breakdown:
            self.stop()
        return self._keyless(target, transcript)

    def start(self, target: Target) -> RunningEngine:
        """The running engine for `target`. One that has failed to start is not tried again."""
        if self._running and self._running[0] is target:
            return self._running[1]
        self.stop()
        self.facts, self.history = None, []
        if target not in self._failed_starts:
            try:
                self._running = target, self._launch(target)
                return self._running[1]
            except (StartFailed, NotAsAsked) as failure:
                if isinstance(failure.__cause__, DevicesBusy):
                    raise
                self._failed_starts[target] = failure
            finally:
                if not self._running:
                    self._held.close()
        raise self._failed_starts[target].with_traceback(None)

    def stop(self) -> None:
        self._running = None
        self._held.close()

    def abandon(self) -> None:
        """Let go of the engine without waiting out its `stop_timeout`. Its launcher ends it."""
        self._running = None
        self._held.pop_all()
        self.journal.release()

    def _keyless(self, target: Target, transcript: Transcript) -> Transcript:
        """A running server may echo the API key. Where the ids spell it, it is the model's own word."""
        if not (target.url and (key := api_key())):
            return transcript
        outputs = []
        for output in transcript.outputs:
            texts = output.model_dump(include={"text", "reasoning", "finish_reason"})
            echoes = {name: text for name, text in texts.items() if text and key in text}
            if output.finish_reason in ("stop", "length", "abort"):
                echoes.pop("finish_reason", None)
            if echoes and key not in self._spelling(target, output.tokens):
                output = output.but(**{name: without_key(t, True) for name, t in echoes.items()})
            outputs.append(output)
        return transcript.but(outputs=outputs)

    def _spelling(self, target: Target, tokens: Sequence[int]) -> str:
        reference = self.reference(target)
        return reference.decode([t for t in tokens if 0 <= t < reference.vocabulary.size], True)

    def _give_way(self) -> None:
        if self._running:
            self._say("memory is short: stopping the engine for the reference (see --record-only)")
            self.before_giving_way()
            self.stop()

    def _launch(self, target: Target) -> RunningEngine:
        first, began = target not in self._announced, time.monotonic()
        self._announced.add(target)
        if first:
            self._say(f"starting {target.id}")
        try:
            engine = self._construct_patiently(target)
        except StartFailed as failure:
            if not isinstance(failure.__cause__, DevicesBusy):
                self._skip_if_unclaimed(target, failure)
            raise
        self._held.callback(engine.close)
        self.facts = engine.facts
        if not target.url:
            _confirm(target, engine)
        self.journal.started()
        if first and (took := time.monotonic() - began) > 30:
            self._say(f"started {target.id} in {took:.0f} s")
        return engine

    def _skip_if_unclaimed(self, target: Target, failure: StartFailed) -> None:
        """Only an engine that ended by itself has refused. One that hung or was killed has not."""
        if target.url or failure.breakdown.exit_code is None:
            return
        name, cause = target.backend.name, " ".join(failure.breakdown.cause.split())[:300]
        words = failure.breakdown.words or ""
        if target.options.off_grid and words.partition(":")[0].endswith(_REFUSALS):
            raise NotAsAsked(f"{name} refuses sizes off the grid: {cause}")
        if package := target.backend.missing_package(words):
            raise NotAsAsked(f"{name} needs {package} for this model, and it is not installed")
        undeclared = sorted(target.features - target.capabilities)
        if undeclared and target.options.label:  # a test asked for it, and not the user
            raise NotAsAsked(f"{name} refuses {undeclared[0]}: {cause}")
        claimed = target.backend.architectures(target.setup)
        architecture = contents.architecture(self.folder(target))
        if claimed is not None and architecture not in claimed:
            raise NotAsAsked(f"{name} {UNSUPPORTED} {architecture}: {cause}")

    def _construct_patiently(self, target: Target) -> RunningEngine:
        """A device can stay busy for a while after its last holder has gone."""
        for pause in _BUSY_PAUSES:
            try:
                return self._construct(target)
            except StartFailed as failure:
                if not target.backend.met_busy_device(failure.log):
                    raise
            self._held.close()
            self._say(f"a device was busy: starting {target.id} again in {pause} s")
            time.sleep(pause)
        return self._construct(target)

    def _construct(self, target: Target) -> RunningEngine:
        if not target.server:
            return OfflineEngine(self._order(target))

        # Imported late, because openai is slow to load.
        from vllm_spyre_tests._engines.server import OwnServer, RunningServer

        if target.url:
            timeout = self.settings.timeouts.step or target.backend.step_timeout
            return RunningServer(target.url, target.model.id, target.setup.kind, timeout)
        return OwnServer(self._order(target))

    def _order(self, target: Target) -> Launch:
        backend, setup, timeouts = target.backend, target.setup, self.settings.timeouts
        folder, ranks = self.folder(target), setup.tensor_parallel
        self._check_memory(target, folder)
        patience = 0 if self._waited_in_vain else timeouts.cards
        self._waited_in_vain = True
        try:
            devices = self._held.enter_context(backend.claim_devices(ranks, patience, self._say))
        except DevicesBusy as busy:
            raise StartFailed(Breakdown(kind="start", cause=str(busy))) from busy
        self._waited_in_vain = False
        environment = {**target.environment, **devices}
        if self.debugging:
            environment = _PATIENT_VLLM | environment
        if target.model.env:
            environment |= CONTAINED
        if target.executor:
            environment["OMP_NUM_THREADS"] = str(max(1, self._services.threads // ranks))
        grace = backend.stop_timeout
        if target.forks:  # only its own children need telling
            grace = _GRACE if ranks > 1 or target.server or setup.multimodal else 0
        return Launch(
            name=target.id,
            journal=self.journal,
            launcher=self._launcher(target),
            kind=setup.kind,
            arguments=engine_arguments(target, folder),
            environment=environment,
            forks=target.forks,
            preparations={
                "rendezvous": backend.env_rendezvous,
                "forks": target.forks,
                "forks_with_images": target.forks and setup.multimodal,
            },
            grace=grace,
            compilations=backend.compilations,
            volume_variable=backend.volume_variable,
            pads_by_blocks=backend.pads_by_blocks(setup),
            block=setup.shapes.block,
            warmup=setup.shapes.warmup if setup.mode is Mode.STATIC else (),
            start_timeout=timeouts.start or backend.start_timeout,
            step_timeout=timeouts.step or backend.step_timeout,
        )

    def _launcher(self, target: Target) -> Path:
        if target.model.env or target.patched:
            return self._services.launcher_with(target.backend, target.model.env, target.patched)
        return self._services.launcher(target.backend)

    def _check_memory(self, target: Target, folder: Path) -> None:
        need = memory_for(
            contents.float32_size(folder) // (1 if target.setup.dtype == "float32" else 2)
        )
        if machine.free_memory() < need:
            self.references.unload()
        if (free := machine.free_memory()) < need:
            self._say(
                f"{target.id} needs about {need / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free"
            )


def _confirm(target: Target, engine: RunningEngine) -> None:
    """The engine that runs must be the one that was asked for."""
    backend, setup, facts = target.backend, target.setup, engine.facts
    readings: list[tuple[str, object, object]] = [
        ("mode", setup.mode, backend.mode_that_ran(facts)),
        ("tensor-parallel size", setup.tensor_parallel, facts.tensor_parallel),
    ]
    if len(backend.dtypes) > 1:  # with only one, it need not be the one that vLLM reports
        readings.append(("dtype", setup.dtype, facts.dtype))
    if (wish := target.engine_args.get("async_scheduling")) is not None:
        words = {True: "on", False: "off"}
        readings.append(("async scheduling", words[bool(wish)], words[facts.async_scheduling]))
    for name, size in backend.sizes_that_ran(setup, facts).items():
        if target.tests_its_edges:
            readings.append((f"{name} size", getattr(setup.shapes, name), size))
    for what, asked, ran in readings:
        if ran != asked:
            cause = f"the {what} {asked} was asked for, and {ran or 'another'} ran: {facts}"
            raise StartFailed(Breakdown(kind="mode", cause=cause), engine.log())
    if problem := backend.start_problem(engine.log(whole=True)):
        raise StartFailed(Breakdown(kind="mode", cause=problem), engine.log())
    if target.executor and facts.executor != target.executor:
        raise NotAsAsked(f"vLLM fell back from the {target.executor} executor to {facts.executor}")
