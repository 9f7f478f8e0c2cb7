"""One test's use of an engine, all of it kept for the verdict."""

import functools
import platform
from collections.abc import Sequence

from packaging.utils import canonicalize_name

from vllm_spyre_tests._backends.base import installed_version
from vllm_spyre_tests._config.settings import Settings
from vllm_spyre_tests._data.adapters import Adapter
from vllm_spyre_tests._data.cases import LIBRARIES, Case, Criteria
from vllm_spyre_tests._data.known_failures import KnownFailure
from vllm_spyre_tests._data.scenarios import Request
from vllm_spyre_tests._data.terms import Tolerance
from vllm_spyre_tests._data.transcripts import EngineFacts, Transcript
from vllm_spyre_tests._engines.base import NoAnswer, StartFailed
from vllm_spyre_tests._judge.limits import is_calibrated
from vllm_spyre_tests._judge.transcript import Judge
from vllm_spyre_tests._models import contents
from vllm_spyre_tests._models.adapters import products_of
from vllm_spyre_tests._runs import calibration, probe
from vllm_spyre_tests._runs.host import EngineHost
from vllm_spyre_tests._runs.prompts import Prompts
from vllm_spyre_tests._runs.targets import Target

_RANKS = (8, 16, 2, 8)


class EngineStopped(Exception):
    """Ends the test. The transcript with the breakdown is on record."""


@functools.cache
def versions(*distributions: str) -> dict[str, str]:
    """Theirs, with those of the kit, vLLM and the reference's libraries."""
    names = dict.fromkeys(["vllm-spyre-tests", *distributions, "vllm", *LIBRARIES])
    found = {name: version for name in names if (version := installed_version(name))}
    return {"python": platform.python_version(), **found}


def known_failures_on(target: Target, settings: Settings) -> list[KnownFailure]:
    """None for a running server, whose plugin need not be the one installed here."""
    if target.url:
        return []
    return settings.known_failures.on(target.backend, target.setup, target.model.id)


def blank_case(host: EngineHost, target: Target, case_id: str) -> Case:
    model, backend = target.model, target.backend
    outer = backend.tolerance(target.setup, target.quantized) or Tolerance()
    at_fault = {known.where.plugin for known in known_failures_on(target, host.settings)}
    return Case(
        id=case_id,
        backend=backend.name,
        mode=target.mode_name,
        model=model.id,
        variant="-".join(filter(None, [model.name, target.variant])),
        shapes=target.setup.shapes,
        versions=versions(backend.plugin, *sorted(at_fault - {canonicalize_name(backend.plugin)})),
        distribution=backend.plugin,
        notices=() if target.skip_reason or target.url else tuple(backend.notices()),
        criteria=Criteria(
            dtype=target.setup.dtype,
            precision=target.precision,
            precision_by_user=model.precision is not None,
            capabilities=tuple(sorted(target.capabilities)),
            backend_probability=outer.probability,
            backend_pooling=outer.pooling,
            tolerance=model.tolerance,
            job_probability=host.settings.job_limits[target.quantized],
            min_p_last=backend.min_p_last,
            own_weights=model.reference is None,
            quantized=target.quantized,
            liveness_only=model.liveness_only,
        ),
    )


class Recording:
    """Runs a test's scenarios, and keeps their transcripts."""

    def __init__(self, host: EngineHost, target: Target, case_id: str) -> None:
        self._host, self._asked, self.target = host, target, target
        host.prepare(target)
        self.reference = host.reference(target)
        self._blank = blank_case(host, target, case_id).but(weights=self.reference.weights)
        self.judge = None if host.record_only else Judge(self._blank.criteria, self.reference)
        self.transcripts: list[Transcript] = []
        self._calibration: Transcript | None = None
        host.before_giving_way = self.probe

    def run(self, requests: Sequence[Request]) -> Transcript:
        self._prepare(requests)
        return self._keep(self._ask(requests, "scenario"))

    def baseline(self, requests: Sequence[Request]) -> Transcript:
        self._prepare(requests)
        key = (self.target, *(request.model_dump_json() for request in requests))
        transcript = self._host.baselines.get(key)
        if not transcript:
            transcript = self._ask(requests, "baseline")
        self._host.baselines[key] = self._keep(transcript)
        return transcript

    def calibrate(self, images: bool = False) -> Transcript | None:
        """Measure the engine's noise, once for each configuration, if the limits need it."""
        target = self.target
        if not is_calibrated(self._blank.criteria, target.setup.kind):
            return None
        transcript = self._host.calibrations.get((target, images))
        if not transcript:
            requests = calibration.requests_for(
                target, Prompts(self.reference, "calibration"), images
            )
            transcript = self._ask(requests, "calibration")
        if not transcript.breakdown:
            self._host.calibrations[target, images] = transcript.but(compilations=())  # told once
            self._calibration = transcript
            if self.judge:
                self.judge.calibrate(transcript)
        return transcript

    def probe(self, every_slot: bool = False) -> None:
        due = self.transcripts and self.transcripts[-1].role != "probe"
        if due and self.target.setup.kind == "decoder":
            prompts = Prompts(self.reference, "probe")
            requests = probe.requests_for(self.target, self.transcripts, prompts, every_slot)
            self.transcripts.append(self._ask(requests, "probe"))

    def start(self) -> EngineFacts:
        self._follow_the_variables()
        try:
            return self._host.start(self.target).facts
        except StartFailed:
            self._keep(self._host.run(self.target, ()))
            raise

    def adapters(self) -> list[Adapter]:
        own = [Adapter(folder=folder) for folder in self.target.model.adapters]
        if self.target.url or not products_of(self._host.folder(self.target)):
            return own
        return [*own, *(Adapter(seed=n, rank=rank) for n, rank in enumerate(_RANKS))]

    def window(self) -> int | None:
        """Of a model whose attention slides, without starting its engine."""
        if self.target.url:
            return None
        window = contents.config(self._host.folder(self.target)).get("sliding_window")
        return window if isinstance(window, int) else None

    def failures_to_avoid(self) -> list[KnownFailure]:
        """A running server may have any plugin, and a random workload must not be what stops it."""
        if self.target.url:
            return self._host.settings.known_failures.harmful
        return known_failures_on(self.target, self._host.settings)

    def case(self) -> Case:
        if not self.transcripts:
            return self._blank.but(calibration=self._calibration)
        return self._blank.but(
            transcripts=self.transcripts, calibration=self._calibration, facts=self._host.facts
        )

    def _follow_the_variables(self) -> None:
        target = self._host.own_engines.with_changed_variables(self._asked)
        if target is not self.target:
            self.probe()  # the engine that it has used so far is about to go
            self.target = target

    def _prepare(self, requests: Sequence[Request]) -> None:
        self._follow_the_variables()
        images = _has_images(requests)
        if self._calibration and (_has_images(self._calibration.requests) or not images):
            return
        transcript = self.calibrate(images)
        if transcript and transcript.breakdown:
            self._keep(transcript)

    def _ask(self, requests: Sequence[Request], role: str) -> Transcript:
        try:
            return self._host.run(self.target, requests).but(role=role)
        except NoAnswer as silence:
            if silence.transcript:
                self.transcripts.append(silence.transcript.but(role=role))
            raise

    def _keep(self, transcript: Transcript) -> Transcript:
        self.transcripts.append(transcript)
        if transcript.breakdown:
            raise EngineStopped(transcript.breakdown.cause)
        return transcript


def _has_images(requests: Sequence[Request]) -> bool:
    return any(request.images for request in requests)
