"""One test's use of an engine: what it runs is kept, and judged when it ends."""

import contextlib
import functools
import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from packaging.utils import canonicalize_name

from vllm_spyre_tests._backends import plugins
from vllm_spyre_tests._backends.base import installed_version
from vllm_spyre_tests._base.errors import NoReference, NoRoom
from vllm_spyre_tests._base.log import log
from vllm_spyre_tests._base.secrets import without_secrets
from vllm_spyre_tests._base.terms import Tolerance
from vllm_spyre_tests._features.speculation import Speculation
from vllm_spyre_tests._judge import registry
from vllm_spyre_tests._judge.directions import Pools
from vllm_spyre_tests._judge.limits import is_calibrated
from vllm_spyre_tests._judge.transcript import Judge
from vllm_spyre_tests._judge.verdict import decide, unjudgeable
from vllm_spyre_tests._plan import switches
from vllm_spyre_tests._plan.selection import Test
from vllm_spyre_tests._plan.spec import EngineSpec, PluginSpec
from vllm_spyre_tests._plan.variations import with_variables
from vllm_spyre_tests._records.findings import Inspection
from vllm_spyre_tests._records.recordings import LIBRARIES, Claims, Recording
from vllm_spyre_tests._records.scenarios import Request
from vllm_spyre_tests._records.transcripts import EngineFacts, Transcript
from vllm_spyre_tests._records.verdicts import Judgement, Verdict
from vllm_spyre_tests._reference.client import Reference
from vllm_spyre_tests._session import inspections
from vllm_spyre_tests._session.engines import Engines
from vllm_spyre_tests._session.extra_requests import calibration_requests, probe_requests
from vllm_spyre_tests._session.prompts import Prompts
from vllm_spyre_tests._session.refused_starts import NotAsAsked, started_with
from vllm_spyre_tests._session.shutdown import inspect_the_end
from vllm_spyre_tests._vllm.base import NoAnswer, StartFailed

T = TypeVar("T")


class EngineStopped(Exception):
    """Ends the test. The transcript with the crash is on record."""


