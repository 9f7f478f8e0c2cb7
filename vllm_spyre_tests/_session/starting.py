"""After the kit starts an engine, it confirms that the engine is the one that was asked for.

The kit reads back the platform, the batching mode and the parallel sizes, and the dtype if the backend has
several. It also reads back the sizes that the engine got as arguments, which on Spyre leaves out
the block size and the warm-up shapes. The engine's tests fail if a value differs, though on the
backend `native` a platform may change a size that you did not give.

If an engine does not start, its tests fail if the backend lists the architecture as supported, and
otherwise skip with the cause. They also skip if the engine [refuses](#refusals) what they asked
for, or if vLLM falls back from the executor that was asked for.
"""

import contextlib
import functools
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from vllm_spyre_tests._backends import plugins
from vllm_spyre_tests._backends.base import DevicesBusy
from vllm_spyre_tests._base import secrets
from vllm_spyre_tests._base.log import log, task
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._models import contents
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._plan.switches import without_switch
from vllm_spyre_tests._plan.targets import Target
from vllm_spyre_tests._processes import machine, measuring, read_variables
from vllm_spyre_tests._processes.children import Child, ChildEnded
from vllm_spyre_tests._processes.containment import CONTAINED
from vllm_spyre_tests._processes.logs import EngineLogs
from vllm_spyre_tests._processes.machine import memory_for
from vllm_spyre_tests._records.crashes import Crash
from vllm_spyre_tests._records.transcripts import EngineFacts
from vllm_spyre_tests._session.references import References
from vllm_spyre_tests._session.refused_starts import EngineRefused, skip_if_refused
from vllm_spyre_tests._session.services import Services
from vllm_spyre_tests._vllm.arguments import engine_arguments, with_scratch
from vllm_spyre_tests._vllm.base import RunningEngine, Spawn, StartFailed
from vllm_spyre_tests._vllm.offline import OfflineEngine

