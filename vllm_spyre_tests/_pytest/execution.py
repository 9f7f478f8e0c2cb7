"""The hooks around each test that takes the `engine` fixture.

The test gets a recorder, which keeps a transcript of each scenario (a list of timed requests) that
it runs. At the end those go into one recording, whose verdict becomes the test's outcome in pytest.
The verdict rests on the findings, which are the things that the kit's checks found wrong.
"""

import contextlib
import os
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.log import escape_for_terminal, task
from vllm_spyre_tests._base.secrets import hidden, without_key
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge.verdict import verdict_of
from vllm_spyre_tests._plan.ordering import last_tests_expected_to_pass
from vllm_spyre_tests._plan.planning import engines_among
from vllm_spyre_tests._plan.selection import SCENARIOS_MARKER, why_skip
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._plan.targets import Target
from vllm_spyre_tests._processes.services import when_orphaned
from vllm_spyre_tests._pytest.fixture import Inconclusive, judged_by
from vllm_spyre_tests._pytest.items import (
    FINDING_KINDS,
    input_of,
    is_of_the_array,
    planned,
    rerun_command,
    serialize_result,
    spec_of,
    test_of,
)
from vllm_spyre_tests._pytest.run import Run
from vllm_spyre_tests._pytest.variables import ChangedVariables
from vllm_spyre_tests._records.recordings import HowItEnded, Recording, SkipCause
from vllm_spyre_tests._records.verdicts import Verdict
from vllm_spyre_tests._report.repro import Repro
from vllm_spyre_tests._session import model_fit, scenario_fit
from vllm_spyre_tests._session.blank_recordings import blank_recording
from vllm_spyre_tests._session.recorder import (
    EngineRecorder,
    EngineStopped,
    PlaceOnEngine,
    Recorder,
)
from vllm_spyre_tests._session.refused_starts import EngineRefused
from vllm_spyre_tests._vllm.base import NoAnswer

_RECORDER = pytest.StashKey[Recorder]()
_JUDGED_COUNT = pytest.StashKey[int]()
"""The test's verdict covers this many of its transcripts."""
_RESULT = pytest.StashKey[tuple[Recording, Verdict]]()
_SKIP_CAUSE = pytest.StashKey[SkipCause]()
_REPRO = pytest.StashKey[Repro | None]()
_ERRORS_WITH_A_VERDICT = (Inconclusive, NoAnswer, EngineRefused)
"""If a fixture raises one of these, the test gets a verdict even though it has run nothing."""
_ENDINGS = (Exception, pytest.skip.Exception, pytest.fail.Exception)
"""These end a test and leave the run going. pytest's two do not derive from `Exception`."""


