"""A recorder keeps what one test runs on an engine, and has it judged when the test ends.

Each scenario, which is a list of requests with their timing, gives a transcript of what came back.
The test's transcripts together make its recording. The judge compares them with the reference,
which is Hugging Face's model. A finding is one thing that is wrong, and a verdict is the test's
outcome.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeVar

from vllm_spyre_tests._base.errors import NoReference, NoRoom, UsageError
from vllm_spyre_tests._base.log import log
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge.directions import ErrorPools
from vllm_spyre_tests._judge.limits import is_calibrated
from vllm_spyre_tests._judge.transcript import Judge
from vllm_spyre_tests._judge.verdict import unjudgeable, verdict_of, verdict_or_raise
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
from vllm_spyre_tests._session.inspections import InspectionSubject, inspect_plugin, inspect_sizes
from vllm_spyre_tests._session.prompts import Prompts
from vllm_spyre_tests._session.refused_starts import EngineRefused
from vllm_spyre_tests._session.shutdown import inspect_shutdown
from vllm_spyre_tests._vllm.base import NoAnswer, StartFailed

T = TypeVar("T")
PlaceOnEngine = Literal["last", "last expected to pass", "earlier"]
"""This is a test's position among those of its engine. Tests with a known failure come last."""


class EngineStopped(Exception):
    """The engine crashed or did not start, which ends the test. The transcript is on record."""


class Recorder:
    """A recorder keeps what one test sees. This base class is for tests that need no engine."""

    def __init__(self, engines: Engines, target: Target, test_id: str) -> None:
        self._engines, self.target = engines, target
        self._blank = blank_recording(target, test_id)
        self._inspections: list[Inspection] = []
        self.transcripts: list[Transcript] = []

    def inspect(self, subject: InspectionSubject) -> None:
        if subject in ("sizes", "shutdown"):
            raise UsageError(f"a test marked `interface` has no engine, and so no {subject}")
        self._inspections.append(inspect_plugin(self._engines.starter, self.target, subject))

    def recording(self) -> Recording:
        return self._blank.but(transcripts=self.transcripts, inspections=self._inspections)

    def verdict(self, recording: Recording) -> Verdict:
        return verdict_of(recording, None, FEATURES)

    def finish(
        self, test: Test, ending: HowItEnded, fields: Mapping[str, Any], place: PlaceOnEngine
    ) -> tuple[Recording, Verdict]:
        """Judge the test. `fields` are more fields of its recording."""
        recording = self.recording().with_ending(ending).but(**fields)
        return recording, self.verdict(recording)


