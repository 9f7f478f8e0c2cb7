"""Runs rounds of requests on one engine, until its verdict is decided or its time is up."""

import contextlib
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from urllib.parse import urlsplit

from vllm_spyre_tests._base import intervals
from vllm_spyre_tests._base.log import log
from vllm_spyre_tests._plan.selection import Test
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._processes import machine
from vllm_spyre_tests._qualify.rounds import SAMPLES_PER_ROUND, Rounds
from vllm_spyre_tests._records.measurements import Measurement, Subject
from vllm_spyre_tests._report import figures
from vllm_spyre_tests._report.qualification import Qualification
from vllm_spyre_tests._session.recorder import EngineStopped
from vllm_spyre_tests._session.results import Results
from vllm_spyre_tests._session.session import Session
from vllm_spyre_tests._vllm.base import StartFailed

_SAMPLES_OF_THE_FORMAT = 32
_SAMPLES_IF_ONLY_RECORDED = 256
_ROUNDS: dict[Subject, tuple[int, int]] = {"speed": (6, 60), "invariance": (1, 4)}
"""A subject gets at least the first count, and up to the second while it is cheap or has a limit."""
_CHEAP_SECONDS = 10.0
_PROGRESS_SECONDS = 15
_TEST = Test(name="qualify", marks=frozenset(), needs=frozenset(), suite_file=None)


class Campaign:
    """After the first look at quality, the subjects take turns and share the time equally."""

    def __init__(self, session: Session, results: Results, spec: EngineSpec) -> None:
        self._session, self._results, self._spec = session, results, spec
        self._rounds, self._seconds = Counter[Subject](), defaultdict[Subject, float](float)
        self._engine: Qualification | None = None
        self._has_stopped = self._quality_is_decided = False

    def run(self, seconds: float) -> None:
        """The engine's start does not count against `seconds`."""
        spec, reference = self._spec, self._session.references.of_spec(self._spec)
        if spec.is_external:  # Its sizes are `slots` and `context`, and no warm-up shapes.
            mode = spec.backend.modes_for(spec.setup.kind)[-1]
            spec = replace(spec, setup=replace(spec.setup, mode=mode))
        began = time.monotonic()
        with contextlib.suppress(StartFailed):  # The first round reports it.
            self._session.engines.start(spec)
        self._common = self._measurement(None if spec.is_external else time.monotonic() - began)
        self._spec = spec = self._session.engines.fitted_to_a_running_server(spec)
        self._requests = Rounds(self._session.recorder(spec, "").spec_that_ran, reference)
        began = last_logged = time.monotonic()
        while (wanted := list(self._wanted())) and time.monotonic() - began < seconds:
            self._run_round(min(wanted, key=lambda subject: self._seconds[subject]))
            if time.monotonic() - last_logged > _PROGRESS_SECONDS:
                last_logged = time.monotonic()
                done = ", ".join(f"{count} of {subject}" for subject, count in self._rounds.items())
                log.info(f"{spec.id}: {last_logged - began:.0f} of {seconds:.0f} s; rounds: {done}")
        self._session.engines.stop()

    def _measurement(self, start_seconds: float | None) -> Measurement:
        spec, limits = self._spec, self._spec.settings.release_limits
        variables = {} if spec.is_external else os.environ | spec.environment
        claimed = spec.backend.batch_invariant and not spec.is_external
        if claimed or variables.get("VLLM_BATCH_INVARIANT") == "1":
            limits = limits.but(batch_invariant=True)
        where = f"the server at {urlsplit(spec.settings.base_url or '').hostname}"
        if not spec.is_external:
            devices = f" and {spec.ranks} x {spec.backend.hardware}"
            where = machine.description() + devices * (spec.backend.hardware != "cpu")
        return Measurement(
            subject="quality", limits=limits, start_seconds=start_seconds, machine=where
        )

    def _wanted(self) -> Iterator[Subject]:
        if self._has_stopped:
            return
        if not self._quality_is_decided:
            yield "quality"
        if self._rounds["quality"] * SAMPLES_PER_ROUND < intervals.FIRST_LOOK:
            return  # No verdict can be had before that.
        if self._engine and self._engine.wrong_rounds:
            return  # The speed of wrong answers is of no use.
        limits = self._common.limits
        has_a_limit = {
            "speed": any(getattr(limits, figure.name) for figure in figures.SPEED),
            "invariance": limits.batch_invariant,
        }
        for subject, (fewest, most) in _ROUNDS.items():
            wants_more = has_a_limit[subject] or self._seconds[subject] < _CHEAP_SECONDS
            applies = subject == "speed" or self._spec.setup.kind == "decoder"
            if applies and self._rounds[subject] < (most if wants_more else fewest):
                yield subject

    def _run_round(self, subject: Subject) -> None:
        spec, number, began = self._spec, self._rounds[subject] + 1, time.monotonic()
        recorder = self._session.recorder(spec, f"qualify[{spec.id}-{subject}{number}]")
        requests, fields = self._requests.draw(subject, number)
        drawn = number * SAMPLES_PER_ROUND
        if subject == "quality" and spec.precision != "float32":
            fields["costs_the_format"] = drawn <= _SAMPLES_OF_THE_FORMAT
        if subject == "speed" and not spec.is_external:
            fields["yardstick_seconds"] = machine.yardstick_seconds()
        try:
            recorder.run(requests)
        except EngineStopped:
            self._has_stopped = True
        recording = recorder.recording().but(
            measurement=self._common.but(subject=subject, inputs=self._requests.inputs, **fields),
            # A round need not show a known failure that every test of the suite shows.
            known_failures=[k.but(tests=(), sometimes=["*"]) for k in _TEST.known_failures(spec)],
            failures_of_other_versions=_TEST.failures_of_other_versions(spec),
        )
        recording = recording.but(notices=(*recording.notices, *self._requests.notices))
        self._results.add(recording, recorder.verdict(recording))
        self._engine = engine = self._results.tally.qualifications[recording.engine]
        self._rounds[subject] += 1
        self._seconds[subject] += time.monotonic() - began
        if subject != "quality":
            return
        if self._session.record_only:
            self._quality_is_decided = drawn >= _SAMPLES_IF_ONLY_RECORDED
        elif intervals.is_look(drawn):
            has_nothing = bool(engine.wrong_rounds) or not engine.quality
            self._quality_is_decided = has_nothing or engine.of_quality() != "cannot tell"