class Recorder:
    """Runs a test's scenarios, and keeps their transcripts."""

    def __init__(
        self,
        engines: Engines,
        spec: EngineSpec,
        test_id: str,
        reference: Reference,
        kept: dict[object, Transcript],
        pools: Pools | None,
    ) -> None:
        """Without `pools`, the test is only recorded."""
        self._engines, self._asked, self._kept = engines, spec, kept
        self.spec, self.reference = spec, reference
        weights = None if isinstance(spec, PluginSpec) else reference.weights
        self._blank = blank_recording(spec, test_id).but(weights=weights)
        self.judge = (
            None
            if pools is None
            else Judge(self._blank.claims, reference, pools[self._blank.engine])
        )
        self.transcripts: list[Transcript] = []
        self._inspections: list[Inspection] = []
        self.changed_variables: Callable[[], Mapping[str, str | None]] = dict
        """Those that the test has changed for its engine, which is then started anew."""
        self._calibration: Transcript | None = None

    @functools.cached_property
    def sized(self) -> EngineSpec:
        """The spec with the sizes, mode and dtype that it really has. Asking may start the engine."""
        if self.spec.setup.bare:
            self.start()
        spec, engines = self.spec, self._engines
        if spec.backend.fits_itself and spec.starts and spec not in engines.facts:
            with contextlib.suppress(StartFailed, NotAsAsked):  # the test's first run tells of it
                engines.start(spec)
        facts = engines.facts.get(spec)
        if not facts or (setup := spec.setup_that_ran(facts)) is spec.setup:
            return spec
        sized = replace(spec, setup=setup)
        claims = blank_recording(sized, "").claims
        self._blank = self._blank.but(shapes=sized.setup.shapes, claims=claims)
        self.judge = self.judge and Judge(claims, self.reference, self.judge.pool)
        return sized

    def inspect(self, subject: inspections.Subject) -> None:
        engines, spec = self._engines, self.spec
        if subject == "shutdown":
            self.probe()
            self.start()
            self._inspections += inspect_the_end(engines, self.spec)
            return
        if subject == "sizes":
            found = inspections.of_sizes(spec, self.start(), engines.start_logs.get(spec, ""))
        else:
            found = inspections.of_the_plugin(engines.starter, spec, subject)
        self._inspections.append(found)

    def start(self) -> EngineFacts:
        self._follow_the_variables()
        try:
            self._engines.start(self.spec)
        except StartFailed as failure:
            self._keep(Transcript(requests=(), crash=failure.crash))
        return self._engines.facts[self.spec]

    def run(self, requests: Sequence[Request]) -> Transcript:
        self._prepare(requests)
        return self._keep(self._ask(requests, "scenario"))

    def baseline(self, requests: Sequence[Request]) -> Transcript:
        self._prepare(requests)
        key = (self.spec, *(request.model_dump_json() for request in requests))
        self._kept[key] = self._keep(self._kept.get(key) or self._ask(requests, "baseline"))
        return self._kept[key]

    def calibrate(self, images: bool = False) -> Transcript | None:
        """Measure the engine's noise, once for each spec, if the limits need it."""
        if not is_calibrated(self._blank.claims, self.spec.setup.kind):
            return None
        if not (transcript := self._kept.get((self.spec, images))):
            prompts = Prompts(self.reference, "calibration")
            transcript = self._ask(calibration_requests(self.sized, prompts, images), "calibration")
        if not transcript.crash:
            self._kept[self.spec, images] = transcript.but(compilations=())  # they are told once
            self._calibration = transcript
            if self.judge:
                self.judge.calibrate(transcript)
        return transcript

    def probe(self, every_slot: bool = False) -> None:
        """Send plain requests, which go wrong if the test has left something behind."""
        due = self.transcripts and self.transcripts[-1].role != "probe"
        if due and self.spec.setup.kind == "decoder":
            prompts = Prompts(self.reference, "probe")
            every_slot &= not self.spec.setup.bare  # it may have hundreds
            requests = probe_requests(self.sized, self.transcripts, prompts, every_slot)
            self.transcripts.append(self._ask(requests, "probe"))

    def recording(self) -> Recording:
        refused = self._engines.starter.refused_switches.get(self.spec, ())
        notices = [f"{self.spec.id} refused {name}, and ran without it" for name in refused]
        return self._blank.but(
            notices=(*self._blank.notices, *notices),
            switches={
                name: on and name not in refused for name, on in self._blank.switches.items()
            },
            transcripts=self.transcripts,
            inspections=self._inspections,
            calibration=self._calibration,
            facts=self._engines.facts.get(self.spec),
        )

    def judgement(self, transcript: Transcript) -> Judgement:
        """Under `--record-only` it has no findings."""
        if not (judge := self.judge):
            return Judgement(transcript=transcript)
        return self._with_room(lambda: judge.judge(transcript))

    def verdict(self, recording: Recording) -> Verdict:
        try:
            return self._with_room(lambda: decide(recording, self.judge))
        except NoReference as error:
            return unjudgeable(recording, str(error))

    def finish(
        self,
        test: Test,
        ending: dict[str, Any],
        *,
        last: bool,
        last_expected_to_pass: bool,
    ) -> tuple[Recording, Verdict]:
        """Probe, judge, and stop an engine that the next test should not get.

        `ending` has the fields of `Recording` that the test's own end gives. After an engine's `last`
        test, and its last without a known failure, the probe fills every slot.
        """
        known, engines = test.known_failures(self.spec), self._engines
        spoiled = any(k.spoils_the_engine and not k.is_in_every_test for k in known)
        keeps_engine = known and (self.spec.backend.costly_starts or not spoiled)
        crashed = any(transcript.crash for transcript in self.transcripts)
        ran_through = not ending.keys() & {"skipped", "assertion", "error"}
        # Plain greedy requests leave nothing behind that they would not have shown themselves.
        needless = last and "basic" in test.marks
        if not (crashed or needless) and (keeps_engine or ran_through):
            try:
                self.probe(every_slot=last or last_expected_to_pass)
            except NoAnswer as reason:
                ending = {"inconclusive": str(reason), "unreadable": "answers", **ending}
        recording = self.recording().but(**ending)
        if last:
            engines.stop()  # a card is free while the reference works
        verdict = self.verdict(recording)

        if (failure := verdict.failure) and verdict.outcome == "failed":
            if failure.transcript.role == "baseline":  # the next test gets one from its new engine
                for key in [key for key, kept in self._kept.items() if kept.role == "baseline"]:
                    del self._kept[key]
            recording = recording.but(failed_with=failure.findings[0].kind)
        if verdict.outcome == "failed" or (known and not keeps_engine):
            engines.stop()  # what it left behind is not the next test's fault
        return recording, verdict

    def rerun(self, requests: Sequence[Request]) -> Judgement:
        """An experiment on a fresh engine, which is no part of the recording."""
        return self.judgement(self._engines.run_afresh(self.spec, requests))

    def _with_room(self, judging: Callable[[], T]) -> T:
        """If the reference does not fit beside the engines, they go, once their leaks have shown."""
        try:
            return judging()
        except NoRoom:
            if not self._engines.running:
                raise
        log.info("memory is short: stopping the engine for the reference (see --record-only)")
        self.probe()
        self._engines.stop()
        return judging()

    def _follow_the_variables(self) -> None:
        if (spec := with_variables(self._asked, self.changed_variables())) != self.spec:
            self.probe()  # the engine that it has used so far is about to go
            self.spec = spec

    def _prepare(self, requests: Sequence[Request]) -> None:
        self._follow_the_variables()
        images, _ = _has_images(requests), self.sized
        if self._calibration and (_has_images(self._calibration.requests) or not images):
            return
        transcript = self.calibrate(images)
        if transcript and transcript.crash:
            self._keep(transcript)

    def _ask(self, requests: Sequence[Request], role: str) -> Transcript:
        try:
            return self._engines.run(self.spec, requests).but(role=role)
        except NoAnswer as silence:
            if silence.transcript:
                self.transcripts.append(silence.transcript.but(role=role))
            raise

    def _keep(self, transcript: Transcript) -> Transcript:
        self.transcripts.append(transcript)
        if transcript.crash:
            raise EngineStopped(transcript.crash.cause)
        return transcript


