"""Pytest, `fuzz` and `--watch` all plan, run and judge through a `Session`."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence

from vllm_spyre_tests._base.checkouts import unmet_requirement
from vllm_spyre_tests._base.log import log
from vllm_spyre_tests._config.settings import Settings
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge.directions import ErrorPool, ErrorPools
from vllm_spyre_tests._models import generated, locate
from vllm_spyre_tests._plan.planning import engines_among, plan, whole_plan
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._plan.targets import Target
from vllm_spyre_tests._processes import machine
from vllm_spyre_tests._processes.machine import memory_for
from vllm_spyre_tests._records.coverage import Combinations
from vllm_spyre_tests._records.transcripts import Transcript
from vllm_spyre_tests._session.engines import Engines
from vllm_spyre_tests._session.recorder import EngineRecorder
from vllm_spyre_tests._session.references import References
from vllm_spyre_tests._session.services import Services


class Session:
    """One process's share of a run: its plan, its engines and their Hugging Face references."""

    def __init__(self, settings: Settings, services: Services, record_only: bool = False) -> None:
        self.settings, self.services, self.record_only = settings, services, record_only
        self.references = References(services, settings.model_dir)
        self.engines = Engines(services, self.references)
        self.notices = dict.fromkeys(settings.notices)
        """The summary shows these notices beside those of the tests."""
        self.pools: ErrorPools = defaultdict(ErrorPool)
        """This gathers each engine's differences from the reference, for `_judge/directions.py`."""
        self._cached_transcripts: dict[object, Transcript] = {}
        """Each engine runs these only once: baselines to compare with, and noise measurements."""

    @functools.cached_property
    def specs(self) -> list[EngineSpec]:
        """These are the engines that the settings ask for."""
        return plan(self.settings, FEATURES)

    @functools.cached_property
    def _whole_plan(self) -> tuple[list[Target], list[Combinations]]:
        return whole_plan(self.specs, self.settings)

    @property
    def targets(self) -> list[Target]:
        """A pytest run has these targets: the engines of `specs`, those of each backend's covering
        array, and each plugin's source.
        """
        return self._whole_plan[0]

    @property
    def combinations(self) -> list[Combinations]:
        return self._whole_plan[1]

    def target_named_in(self, test_id: str) -> Target | None:
        """Find a test's planned target from its id, which is all that xdist's controller has."""
        params = test_id.partition("[")[2].removesuffix("]") + "-"
        named = (target for target in self.targets if params.startswith(f"{target.id}-"))
        return max(named, key=lambda target: len(target.id), default=None)

    def fetch_models(self, selected: Iterable[Target]) -> None:
        """Fetch every model before any engine starts."""
        runnable = [spec for spec in engines_among(dict.fromkeys(selected)) if not spec.skip_reason]
        self.make_models(runnable)
        for spec in (spec for spec in runnable if not spec.why_model_is_unusable):
            self.references.of_spec(spec)
            _ = spec.starts and spec.folder  # reading `folder` downloads the model
        generated.save_again(
            (spec.folder, layout) for spec in runnable if (layout := spec.options.saved_as)
        )
        chosen = {spec.backend: None for spec in runnable if spec.starts and not spec.is_rehearsal}
        notices = (n for b in chosen for n in (unmet_requirement(b.plugin), *b.notices()) if n)
        for notice in dict.fromkeys(notices):
            log.info(f"NOTICE: {notice}")

    def make_models(self, specs: Sequence[EngineSpec]) -> None:
        """Generate the models of these engines together, since each child process has to import."""
        originals = (spec.planned.model for spec in specs)
        usable = (spec.model for spec in specs if not spec.why_model_is_unusable)
        for models in (originals, usable):
            locate.make(((model.id, model.revision) for model in models), self.settings.model_dir)

    def start_services(self, selected: Iterable[Target]) -> None:
        """Start the launchers, which start engines, and the process that runs the references.

        This comes before any fork or xdist worker, so that all of those share them.
        """
        local = () if self.settings.base_url else selected
        starting = (target for target in local if not (target.skip_reason or target.is_rehearsal))
        for backend in {target.backend: None for target in starting}:
            self.services.launcher(backend)
        self.services.reference().close()  # this closes only the connection

    def recorder(self, spec: EngineSpec, test_id: str) -> EngineRecorder:
        """Make the object that runs and records one test's requests.

        vLLM begins to load now, and so does the reference if memory is free for three of its size.
        """
        if spec.starts:
            self.engines.starter.launcher(spec)
        reference = self.references.of_spec(spec)
        compares = not (self.record_only or spec.model.liveness_only)
        if compares and machine.free_memory() > 3 * memory_for(reference.size):
            reference.preload()
        pools = None if self.record_only else self.pools
        return EngineRecorder(
            self.engines, spec, test_id, reference, self._cached_transcripts, pools
        )

    def close(self) -> None:
        self.engines.stop()
        self.services.close()
