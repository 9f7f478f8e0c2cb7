"""The workers of pytest-xdist and pytest-forked: what each is told and given, and how it ends."""

import contextlib
import functools
import itertools
import logging
import os
import sys
from dataclasses import astuple
from typing import Any

import psutil
import pytest

from vllm_spyre_tests._base.log import Task, escape_for_terminal, log
from vllm_spyre_tests._pytest.items import spec_of
from vllm_spyre_tests._pytest.run import Run

_GRACE_SECONDS = 1.0
"""A worker is killed if it is still alive this many seconds after SIGTERM."""


class _ToTheController(logging.Handler):
    """Sends a worker's log to the controller, which owns the terminal."""

    def __init__(self, channel: Any, run: Run) -> None:
        super().__init__()
        self._channel, self._pid, self._direct = channel, run.pid, log.handlers

    def emit(self, record: logging.LogRecord) -> None:
        if os.getpid() != self._pid:  # A child of `--forked` cannot use the channel.
            for handler in self._direct:
                handler.handle(record)
            return
        change = getattr(record, "task", None)
        with contextlib.suppress(OSError):
            self._channel.send((self._pid, record.getMessage(), change and astuple(change)))


def _log_for_a_worker(sent: tuple[int, str, tuple[str, bool] | None]) -> None:
    process, message, change = sent
    fields = {"process": process, "msg": message, "task": change and Task(*change)}
    log.handle(logging.makeLogRecord(fields | {"levelno": logging.INFO}))


class Worker:
    """A worker's hooks."""

    def __init__(self, run: Run) -> None:
        self._run = run
        log.handlers = [_ToTheController(vars(run.config)["workerinput"]["vllm_log"], run)]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: Any) -> None:
        """Tell the controller each test's engine, the notices for the user, and the backends on
        which no option left a test out.

        xdist sends only the ids, and an id does not show where an engine's name ends.
        """
        engines = {
            # A rehearsal is an engine that runs a device's code on CPU. A backend's rehearsals
            # count as one engine, so that only one worker imports vLLM for them.
            item.nodeid: spec.backend.name if spec.is_rehearsal else spec.id
            for item in session.items
            if (spec := spec_of(item))
        }
        notices, whole = list(self._run.session.notices), list(self._run.whole_backends)
        session.config.workerinput["vllm_collected"].send(
            (engines, notices, whole, self._run.combines)
        )


class Workers:
    """The controller's hooks. Without xdist they do nothing."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._local: dict[str, psutil.Process] = {}
        self._engines: dict[str, str] = {}
        """This maps each test's id to its engine, as the workers report it."""
        self._failures: dict[str, pytest.TestReport] = {}
        """Workers are still triaging these failures (rerunning them to locate the fault), and have
        not reported them yet.
        """

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        run, spec = self._run, node.gateway.spec
        # A local worker with this Python and environment shares the controller's helper processes.
        if spec.popen and not spec.python and not spec.env:
            run.session.start_services(run.targets)
            node.workerinput["vllm_services"] = run.session.services.addresses
        if spec.popen and not spec.via:  # the worker is on this machine
            channel = node.gateway.remote_exec("import os; channel.send(os.getpid())")
            self._local[node.gateway.id] = psutil.Process(channel.receive())
            channel.waitclose()
        node.workerinput["vllm_controller"] = run.pid
        node.workerinput["vllm_prompts"] = run.config.getoption("vllm_prompts")
        node.workerinput["vllm_deadline"] = run.deadline
        node.workerinput["vllm_finished"] = sorted(run.finished)
        node.workerinput["vllm_collected"] = collected = node.gateway.newchannel()
        collected.setcallback(self._receive_collection)
        node.workerinput["vllm_log"] = messages = node.gateway.newchannel()
        messages.setcallback(_log_for_a_worker)
        node.workerinput["vllm_failures"] = failures = node.gateway.newchannel()
        failures.setcallback(lambda failure: self._keep_early_failure(node, *failure))

    def _keep_early_failure(
        self, node: Any, test: str, location: Any, record: Any, source: str | None, message: str
    ) -> None:
        """Keep a failure that a worker sent early, in case the run ends before its report comes."""
        extra = {"vllm_record": record, "vllm_input": source, "node": node}
        text = escape_for_terminal(
            f"{message}\nThe run ended while the kit was looking into this failure."
        )
        self._failures[test] = pytest.TestReport(
            test, location, {}, "failed", text, "call", **extra
        )

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """A dead worker's report has no record of what the test ran, so add the one sent early."""
        if report.failed and (early := self._failures.pop(report.nodeid, None)):
            vars(report).setdefault("vllm_record", vars(early)["vllm_record"])

    def _receive_collection(
        self, collected: tuple[dict[str, str], list[str], list[str], bool]
    ) -> None:
        engines, notices, whole, self._run.combines = collected
        self._run.whole_backends.update(whole)
        self._engines |= engines
        self._run.session.notices |= dict.fromkeys(notices)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._local.pop(node.gateway.id, None)

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        if config.getoption("dist") == "each":
            return None

        from xdist.scheduler import LoadScopeScheduling

        config.option.loadscopereorder = False  # or xdist would run the largest scope first

        def engine_or_file(node_id: str) -> str:
            return self._engines.get(node_id) or node_id.partition("::")[0]

        class ByEngine(LoadScopeScheduling):  # type: ignore[misc]
            """A scheduler that gives each unbroken run of one engine's tests to one worker."""

            @functools.cached_property
            def _scopes(self) -> dict[str, str]:
                runs = enumerate(itertools.groupby(self.collection, engine_or_file))
                return {node_id: str(number) for number, (_, ids) in runs for node_id in ids}

            def _split_scope(self, nodeid: str) -> str:
                return self._scopes[nodeid]

        return ByEngine(config, log)

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self) -> None:
        """End the workers, and report the failures that they were triaging.

        This runs before pytest formats the traceback, which is slow while engines take every core.
        """
        self._end_workers()
        for report in list(self._failures.values()):
            self._run.config.hook.pytest_runtest_logreport(report=report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, exitstatus: int) -> None:
        if exitstatus == pytest.ExitCode.USAGE_ERROR:
            self._end_workers()

    def _end_workers(self) -> None:
        """End the local workers now. xdist would let a busy one go on for 10 s to no purpose."""
        workers, self._local = list(self._local.values()), {}
        for worker in workers:
            with contextlib.suppress(psutil.Error):
                worker.terminate()
        _, alive = psutil.wait_procs(workers, timeout=_GRACE_SECONDS)
        for worker in alive:
            with contextlib.suppress(psutil.Error):
                worker.kill()


def fix_pytest_forked() -> None:
    """Patch pytest-forked 1.7.5, which cannot marshal the object that is a report's id in pytest
    9.2.
    """
    if not (forked := sys.modules.get("pytest_forked")):
        return
    plain = forked.serialize_report

    def serialize_report(report: pytest.TestReport) -> dict[str, Any]:
        fields = {name: value for name, value in plain(report).items() if name != "_id"}
        return fields | {"nodeid": report.nodeid}

    vars(forked)["serialize_report"] = serialize_report
