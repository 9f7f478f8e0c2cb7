"""From an engine spec to a running engine that is known to be the one asked for.

Its mode and its parallel sizes are read back, and its dtype if the backend has several. So are the
sizes that it got as arguments, which on Spyre leaves out the block and the warm-up shapes. Its
tests fail if one differs, though on `native` a platform may change a size that you did not give.

If an engine does not start, its tests fail if the backend claims the architecture, and otherwise
skip with the cause. They also skip if it [refuses](#refusals) what they asked for, or if vLLM falls
back from the executor that was asked for.
"""

import contextlib
import functools
import os
import tempfile
import time
from pathlib import Path

from vllm_spyre_tests._backends.base import Backend, DevicesBusy
from vllm_spyre_tests._base import secrets
from vllm_spyre_tests._base.log import log
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._models import contents
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._plan.switches import without_switch
from vllm_spyre_tests._plan.targets import Target
from vllm_spyre_tests._processes import machine, measuring
from vllm_spyre_tests._processes.children import Child
from vllm_spyre_tests._processes.containment import CONTAINED
from vllm_spyre_tests._processes.logs import EngineLogs
from vllm_spyre_tests._processes.machine import memory_for
from vllm_spyre_tests._records.transcripts import Crash, EngineFacts
from vllm_spyre_tests._session.references import References
from vllm_spyre_tests._session.refused_starts import EngineRefused, skip_if_refused
from vllm_spyre_tests._session.services import Services
from vllm_spyre_tests._vllm.arguments import engine_arguments, with_scratch
from vllm_spyre_tests._vllm.base import RunningEngine, Spawn, StartFailed
from vllm_spyre_tests._vllm.offline import OfflineEngine

