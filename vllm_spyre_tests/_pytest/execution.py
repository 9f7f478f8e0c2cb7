"""After a test's body: probe for leaks, judge what was recorded, and make that the outcome."""

import os
import shlex
from collections.abc import Generator

import pytest

from vllm_spyre_tests._backends.base import installed_version
from vllm_spyre_tests._data.api_key import without_key
from vllm_spyre_tests._data.cases import Case
from vllm_spyre_tests._data.verdicts import Verdict
from vllm_spyre_tests._engines.base import NoAnswer
from vllm_spyre_tests._models import contents
from vllm_spyre_tests._processes.services import when_orphaned
from vllm_spyre_tests._pytest import api
from vllm_spyre_tests._pytest.items import (
    KINDS_FOUND,
    input_of,
    known_failures_of,
    needs,
    scenario_of,
    target_of,
)
from vllm_spyre_tests._pytest.options import SUITE
from vllm_spyre_tests._pytest.ordering import last_sound_tests
from vllm_spyre_tests._pytest.run import KEY, Run
from vllm_spyre_tests._report.text import harmless
from vllm_spyre_tests._runs.engine import Inconclusive
from vllm_spyre_tests._runs.host import NotAsAsked
from vllm_spyre_tests._runs.recording import EngineStopped, Recording, blank_case
from vllm_spyre_tests._runs.reruns import Reruns
from vllm_spyre_tests._runs.targets import Target
from vllm_spyre_tests._runs.verdicts import verdict_of

_RECORDING = pytest.StashKey[Recording]()
_JUDGED = pytest.StashKey[int]()
"""How many of its transcripts the verdict covers."""
_RESULT = pytest.StashKey[tuple[Case, Verdict]]()


def open_recording(item: pytest.Item) -> Recording:
    run, target = item.config.stash[KEY], target_of(item)
    assert target
    if scenario := scenario_of(item):
        target = run.host.own_engines.with_options(target, scenario.engine)
    if target.skip_reason:
        pytest.skip(target.skip_reason)
    if lacking := sorted(needs(item) - target.capabilities):
        holder = "a running server cannot show" if target.url else f"{target.backend.name} lacks"
        pytest.skip(f"{holder} the capability {lacking[0]}")
    if target.serves_adapters and not (run.host.record_only or installed_version("peft")):
        pytest.skip("adapters are judged by PEFT: install vllm-spyre-tests[lora]")
    if (ranks := target.setup.tensor_parallel) > 1:
        config = contents.config(run.host.folder(target))
        heads = config.get("text_config", config).get("num_attention_heads", ranks)
        if heads % ranks:
            pytest.skip(f"the model's {heads} attention heads do not divide among {ranks} workers")
    if target.options.label:
        most = contents.context_limit(run.host.folder(target))
        if most and target.longest_prompt() > most:
            pytest.skip(f"the model takes only {most} tokens")
    if os.getpid() != run.pid:  # --forked
        when_orphaned(run.pid, lambda: os._exit(1))
    recording = item.stash[_RECORDING] = Recording(run.host, target, item.nodeid)
    if target.backend.costly_starts and not item.config.getoption("runxfail"):
        for known in known_failures_of(item, run.settings):
            if known.spoils_the_engine:
                pytest.skip(
                    f"the known failure {known.id} would cost a restart; --runxfail runs it"
                )
    return recording


def judge_the_teardown(item: pytest.Item, recording: Recording) -> None:
    """What a fixture ran after the test's verdict. No case holds it, so it cannot wait for `judge`."""
    late = recording.transcripts[item.stash.get(_JUDGED, len(recording.transcripts)) :]
    if late and not recording.judge:
        pytest.fail("--record-only cannot store what a fixture runs in its teardown", pytrace=False)
    if late := [transcript for transcript in late if transcript.role != "probe"]:
        verdict = verdict_of(recording.case().but(transcripts=late), recording.judge)
        if verdict.outcome == "failed":
            pytest.fail(harmless(verdict.message), pytrace=False)


def _hide_the_api_key(report: pytest.TestReport) -> None:
    """`--showlocals` prints whatever a frame holds, copies of the environment included."""
    if report.failed and (text := without_key(report.longreprtext)) != report.longreprtext:
        report.longrepr = text


def _upshot_of(report: pytest.TestReport) -> dict[str, str]:
    """For a test whose body did not run."""
    if report.failed:
        return {"error": report.longreprtext}
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else "not run"
    return {"skipped": reason.removeprefix("Skipped: ")}


