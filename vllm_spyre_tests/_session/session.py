"""The one object through which pytest, `fuzz` and `--watch` plan, run and judge."""

import functools
from collections import defaultdict
from collections.abc import Iterable

from vllm_spyre_tests._base.log import log
from vllm_spyre_tests._config.settings import Settings
from vllm_spyre_tests._judge.directions import Pool, Pools
from vllm_spyre_tests._models import locate
from vllm_spyre_tests._plan.planning import beside, plan
from vllm_spyre_tests._plan.spec import EngineSpec, PluginSpec
from vllm_spyre_tests._processes import machine
from vllm_spyre_tests._processes.machine import memory_for
from vllm_spyre_tests._records.transcripts import Transcript
from vllm_spyre_tests._session.engines import Engines
from vllm_spyre_tests._session.recorder import Recorder
from vllm_spyre_tests._session.references import References
from vllm_spyre_tests._session.services import Services


class Session:
    """One process's share of a run: its plan, its engines and their references."""

    def __init__(self, settings: Settings, services: Services, record_only: bool = False) -> None:
        self.settings, self.services, self.record_only = settings, services, record_only
        self.references = References(services, settings.model_dir)
        self.engines = Engines(services, self.references)
        self.notices = dict.fromkeys(settings.notices)
        """For the summary, beside those of the tests."""
        self.pools: Pools = defaultdict(Pool)
        self._kept: dict[object, Transcript] = {}
        """Baselines and calibrations, which each engine spec runs once."""

    @functools.cached_property
    def specs(self) -> list[EngineSpec]:
        planned = plan(self.settings)
        return [*planned, *beside(planned, self.settings)]

    def spec_named_in(self, test_id: str) -> EngineSpec | None:
        """The planned one, from the id alone, which is all that xdist's controller has."""
        params = test_id.partition("[")[2].removesuffix("]") + "-"
        named = (spec for spec in self.specs if params.startswith(f"{spec.id}-"))
        return max(named, key=lambda spec: len(spec.id), default=None)

    def get_ready(self, selected: Iterable[EngineSpec]) -> None:
        """Fetch every model before any engine starts."""
        runnable = [spec for spec in dict.fromkeys(selected) if not spec.skip_reason]
        locate.make((spec.model.id for spec in runnable), self.settings.model_dir)
        for spec in (spec for spec in runnable if not spec.why_unusable):
            self.references.of_spec(spec)
            _ = spec.url or spec.folder
        chosen = (spec.backend for spec in runnable if not (spec.url or spec.rehearses))
        for notice in {notice: None for backend in chosen for notice in backend.notices()}:
            log.info(f"NOTICE: {notice}")

    def start_services(self, selected: Iterable[EngineSpec]) -> None:
        """Ahead of any fork or worker, so that all of them share these."""
        certain = (s for s in selected if not (s.skip_reason or s.url or s.rehearses))
        for backend in {spec.backend: None for spec in certain}:
            self.services.launcher(backend)
        self.services.reference().close()

    def recorder(self, spec: EngineSpec, test_id: str) -> Recorder:
        """For one test. The slow imports begin now, so that they overlap."""
        if not spec.url:
            self.engines.starter.launcher(spec)
        reference = self.references.of_spec(spec)
        compares = not (
            self.record_only or spec.model.liveness_only or isinstance(spec, PluginSpec)
        )
        if compares and machine.free_memory() > 3 * memory_for(reference.size):
            reference.preload()
        return Recorder(
            self.engines,
            spec,
            test_id,
            reference,
            self._kept,
            None if self.record_only else self.pools,
        )

    def close(self) -> None:
        self.engines.stop()
        self.services.close()