class Execution:
    """The hooks of a test's set-up, body and report."""

    def __init__(self, run: Run, variables: ChangedVariables) -> None:
        self._run, self._session, self._variables = run, run.session, variables
        self._runxfail: bool = run.config.getoption("runxfail")
        self._began = False
        self._next_target: Target | None = None
        self._last_expected_to_pass: set[pytest.Item] = set()
        self._with_distinct_copies: list[EngineSpec] = []

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._last_expected_to_pass = last_tests_expected_to_pass(tests := planned(session.items))
        engines = engines_among({spec: None for _, spec in tests.values()})
        self._with_distinct_copies = [
            s for s in engines if s.options.distinct is not None and s.starts
        ]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, nextitem: pytest.Item | None) -> bool | None:
        """Once `--budget` is spent, return True, which leaves the test out with no report or
        recording.

        A process always runs its first test, so that a run gets on with each `--resume`.
        """
        if self._began and self._run.time_is_up:
            return True
        self._began, self._next_target = True, spec_of(nextitem) if nextitem else None
        return None

    @contextlib.contextmanager
    def recording(self, item: pytest.Item, target: Target) -> Iterator[Recorder]:
        """Give the test a recorder, which lasts for as long as its fixtures."""
        if isinstance(target, EngineSpec):
            recorder: Recorder = self._engine_recorder(item, target)
        elif reason := why_skip(test_of(item), target, self._runxfail):
            pytest.skip(reason)
        else:
            recorder = Recorder(self._session.engines, target, item.nodeid)
        if os.getpid() != self._run.pid:  # --forked
            when_orphaned(self._run.pid, lambda: os._exit(1))
        item.stash[_RECORDER] = recorder
        try:
            with judged_by(recorder), task(f"running {item.name}", is_announced=False):
                yield recorder
        finally:
            del item.stash[_RECORDER]
        if isinstance(recorder, EngineRecorder):
            _judge_the_teardown(recorder, item.stash.get(_JUDGED_COUNT, len(recorder.transcripts)))

    def _engine_recorder(self, item: pytest.Item, spec: EngineSpec) -> EngineRecorder:
        """Return the test's recorder, or skip if the test does not suit the engine or its model."""
        session, test, reason = self._session, test_of(item), None
        if item.get_closest_marker(SCENARIOS_MARKER):
            scenario = session.settings.scenarios[Path(input_of(item) or "")]
            reason = scenario_fit.why_skip(session, spec, scenario)
            spec = scenario_fit.spec_for(spec, scenario)
        if reason := reason or why_skip(test, spec, self._runxfail):
            pytest.skip(reason)
        if spec in self._with_distinct_copies:  # xdist's controller does not know of these.
            with contextlib.suppress(UsageError):  # The test of that model reports it.
                session.make_models(self._with_distinct_copies)
            self._with_distinct_copies = []
        if reason := model_fit.why_unusable(spec):
            item.stash[_SKIP_CAUSE] = "unusable model"
            pytest.skip(reason)
        if reason := model_fit.why_skip(test, spec, judged=not session.record_only):
            pytest.skip(reason)
        recorder = session.recorder(spec, item.nodeid)
        recorder.changed_variables = self._variables.changed
        return recorder

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        """If a fixture ends the test, judge what has run so far."""
        try:
            return (yield)
        except _ENDINGS as error:
            recorder = item.stash.get(_RECORDER, None)
            if not (
                recorder and (recorder.transcripts or isinstance(error, _ERRORS_WITH_A_VERDICT))
            ):
                raise
            self._finish(item, recorder, error)
            raise

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if not (recorder := item.stash.get(_RECORDER, None)):
            return (yield)
        raised = None
        try:
            yield
        except _ENDINGS as error:
            raised = error
        return self._finish(item, recorder, raised)

    def _finish(self, item: pytest.Item, recorder: Recorder, raised: BaseException | None) -> None:
        """Judge the test, triage a failure, and raise what makes pytest show the verdict.

        To triage is to run the failure again on fresh engines, to locate it and write a script that
        reproduces it.
        """
        test, ending, run = test_of(item), _ending_of(raised), self._run
        # `unreadable` says why the kit could not read a part of the engine, here its scheduler.
        troubles = (transcript.unreadable.get("scheduler") for transcript in recorder.transcripts)
        if not ending.has_raised:
            raised = None
        elif raised and (trouble := next(filter(None, troubles), None)):
            if test.suite_file:  # the suite's assertions are about steps, which were not recorded
                ending, raised = HowItEnded(inconclusive=trouble), None
            else:
                raised.add_note(f"This run has no steps: {trouble}")
        target = spec_of(item)
        assert target
        fields = {
            "known_failures": [] if self._runxfail else test.known_failures(recorder.target),
            "failures_of_other_versions": test.failures_of_other_versions(recorder.target),
            "rerun": (rerun := rerun_command(item, target, self._session.settings)),
            "needs": sorted(test.needs),
            "combination": target.combination if is_of_the_array(test, target) else {},
        }
        recording, verdict = recorder.finish(test, ending, fields, self._place_of(item))
        if verdict.outcome == "failed":
            run.send_failure_early(item, recording, verdict)
        if isinstance(recorder, EngineRecorder):
            recording, item.stash[_REPRO] = run.triager.follow_up(
                recorder,
                recording,
                verdict,
                lambda: setattr(item.session, "shouldstop", "interrupted"),
            )
        verdict = recorder.verdict(recording) if recording.triage else verdict
        item.stash[_RESULT] = recording, verdict
        item.stash[FINDING_KINDS], item.stash[_JUDGED_COUNT] = (
            verdict.findings,
            len(recorder.transcripts),
        )

        message = escape_for_terminal(verdict.message)
        if verdict.outcome == "known_failure":
            pytest.xfail(message.partition("\n")[0])
        if verdict.outcome == "skipped":
            pytest.skip(message)
        if verdict.outcome == "failed" and raised and not verdict.failure:
            raised.add_note(f"rerun: {rerun}")
            raise raised
        if verdict.outcome == "failed":
            raise pytest.fail.Exception(message, pytrace=False) from None

    def _place_of(self, item: pytest.Item) -> PlaceOnEngine:
        """Say whether more tests follow on this engine. Under `--forked` none does."""
        if self._next_target != spec_of(item) or os.getpid() != self._run.pid:
            return "last"
        return "last expected to pass" if item in self._last_expected_to_pass else "earlier"

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Attach the recording to the report, which carries it out of a worker or a fork."""
        report = yield
        # Only what the test itself raised may show a secret. The text of a check's finding has
        # none, and masking a short secret would garble it.
        if {"assertion", "error"}.issuperset(item.stash.get(FINDING_KINDS, ())):
            _hide_secrets(report)
        spec = spec_of(item)
        if not spec or (report.passed and report.when != "call") or report.when == "teardown":
            return report
        if _RESULT in item.stash:
            recording, verdict = item.stash[_RESULT]
            del item.stash[_RESULT]
        else:
            recording = blank_recording(spec, item.nodeid).with_ending(_ending_in(report, item))
            verdict = verdict_of(recording, None, FEATURES)
        if not item.config.getoption("vllm_report"):
            recording = recording.but(transcripts=())
        vars(report)["vllm_record"] = serialize_result(recording, verdict)
        if repro := item.stash.get(_REPRO, None):
            vars(report)["vllm_repro"] = repro.model_dump_json(exclude_defaults=True)
        vars(report)["vllm_input"] = input_of(item)
        figures = verdict.model_dump(
            include={"backend", "mode", "model", "tokens_checked", "max_error"}
        )
        item.user_properties += [*figures.items(), ("tolerance", verdict.limits.headline)]
        report.user_properties = list(item.user_properties)
        return report


def _ending_of(raised: BaseException | None) -> HowItEnded:
    """Say how the test's own code ended. An engine's crash is left to the transcript."""
    if raised is None or isinstance(raised, EngineStopped):
        return HowItEnded()
    if isinstance(raised, EngineRefused):
        return raised.ending
    if isinstance(raised, pytest.skip.Exception | pytest.xfail.Exception):
        return HowItEnded(skipped=str(raised))
    if isinstance(raised, NoAnswer):
        return HowItEnded(inconclusive=str(raised), unreadable="answers")
    if isinstance(raised, Inconclusive):
        reason = str(raised) or "no reason was given"
        return HowItEnded(inconclusive=reason, unreadable=raised.unreadable)
    if isinstance(raised, AssertionError | pytest.fail.Exception):
        return HowItEnded(assertion=hidden(without_key(str(raised))) or "an assertion failed")
    return HowItEnded(error=hidden(without_key(f"{type(raised).__name__}: {raised}")))


def _ending_in(report: pytest.TestReport, item: pytest.Item) -> HowItEnded:
    """Say how a test ended whose body did not run."""
    if report.failed:
        return HowItEnded(error=report.longreprtext)
    # A skip's `longrepr` is (path, line, reason).
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "not run"
    return HowItEnded(
        skipped=reason.removeprefix("Skipped: "), skip_cause=item.stash.get(_SKIP_CAUSE, None)
    )


def _judge_the_teardown(recorder: EngineRecorder, judged: int) -> None:
    """Judge what a fixture ran after the verdict. It is not stored for the `judge` command."""
    if (late := recorder.transcripts[judged:]) and not recorder.judge:
        pytest.fail("--record-only cannot store what a fixture runs in its teardown", pytrace=False)
    # A probe is the kit's own plain requests after a test, which look for leaked state.
    if late := [transcript for transcript in late if transcript.role != "probe"]:
        verdict = recorder.verdict(recorder.recording().but(transcripts=late))
        if verdict.outcome == "failed":
            pytest.fail(escape_for_terminal(verdict.message), pytrace=False)


def _hide_secrets(report: pytest.TestReport) -> None:
    """Mask secrets, since `--showlocals` prints all locals, copies of the environment included."""
    if report.failed and (text := hidden(without_key(report.longreprtext))) != report.longreprtext:
        report.longrepr = text