class Execution:
    """The hooks around each test that takes the `engine` fixture."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._next: Target | None = None
        self._last_sound_tests: set[pytest.Item] = set()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._last_sound_tests = last_sound_tests(self._run, session.items)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(
        self, nextitem: pytest.Item | None
    ) -> Generator[None, object, object]:
        self._next = target_of(nextitem) if nextitem else None
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if not (recording := item.stash.get(_RECORDING, None)):
            return (yield)
        upshot: dict[str, str] = {}
        raised: BaseException | None = None
        try:
            with api.judging_with(recording.judge):
                yield
        except EngineStopped:
            pass
        except (pytest.skip.Exception, pytest.xfail.Exception, NotAsAsked) as skip:
            upshot = {"skipped": str(skip)}
        except (Inconclusive, NoAnswer) as reason:
            upshot = {"inconclusive": str(reason) or "no reason was given"}
        except (AssertionError, pytest.fail.Exception) as error:
            upshot, raised = {"assertion": without_key(str(error)) or "an assertion failed"}, error
        except Exception as error:
            upshot, raised = {"error": without_key(f"{type(error).__name__}: {error}")}, error
        troubles = (t.unreadable.get("scheduler") for t in recording.transcripts)
        if raised and (trouble := next(filter(None, troubles), None)):
            if item.path.parent == SUITE:  # its own assertions are about steps
                upshot, raised = {"inconclusive": trouble}, None
            else:
                raised.add_note(f"This run has no steps: {trouble}")
        del item.stash[_RECORDING]
        _, verdict = item.stash[_RESULT] = self._conclude(item, recording, upshot)

        item.stash[KINDS_FOUND], item.stash[_JUDGED] = verdict.findings, len(recording.transcripts)

        message = harmless(verdict.message)
        if verdict.outcome == "known_failure":
            pytest.xfail(message.partition("\n")[0])
        if verdict.outcome == "skipped":
            pytest.skip(message)
        if verdict.outcome == "failed":
            if raised and not verdict.failure:
                raised.add_note(f"rerun: {self._rerun(item)}")
                raise raised
            raise pytest.fail.Exception(message, pytrace=False) from None
        return None

    def _conclude(
        self, item: pytest.Item, recording: Recording, upshot: dict[str, str]
    ) -> tuple[Case, Verdict]:
        host, target, config = self._run.host, recording.target, self._run.config
        last = self._next is not target_of(item) or os.getpid() != self._run.pid
        known = known_failures_of(item, self._run.settings)
        crashed = any(transcript.breakdown for transcript in recording.transcripts)
        keeps_engine = known and (
            target.backend.costly_starts or all(k.is_in_every_test for k in known)
        )
        ran_through = upshot.keys() <= {"inconclusive"}
        # Plain greedy requests leave nothing behind that they would not have shown themselves.
        needless = last and item.get_closest_marker("basic")
        if not (crashed or needless) and (keeps_engine or ran_through):
            try:
                recording.probe(every_slot=last or item in self._last_sound_tests)
            except NoAnswer as reason:
                upshot = {"inconclusive": str(reason), **upshot}
        excused = [] if config.getoption("runxfail") else known
        case = recording.case().but(**upshot, known_failures=excused, rerun=self._rerun(item))
        history = host.history
        if last:
            host.stop()  # a card is free while the reference works
        verdict = verdict_of(case, recording.judge)

        if verdict.outcome == "failed":
            if verdict.failure and verdict.failure.transcript.role == "baseline":
                host.baselines.clear()
            if (
                config.getoption("vllm_diagnose")
                and verdict.failure
                and recording.judge
                and not target.url
            ):
                isolation = Reruns(host, target, recording.judge).isolate(verdict.failure, history)
                case = case.but(isolation=isolation)
                verdict = verdict_of(case, recording.judge)
        if verdict.outcome == "failed" or (known and not keeps_engine):
            host.stop()  # what it left behind is not the next test's fault
        return case, verdict

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """The record rides on the report, which is how it gets out of a worker or a fork."""
        report = yield
        if {"assertion", "error"}.issuperset(item.stash.get(KINDS_FOUND, ())):
            _hide_the_api_key(report)  # a finding's text has none, and a short one would garble it
        target = target_of(item)
        if not target or (report.passed and report.when != "call") or report.when == "teardown":
            return report
        if _RESULT in item.stash:
            case, verdict = item.stash[_RESULT]
            del item.stash[_RESULT]
        else:
            case = blank_case(self._run.host, target, item.nodeid).but(**_upshot_of(report))
            verdict = verdict_of(case, None)
        if not item.config.getoption("vllm_report"):
            case = case.but(transcripts=())
        vars(report)["vllm_record"] = [
            r.model_dump_json(exclude_defaults=True) for r in (case, verdict)
        ]
        vars(report)["vllm_input"] = input_of(item)
        figures = verdict.model_dump(
            include={"backend", "mode", "model", "tokens_checked", "max_error"}
        )
        item.user_properties += [*figures.items(), ("tolerance", verdict.limits.headline)]
        report.user_properties = list(item.user_properties)
        return report

    def _rerun(self, item: pytest.Item) -> str:
        option, target = self._run.config.getoption, target_of(item)
        assert target
        named = {
            "model": target.model.name or target.model.id,
            "backend": target.backend.name,
            "mode": target.setup.mode,
        }
        named |= {name: option(f"--vllm-{name}") for name in ("config", "base-url")}
        named["dtype"] = target.setup.dtype if option("--vllm-dtype") else ""
        in_suite = item.path.parent == SUITE
        command = ["vllm-spyre-tests", "check"] if in_suite else ["pytest", str(item.path)]
        for name, value in named.items():
            command += [f"--{name}" if in_suite else f"--vllm-{name}", str(value)] if value else []
        selection = item.name
        # Only the test's own file: one that the command names and does not check makes it exit 5.
        for path, flag in self._run.settings.named_inputs.items():
            if str(path) == input_of(item):
                command += [flag if in_suite else flag.replace("--", "--vllm-"), str(path)]
                if flag == "--scenario":  # beside a file of the same name, its id has a number
                    selection = f"{item.name.partition('[')[0]}[{target.id}-"
        if marks := [mark for mark in ("slow", "full_model") if item.get_closest_marker(mark)]:
            command += ["-m", " or ".join([*marks, "e2e"])]
        return shlex.join([*command, "-k", selection])
