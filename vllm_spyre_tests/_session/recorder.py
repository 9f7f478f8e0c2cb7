"""One test's use of an engine: what it runs is kept, and judged when it ends."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar

from vllm_spyre_tests._base.errors import NoReference, NoRoom, UsageError
from vllm_spyre_tests._base.log import log
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge.directions import Pools
from vllm_spyre_tests._judge.limits import is_calibrated
from vllm_spyre_tests._judge.transcript import Judge
from vllm_spyre_tests._judge.verdict import decide, unjudgeable, verdict_of
from vllm_spyre_tests._plan.selection import Test
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._plan.targets import Target
from vllm_spyre_tests._plan.variations import with_variables
from vllm_spyre_tests._records.findings import Inspection
from vllm_spyre_tests._records.recordings import HowItEnded, Recording
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import EngineFacts, Transcript
from vllm_spyre_tests._records.verdicts import Judgement, Verdict
from vllm_spyre_tests._reference.client import Reference
from vllm_spyre_tests._session.blank_recordings import blank_recording, claims_of
from vllm_spyre_tests._session.engines import Engines
from vllm_spyre_tests._session.extra_requests import calibration_requests, probe_requests
from vllm_spyre_tests._session.inspections import InspectionSubject, of_sizes, of_the_plugin
from vllm_spyre_tests._session.prompts import Prompts
from vllm_spyre_tests._session.refused_starts import EngineRefused
from vllm_spyre_tests._session.shutdown import inspect_the_end
from vllm_spyre_tests._vllm.base import NoAnswer, StartFailed

T = TypeVar("T")
Place = Literal["last", "last expected to pass", "earlier"]
"""Where a test stands among those of its engine. The tests with a known failure come at the end."""


class EngineStopped(Exception):
    """Ends the test. The transcript with the crash is on record."""


class Recorder:
    """Keeps what one test sees. This base class serves the tests that only read the plugin."""

    def __init__(self, engines: Engines, target: Target, test_id: str) -> None:
        self._engines, self.target = engines, target
        self._blank = blank_recording(target, test_id)
        self._inspections: list[Inspection] = []
        self.transcripts: list[Transcript] = []

    def inspect(self, subject: InspectionSubject) -> None:
        if subject in ("sizes", "shutdown"):
            raise UsageError(f"a test marked `interface` has no engine, and so no {subject}")
        self._inspections.append(of_the_plugin(self._engines.starter, self.target, subject))

    def recording(self) -> Recording:
        return self._blank.but(transcripts=self.transcripts, inspections=self._inspections)

    def verdict(self, recording: Recording) -> Verdict:
        return verdict_of(recording, None, FEATURES)

    def finish(
        self, test: Test, ending: HowItEnded, fields: Mapping[str, Any], place: Place
    ) -> tuple[Recording, Verdict]:
        """Judge the test. `fields` are more fields of its recording."""
        recording = self.recording().with_ending(ending).but(**fields)
        return recording, self.verdict(recording)


class EngineRecorder(Recorder):
    """Runs a test's scenarios on an engine, and keeps their transcripts."""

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
        super().__init__(engines, spec, test_id)
        self._asked, self._kept = spec, kept
        self.spec, self.reference = spec, reference
        self._blank = self._blank.but(weights=reference.weights)
        self.judge = (
            None
            if pools is None
            else Judge(self._blank.claims, reference, FEATURES, pools[self._blank.engine])
        )
        self.changed_variables: Callable[[], Mapping[str, str | None]] = dict
        """This returns the variables that the test has changed. The engine restarts with them."""
        self._calibration: Transcript | None = None

    @functools.cached_property
    def sized(self) -> EngineSpec:
        """The spec with the sizes, mode and dtype that it really has. Asking may start the engine."""
        if self.spec.setup.bare:
            self.start()
        spec, engines = self.spec, self._engines
        if spec.backend.fits_itself and spec.starts and spec not in engines.facts:
            with contextlib.suppress(
                StartFailed, EngineRefused
            ):  # the test's first run tells of it
                engines.start(spec)
        facts = engines.facts.get(spec)
        if not facts or (setup := spec.setup_that_ran(facts)) is spec.setup:
            return spec
        sized = replace(spec, setup=setup)
        claims = claims_of(sized)
        self._blank = self._blank.but(shapes=sized.setup.shapes, claims=claims)
        self.judge = self.judge and Judge(claims, self.reference, FEATURES, self.judge.pool)
        return sized

    def inspect(self, subject: InspectionSubject) -> None:
        if subject == "shutdown":
            self.probe()
            self.start()
            self._inspections += inspect_the_end(self._engines, self.spec)
        elif subject == "sizes":
            facts = self.start()
            log_of_the_start = self._engines.start(self.spec).start_log
            self._inspections.append(of_sizes(self.spec, facts, log_of_the_start))
        else:
            super().inspect(subject)

    def start(self) -> EngineFacts:
        self._follow_the_variables()
        try:
            self._engines.start(self.spec)
        except StartFailed as failure:
            self._keep(failure.transcript())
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
        return (
            super()
            .recording()
            .but(
                notices=(*self._blank.notices, *notices),
                switches={
                    name: on and name not in refused for name, on in self._blank.switches.items()
                },
                calibration=self._calibration,
                facts=self._engines.facts.get(self.spec),
            )
        )

    def judgement(self, transcript: Transcript) -> Judgement:
        """Under `--record-only` it has no findings."""
        if not (judge := self.judge):
            return Judgement(transcript=transcript)
        return self._with_room(lambda: judge.judge(transcript))

    def verdict(self, recording: Recording) -> Verdict:
        try:
            return self._with_room(lambda: decide(recording, self.judge, FEATURES))
        except NoReference as error:
            return unjudgeable(recording, str(error))

    def finish(
        self, test: Test, ending: HowItEnded, fields: Mapping[str, Any], place: Place
    ) -> tuple[Recording, Verdict]:
        """Probe for leaks, judge the test, and stop an engine that the next test should not get."""
        known, engines = test.known_failures(self.spec), self._engines
        spoiled = any(k.spoils_the_engine and not k.is_in_every_test for k in known)
        keeps_engine = known and (self.spec.backend.costly_starts or not spoiled)
        crashed = any(transcript.crash for transcript in self.transcripts)
        ran_through = ending.skipped is None and not ending.has_raised
        # Plain greedy requests leave nothing behind that they would not have shown themselves.
        needless = place == "last" and "basic" in test.marks
        if not (crashed or needless) and (keeps_engine or ran_through):
            try:
                self.probe(every_slot=place != "earlier")
            except NoAnswer as reason:
                unanswered = HowItEnded(inconclusive=str(reason), unreadable="answers")
                ending = unanswered.but(**ending.compact())
        recording = self.recording().with_ending(ending).but(**fields)
        if place == "last":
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