_GRACE = 4.0
_BUSY_PAUSES = (2, 10, 30)
"""Seconds before each new try, after a start that met a busy device."""
_PATIENT_VLLM = dict.fromkeys(
    ["VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "VLLM_ENGINE_READY_TIMEOUT_S"], str(24 * 3600)
)


class Starter:
    """Claims devices, starts the process, and reads back what it started."""

    def __init__(self, services: Services, references: References, logs: EngineLogs) -> None:
        self._services, self._references, self._logs = services, references, logs
        self.debugging = False
        """The user may keep a worker at a prompt for longer than vLLM would wait for it."""
        self.refused_switches: dict[EngineSpec, list[str]] = {}
        """The switches that each engine runs without, because it refused them."""
        self._announced: set[EngineSpec] = set()
        self._waited_in_vain = False
        """Until devices are had again, each test looks for them once, and does not wait."""
        self._rehearsed: set[Backend] = set()
        """Their launchers are needed only until the rehearsals are over."""

    def launcher(self, spec: Target) -> Path:
        if spec.is_rehearsal:
            self._rehearsed.add(spec.backend)
        if isinstance(spec, EngineSpec) and spec.needs_a_fresh_import:
            return self._services.launcher_with(spec.backend, spec.model.env, spec.variables_digest)
        return self._services.launcher(spec.backend)

    def start(self, spec: EngineSpec, held: contextlib.ExitStack) -> RunningEngine:
        """Closing `held` stops the engine, and gives its devices back."""
        first, began = spec not in self._announced, time.monotonic()
        self._announced.add(spec)
        while self._rehearsed and not spec.is_rehearsal:
            self._services.end_launcher(self._rehearsed.pop())
        if first:
            log.info(f"starting {spec.id}")
        spec, engine = self._construct_what_it_takes(spec, held)
        held.callback(engine.close)
        if os.environ.get(measuring.VARIABLE):  # its processes have their last lines to write
            held.callback(time.sleep, 3 * measuring.PERIOD)
        if child := getattr(engine, "child", None):  # a running server is taken as it is
            _confirm(spec, engine.facts, child)
        self._logs.mark()
        if first and (took := time.monotonic() - began) > 30:
            log.info(f"started {spec.id} in {took:.0f} s")
        return engine

    def _construct_what_it_takes(
        self, asked: EngineSpec, held: contextlib.ExitStack
    ) -> tuple[EngineSpec, RunningEngine]:
        """If the engine refuses one of several switches, the others are still tried."""
        refused = self.refused_switches.setdefault(asked, [])
        while True:
            spec = functools.reduce(without_switch, refused, asked)
            try:
                return spec, self._construct_or_skip(spec, held)
            except EngineRefused as skip:
                switches = [name for name in spec.options.may_refuse if spec.sets(name)]
                if len(switches) < 2 or not skip.subject or skip.subject not in switches:
                    raise
                log.info(f"{skip}. Starting {asked.id} without it")
                refused.append(skip.subject)
            held.close()

    def _construct_or_skip(self, spec: EngineSpec, held: contextlib.ExitStack) -> RunningEngine:
        try:
            return self._construct_patiently(spec, held)
        except StartFailed as failure:
            if not isinstance(failure.__cause__, DevicesBusy):
                skip_if_refused(spec, failure)
            raise

    def _construct_patiently(self, spec: EngineSpec, held: contextlib.ExitStack) -> RunningEngine:
        """A device can stay busy for a while after its last holder has gone."""
        for pause in _BUSY_PAUSES:
            try:
                return self._construct(spec, held)
            except StartFailed as failure:
                if not spec.backend.met_busy_device(failure.log):
                    raise
            held.close()
            log.info(f"a device was busy: starting {spec.id} again in {pause} s")
            time.sleep(pause)
        return self._construct(spec, held)

    def _construct(self, spec: EngineSpec, held: contextlib.ExitStack) -> RunningEngine:
        # The modules of servers are imported late, because openai is slow to load.
        if spec.is_external:
            from vllm_spyre_tests._session.external_server import KeyHidingServer

            return KeyHidingServer(spec, self._references.of_spec(spec))
        secrets.remember(os.environ, spec.environment, engine_arguments(spec))
        # The launcher removes its folder, even if this process is killed.
        folder = tempfile.TemporaryDirectory(dir=self.launcher(spec), ignore_cleanup_errors=True)
        scratch = Path(held.enter_context(folder))
        if spec.server:
            from vllm_spyre_tests._vllm.server import OwnServer

            return OwnServer(spec, FEATURES, self._spawner(spec, held, scratch), scratch)

        def start_one(own: EngineSpec) -> OfflineEngine:
            engine = OfflineEngine(own, FEATURES, self._spawner(own, held, scratch), scratch)
            held.callback(engine.close)
            return engine

        deployments = (feature.start_offline(spec, start_one, scratch) for feature in FEATURES)
        return next(filter(None, deployments), None) or start_one(spec)

    def _spawner(self, spec: EngineSpec, held: contextlib.ExitStack, scratch: Path) -> Spawn:
        self._check_memory(spec)
        environment = with_scratch(spec.environment, scratch) | self._claim(spec, held)
        ranks = spec.ranks
        if self.debugging:
            environment = _PATIENT_VLLM | environment
        if spec.model.env:
            environment |= CONTAINED
        if ranks > 1:
            environment["OMP_NUM_THREADS"] = str(max(1, self._services.threads // ranks))
        grace = spec.backend.stop_timeout
        if spec.forks:  # only its own children need telling
            grace = _GRACE if ranks > 1 or spec.server or spec.setup.multimodal else 0
            grace = _GRACE if "distributed_executor_backend" in spec.engine_args else grace
        return lambda main, more, preload: Child(
            self.launcher(spec), main, {**environment, **more}, grace, preload, self._logs, spec.id
        )

    def _claim(self, spec: EngineSpec, held: contextlib.ExitStack) -> dict[str, str]:
        patience = 0 if self._waited_in_vain else spec.settings.timeouts.cards
        self._waited_in_vain = True
        try:
            claim = spec.backend.claim_devices(spec.ranks, patience, log.info)
            devices = held.enter_context(claim)
        except DevicesBusy as busy:
            raise StartFailed(Crash(kind="start", cause=str(busy))) from busy
        self._waited_in_vain = False
        return dict(devices)

    def _check_memory(self, spec: EngineSpec) -> None:
        size = contents.float32_size(spec.folder) // (1 if spec.setup.dtype == "float32" else 2)
        if machine.free_memory() < (need := memory_for(size)):
            self._references.unload()
        if (free := machine.free_memory()) < need:
            log.info(f"{spec.id} needs about {need / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")


def _confirm(spec: EngineSpec, facts: EngineFacts, child: Child) -> None:
    """The engine that runs must be the one that was asked for."""
    backend, setup = spec.backend, spec.setup
    words = {True: "on", False: "off"}
    readings: list[tuple[str, object, object]] = []
    # An encoder has no cache, so vLLM itself overrules a platform that insists on chunks.
    if not (setup.bare or (backend.fits_itself and setup.kind != "decoder") or spec.takes_any_mode):
        readings.append(("mode", setup.mode, backend.mode_that_ran(facts)))
    elif spec.engine_args.get("enable_prefix_caching") is False:
        readings.append(("prefix caching", "off", words[facts.prefix_caching]))
    readings.append(("tensor-parallel size", setup.tensor_parallel, facts.tensor_parallel))
    readings += [reading for feature in FEATURES for reading in feature.read_back(spec, facts)]
    dtype = spec.engine_args.get("dtype") if setup.bare else setup.dtype
    # Where a backend declares only one, it need not be the one that vLLM reports.
    if dtype and (len(backend.dtypes) > 1 or backend.fits_itself):
        readings.append(("dtype", dtype, facts.dtype))
    if (wish := spec.engine_args.get("async_scheduling")) is not None:
        readings.append(("async scheduling", words[bool(wish)], words[facts.async_scheduling]))
    if spec.purpose != "vllm_runner" and not setup.bare:
        shapes, sizes = spec.setup_that_ran(facts).shapes, backend.sizes_that_ran(setup, facts)
        readings += [(f"{name} size", getattr(shapes, name), size) for name, size in sizes.items()]
    for what, asked, ran in readings:
        if ran != asked:
            cause = f"the {what} {asked} was asked for, and {ran or 'another'} ran: {facts}"
            raise StartFailed(Crash(kind="mode", cause=cause), child.log())
    if problem := backend.start_problem(child.log(whole=True)):
        raise StartFailed(Crash(kind="mode", cause=problem), child.log())
    if spec.executor and facts.executor != spec.executor:
        reason = f"vLLM fell back from the {spec.executor} executor to {facts.executor}"
        raise EngineRefused(reason, "ray" if spec.executor == "ray" else None)