class EngineRecorder(Recorder):
    """This recorder runs a test's scenarios on an engine, and keeps their transcripts."""

    def __init__(
        self,
        engines: Engines,
        spec: EngineSpec,
        test_id: str,
        reference: Reference,
        cached_transcripts: dict[object, Transcript],
        pools: ErrorPools | None,
    ) -> None:
        """Tests share `cached_transcripts`, and `pools` of each engine's measured errors.

        Without `pools`, nothing is judged.
        """
        super().__init__(engines, spec, test_id)
        self._requested_spec, self._cached = spec, cached_transcripts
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
    def spec_that_ran(self) -> EngineSpec:
        """This spec has the sizes, mode and dtype that ran. Reading it may start the engine."""
        if self.spec.setup.bare:  # The engine chooses its own sizes, mode and dtype.
            self.start()
        spec, engines = self.spec, self._engines
        # With `fits_itself`, the platform may change a size. `facts` has what each start reported.
        if spec.backend.fits_itself and spec.starts and spec not in engines.facts:
            # The test's first run reports a start that failed.
            with contextlib.suppress(StartFailed, EngineRefused):
                engines.start(spec)
        facts = engines.facts.get(spec)
        if not facts or (setup := spec.setup_that_ran(facts)) is spec.setup:
            return spec
        spec_that_ran = replace(spec, setup=setup)
        claims = claims_of(spec_that_ran)
        self._blank = self._blank.but(shapes=spec_that_ran.setup.shapes, claims=claims)
        self.judge = self.judge and Judge(claims, self.reference, FEATURES, self.judge.pool)
        return spec_that_ran

    def inspect(self, subject: InspectionSubject) -> None:
        if subject == "shutdown":
            self.probe()
            self.start()
            self._inspections += inspect_shutdown(self._engines, self.spec)
        elif subject == "sizes":
            facts = self.start()
            start_log = self._engines.start(self.spec).start_log
            self._inspections.append(inspect_sizes(self.spec, facts, start_log))
        else:
            super().inspect(subject)

    def start(self) -> EngineFacts:
        self._apply_changed_variables()
        try:
            self._engines.start(self.spec)
        except StartFailed as failure:
            self._record(failure.transcript())
        return self._engines.facts[self.spec]

    def stop(self) -> None:
        self.probe()
        self._engines.stop()

    def run(self, requests: Sequence[Request]) -> Transcript:
        self._prepare(requests)
        return self._record(self._send(requests, "scenario"))

    def baseline(self, requests: Sequence[Request]) -> Transcript:
        """Run requests only to learn what they give. Each spec runs them once for all tests."""
        self._prepare(requests)
        key = (self.spec, *(request.model_dump_json() for request in requests))
        self._cached[key] = self._record(self._cached.get(key) or self._send(requests, "baseline"))
        return self._cached[key]

    def calibrate(self, images: bool = False) -> Transcript | None:
        """Measure the engine's rounding noise, once for each spec, if the tolerances need it."""
        if not is_calibrated(self._blank.claims, self.spec.setup.kind):
            return None
        if not (transcript := self._cached.get((self.spec, images))):
            prompts = Prompts(self.reference, "calibration")
            transcript = self._send(
                calibration_requests(self.spec_that_ran, prompts, images), "calibration"
            )
        if not transcript.crash:
            # A recompilation during the calibration is reported for this test alone.
            self._cached[self.spec, images] = transcript.but(compilations=())
            self._calibration = transcript
            if self.judge:
                self.judge.calibrate(transcript)
        return transcript

    def probe(self, every_slot: bool = False) -> None:
        """Send plain requests, which go wrong if the test has left something behind."""
        due = self.transcripts and self.transcripts[-1].role != "probe"
        if due and self.spec.setup.kind == "decoder":
            prompts = Prompts(self.reference, "probe")
            # A bare start is given no `max_num_seqs`, so it may have hundreds of slots.
            every_slot &= not self.spec.setup.bare
            requests = probe_requests(self.spec_that_ran, self.transcripts, prompts, every_slot)
            self.transcripts.append(self._send(requests, "probe"))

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
        """Judge one transcript. Under `--record-only` the judgement has no findings."""
        if not (judge := self.judge):
            return Judgement(transcript=transcript)
        return self._judge_within_memory(lambda: judge.judge(transcript))

    def verdict(self, recording: Recording) -> Verdict:
        try:
            return self._judge_within_memory(
                lambda: verdict_or_raise(recording, self.judge, FEATURES)
            )
        except NoReference as error:
            return unjudgeable(recording, str(error))

    def finish(
        self, test: Test, ending: HowItEnded, fields: Mapping[str, Any], place: PlaceOnEngine
    ) -> tuple[Recording, Verdict]:
        """Probe for leaks, judge the test, and stop an engine that the next test should not get."""
        known, engines = test.known_failures(self.spec), self._engines
        # A known leak, crash or hang calls for a new engine, unless every test would meet it.
        needs_restart = any(k.spoils_the_engine and not k.is_in_every_test for k in known)
        keeps_engine = known and (self.spec.backend.costly_starts or not needs_restart)
        crashed = any(transcript.crash for transcript in self.transcripts)
        ran_through = ending.skipped is None and not ending.has_raised
        # The `basic` test sends plain greedy requests, as a probe would.
        probe_is_needless = place == "last" and "basic" in test.marks
        if not (crashed or probe_is_needless) and (keeps_engine or ran_through):
            try:
                self.probe(every_slot=place != "earlier")
            except NoAnswer as reason:
                unanswered = HowItEnded(inconclusive=str(reason), unreadable="answers")
                ending = unanswered.but(**ending.compact())
        recording = self.recording().with_ending(ending).but(**fields)
        if place == "last":
            engines.stop()  # This frees the device while the reference works.
        verdict = self.verdict(recording)

        if (failure := verdict.failure) and verdict.outcome == "failed":
            if failure.transcript.role == "baseline":  # The next test's engine runs new baselines.
                for key in [key for key, kept in self._cached.items() if kept.role == "baseline"]:
                    del self._cached[key]
            recording = recording.but(failed_with=failure.findings[0].kind)
        if verdict.outcome == "failed" or (known and not keeps_engine):
            engines.stop()  # What this test left behind is not the next test's fault.
        return recording, verdict

    def rerun(self, requests: Sequence[Request]) -> Judgement:
        """Run and judge requests on a fresh engine, and keep them out of the recording."""
        return self.judgement(self._engines.run_on_fresh_engine(self.spec, requests))

    def _judge_within_memory(self, judging: Callable[[], T]) -> T:
        """Call `judging`. If memory is short, probe for leaks, stop the engine, and retry."""
        try:
            return judging()
        except NoRoom:
            if not self._engines.running:
                raise
        log.info("memory is short: stopping the engine for the reference (see --record-only)")
        self.stop()
        return judging()

    def _apply_changed_variables(self) -> None:
        """Switch to a spec with the environment variables that the test has changed."""
        if (spec := with_variables(self._requested_spec, self.changed_variables())) != self.spec:
            self.probe()  # The engine that the test has used so far is about to stop.
            self.spec = spec

    def _prepare(self, requests: Sequence[Request]) -> None:
        """Settle the spec, and calibrate unless a calibration already covers these requests."""
        self._apply_changed_variables()
        images = _has_images(requests)
        _ = self.spec_that_ran  # Reading it updates the judge and the recording.
        if self._calibration and (_has_images(self._calibration.requests) or not images):
            return
        transcript = self.calibrate(images)
        if transcript and transcript.crash:
            self._record(transcript)

    def _send(self, requests: Sequence[Request], role: str) -> Transcript:
        try:
            return self._engines.run(self.spec, requests).but(role=role)
        except NoAnswer as no_answer:
            if no_answer.transcript:
                self.transcripts.append(no_answer.transcript.but(role=role))
            raise

    def _record(self, transcript: Transcript) -> Transcript:
        """Add the transcript to the recording, and end the test if the engine crashed."""
        self.transcripts.append(transcript)
        if transcript.crash:
            raise EngineStopped(transcript.crash.cause)
        return transcript


def _has_images(requests: Sequence[Request]) -> bool:
    return any(request.images for request in requests)