def _has_images(requests: Sequence[Request]) -> bool:
    return any(request.images for request in requests)


@functools.cache
def versions(plugin: str, *others: str) -> dict[str, str]:
    """Theirs, with those of the kit, vLLM, and the libraries of the plugin and the reference."""
    under = plugins.libraries_under(plugin)
    names = dict.fromkeys(["vllm-spyre-tests", plugin, *under, *others, "vllm", *LIBRARIES])
    found = {name: version for name in names if (version := installed_version(name))}
    return {"python": platform.python_version(), **found}


def blank_recording(spec: EngineSpec, test_id: str) -> Recording:
    model, backend = spec.model, spec.backend
    outer = backend.tolerance(spec.setup, spec.quantized) or Tolerance()
    at_fault = {known.where.plugin for known in spec.known_failures}
    given = spec.environment if spec.starts else {}
    named = spec.selectors.get("model", spec.subject)
    return Recording(
        id=test_id,
        backend=backend.name,
        hardware=backend.hardware,
        mode=spec.mode_name,
        model=spec.subject,
        architecture="" if isinstance(spec, PluginSpec) else spec.architecture,
        variant="-".join(filter(None, [model.name, spec.variant])),
        shapes=spec.setup.shapes,
        versions=versions(backend.plugin, *sorted(at_fault - {canonicalize_name(backend.plugin)})),
        distribution=backend.plugin,
        notices=tuple(backend.notices()) if spec.starts else (),
        started_with=() if isinstance(spec, PluginSpec) else started_with(spec),
        server=spec.server,
        options=spec.options.but(
            env=without_secrets(spec.options.env),
            engine_args=without_secrets(spec.options.engine_args),
        ),
        planned_model="" if named == spec.subject else named,
        declined={} if spec.url else backend.declined,
        switches={name: name in given for name in switches.variables_of(backend.plugin)},
        claims=Claims(
            dtype=spec.setup.dtype,
            precision=spec.precision,
            precision_by_user=model.precision is not None,
            capabilities=tuple(sorted(spec.capabilities)),
            backend_probability=outer.probability,
            backend_pooling=outer.pooling,
            backend_noise=outer.noise,
            tolerance=model.tolerance,
            job_probability=spec.job_limit,
            min_p_last=backend.min_p_last,
            own_weights=model.reference is None,
            quantized=spec.quantized,
            liveness_only=model.liveness_only,
            drafter=Speculation.judged_drafter(spec),
            support=spec.support,
            may_refuse=None if spec.may_refuse is None else sorted(spec.may_refuse),
            unreadable=sorted(spec.unreadable),
            checks={
                name: declared.package
                for name, declared in registry.added().items()
                if backend.name in (declared.backends or [backend.name])
            },
        ),
    )