_GRACE_SECONDS = 4.0
"""A forked engine with child processes gets this many seconds to stop."""
_BUSY_PAUSES = (2, 10, 30)
"""After a start that met a busy device, the kit waits this many seconds before each new try."""
_DEBUGGING_TIMEOUTS = dict.fromkeys(
    ["VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "VLLM_ENGINE_READY_TIMEOUT_S"], str(24 * 3600)
)
"""These variables raise vLLM's own timeouts to a day."""


class Starter:
    """This class claims devices, starts an engine's process, and reads back what it started."""

    def __init__(self, services: Services, references: References, logs: EngineLogs) -> None:
        self._services, self._references, self._logs = services, references, logs
        self.debugging = False
        """True if the user may keep a worker at a debugger's prompt for longer than vLLM waits."""
        self.refused_switches: dict[EngineSpec, list[str]] = {}
        """Each engine runs without these switches (the plugin's variables), which it refused."""
        self._announced: set[EngineSpec] = set()
        self._compile_caches: dict[EngineSpec, Path] = {}
        self._last_claim_failed = False
        """True after a claim of devices has failed. Until one succeeds, claims do not wait."""
        self._passing: dict[Path, str] = {}
        """Each of these launchers is needed only for one kind of engine, which the value names."""

    def launcher(self, spec: Target) -> Path:
        """Return the folder of the launcher, the process that starts this target's engine."""
        if isinstance(spec, EngineSpec) and spec.needs_a_fresh_import:
            variables = spec.without_speedups(spec.backend.import_environment(), os.environ)
            variables |= spec.model.env
            imports_vllm = spec.options.no_speedups and spec.backend.forks_engines
            if imports_vllm:  # Both starts share one import, which sees the engine's variables.
                variables |= spec.environment | self._own_compile_caches(spec)
            launcher = self._services.launcher_with(
                spec.backend, variables, spec.variables_digest, imports_vllm
            )
        else:
            launcher = self._services.launcher(spec.backend)
        if kind := _passing_kind(spec):
            self._passing[launcher] = kind
        return launcher

    def start(self, spec: EngineSpec, resources: contextlib.ExitStack) -> RunningEngine:
        """Start and confirm the engine. Closing `resources` stops it and frees its devices."""
        is_first = spec not in self._announced
        self._announced.add(spec)
        for launcher, kind in list(self._passing.items()):
            if kind != _passing_kind(spec):
                del self._passing[launcher]
                self._services.end_launcher(launcher)
        with task(f"starting {spec.id}", is_announced=is_first):
            if self._has_a_switch_that_was_read(spec):
                # Without its combination, it is started as any engine with variables is.
                spec = replace(spec, combination={})
            spec, engine = self._construct_without_refused_switches(spec, resources)
        resources.callback(engine.close)
        if os.environ.get(measuring.VARIABLE):  # The processes must write their last coverage data.
            resources.callback(time.sleep, 3 * measuring.PERIOD)
        if child := getattr(engine, "child", None):  # An external server has no process here.
            _confirm_as_asked(spec, engine.facts, child)
        self._logs.mark()
        return engine

    def _has_a_switch_that_was_read(self, spec: EngineSpec) -> bool:
        """Say whether the launcher has read one of the engine's switches as it imported vLLM."""
        if not (spec.options.env and spec.forks):
            return False
        from vllm_spyre_tests._vllm.server import SERVER_MODULES

        modules = SERVER_MODULES if spec.server else ()
        child = Child(self.launcher(spec), read_variables.MAIN, {}, grace=0, preload=modules)
        with contextlib.closing(child), contextlib.suppress(ChildEnded, TimeoutError):
            return bool(spec.options.env.keys() & child.receive(spec.start_timeout))
        return True

    def _construct_without_refused_switches(
        self, asked: EngineSpec, resources: contextlib.ExitStack
    ) -> tuple[EngineSpec, RunningEngine]:
        """Start the engine. If it refuses one of several switches, start it without that one.

        If it refuses the only switch that is left, its tests skip.
        """
        refused = self.refused_switches.setdefault(asked, [])
        while True:
            spec = functools.reduce(without_switch, refused, asked)
            try:
                return spec, self._construct_or_skip(spec, resources)
            except EngineRefused as skip:
                switches = [name for name in spec.options.may_refuse if spec.sets(name)]
                if len(switches) < 2 or not skip.subject or skip.subject not in switches:
                    raise
                log.info(f"{skip}. Starting {asked.id} without it")
                refused.append(skip.subject)
            resources.close()

    def _construct_or_skip(
        self, spec: EngineSpec, resources: contextlib.ExitStack
    ) -> RunningEngine:
        try:
            return self._construct_with_retries(spec, resources)
        except StartFailed as failure:
            if not isinstance(failure.__cause__, DevicesBusy):
                skip_if_refused(spec, failure)
            raise

    def _construct_with_retries(
        self, spec: EngineSpec, resources: contextlib.ExitStack
    ) -> RunningEngine:
        """Start the engine with retries, since a device can stay busy after its holder left."""
        for pause in _BUSY_PAUSES:
            try:
                return self._construct(spec, resources)
            except StartFailed as failure:
                if not spec.backend.met_busy_device(failure.log):
                    raise
            resources.close()
            log.info(f"a device was busy: starting {spec.id} again in {pause} s")
            time.sleep(pause)
        return self._construct(spec, resources)

    def _construct(self, spec: EngineSpec, resources: contextlib.ExitStack) -> RunningEngine:
        # The kit's HTTP clients are imported late, because openai is slow to load.
        if spec.is_external:
            from vllm_spyre_tests._session.external_server import KeyHidingServer

            return KeyHidingServer(spec, self._references.of_spec(spec))
        secrets.remember(os.environ, spec.environment, engine_arguments(spec))
        # The launcher removes its folder, even if this process is killed.
        folder = tempfile.TemporaryDirectory(dir=self.launcher(spec), ignore_cleanup_errors=True)
        scratch = Path(resources.enter_context(folder))
        if spec.server:
            from vllm_spyre_tests._vllm.server import OwnServer

            return OwnServer(spec, FEATURES, self._spawner(spec, resources, scratch), scratch)

        def start_one(one_spec: EngineSpec) -> OfflineEngine:
            spawn = self._spawner(one_spec, resources, scratch)
            return OfflineEngine(one_spec, FEATURES, spawn, scratch)

        deployments = (feature.start_offline(spec, start_one, scratch) for feature in FEATURES)
        return next(filter(None, deployments), None) or start_one(spec)

    def _spawner(self, spec: EngineSpec, resources: contextlib.ExitStack, scratch: Path) -> Spawn:
        """Claim the devices, and return a function that starts the engine's process on them."""
        self._check_memory(spec)
        environment = with_scratch(spec.environment, scratch) | self._claim_devices(spec, resources)
        ranks = spec.ranks
        if self.debugging:
            environment = _DEBUGGING_TIMEOUTS | environment
        if spec.options.no_speedups:
            environment |= self._own_compile_caches(spec)
        if spec.model.env:
            environment |= CONTAINED  # The model's variables must not take vLLM off loopback.
        if ranks > 1:
            environment["OMP_NUM_THREADS"] = str(max(1, self._services.threads // ranks))
        grace = spec.backend.stop_timeout
        if spec.forks:  # A fork needs time to stop only if its workers have shared memory to free.
            grace = _GRACE_SECONDS if ranks > 1 or spec.setup.multimodal else 0
            grace = _GRACE_SECONDS if "distributed_executor_backend" in spec.engine_args else grace
        return lambda main, more, preload: Child(
            self.launcher(spec), main, {**environment, **more}, grace, preload, self._logs, spec.id
        )

    def _own_compile_caches(self, spec: EngineSpec) -> dict[str, str]:
        """Return the variables for compile caches that only this engine's starts share."""
        if spec not in self._compile_caches:  # The launcher removes the folder with its own.
            parent = self._services.launcher(spec.backend)
            self._compile_caches[spec] = Path(tempfile.mkdtemp(dir=parent))
        folders = {name: self._compile_caches[spec] / name for name in spec.backend.compile_caches}
        for folder in folders.values():
            folder.mkdir(exist_ok=True)
        return {name: str(folder) for name, folder in folders.items()}

    def _claim_devices(self, spec: EngineSpec, resources: contextlib.ExitStack) -> dict[str, str]:
        """Claim the engine's devices until `resources` closes, and return their variables."""
        timeout = 0 if self._last_claim_failed else spec.settings.timeouts.cards
        self._last_claim_failed = True
        try:
            claim = spec.backend.claim_devices(spec.ranks, timeout, log.info)
            devices = resources.enter_context(claim)
        except DevicesBusy as busy:
            raise StartFailed(Crash(kind="start", cause=str(busy))) from busy
        self._last_claim_failed = False
        return dict(devices)

    def _check_memory(self, spec: EngineSpec) -> None:
        """Unload the references if the engine may not fit, and log it if memory is still short."""
        size = contents.float32_size(spec.folder) // (1 if spec.setup.dtype == "float32" else 2)
        if machine.free_memory() < (need := memory_for(size)):
            self._references.unload()
        if (free := machine.free_memory()) < need:
            log.info(f"{spec.id} needs about {need / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free")


def _passing_kind(spec: Target) -> str:
    """Name the kind of engine, if its launcher should give its memory back once those are over.

    A rehearsal is a run on CPU of a backend that nobody chose.
    """
    if spec.is_rehearsal:
        return "rehearsal"
    return "no_speedups" if isinstance(spec, EngineSpec) and spec.options.no_speedups else ""


def _confirm_as_asked(spec: EngineSpec, facts: EngineFacts, child: Child) -> None:
    """Raise an error unless the engine that runs is the one that was asked for.

    A `bare` engine chooses its own sizes and mode. A backend that `fits_itself` lets the platform
    change a size. Any mismatch has the kind "mode".
    """
    backend, setup = spec.backend, spec.setup
    if plugins.was_passed_over(backend.plugin, facts.platform):
        cause = (
            f"vLLM ran on {facts.platform}, and not on {backend.plugin}. It passes over a plugin "
            "that raises as it loads, or that VLLM_PLUGINS leaves out"
        )
        raise StartFailed(Crash(kind="mode", cause=cause), child.log())
    on_off = {True: "on", False: "off"}
    readings: list[tuple[str, object, object]] = []
    # An encoder has no cache, so vLLM itself overrules a platform that insists on chunks.
    if not (setup.bare or (backend.fits_itself and setup.kind != "decoder") or spec.takes_any_mode):
        readings.append(("mode", setup.mode, backend.mode_that_ran(facts)))
    elif spec.engine_args.get("enable_prefix_caching") is False:
        readings.append(("prefix caching", "off", on_off[facts.prefix_caching]))
    readings.append(("tensor-parallel size", setup.tensor_parallel, facts.tensor_parallel))
    readings += [reading for feature in FEATURES for reading in feature.read_back(spec, facts)]
    dtype = spec.engine_args.get("dtype") if setup.bare else setup.dtype
    # If a backend declares only one dtype, it need not be the one that vLLM reports.
    if dtype and (len(backend.dtypes) > 1 or backend.fits_itself):
        readings.append(("dtype", dtype, facts.dtype))
    if (wants_async := spec.engine_args.get("async_scheduling")) is not None:
        readings.append(
            ("async scheduling", on_off[bool(wants_async)], on_off[facts.async_scheduling])
        )
    # A test that uses the fixture `vllm_runner` derives no lengths from the engine's sizes.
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
