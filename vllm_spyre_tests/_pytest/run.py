"""The kit's state in one pytest process. It is made from pytest's options, and ends with pytest."""

import contextlib
import json
import os
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

import pytest

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.log import escape_for_terminal, logging_to
from vllm_spyre_tests._config.prompt_files import copy_if_pipe
from vllm_spyre_tests._config.settings import Options, Settings
from vllm_spyre_tests._plan.targets import Target
from vllm_spyre_tests._processes.services import when_orphaned
from vllm_spyre_tests._processes.signals import interrupt_once
from vllm_spyre_tests._pytest.items import input_of, serialize_result
from vllm_spyre_tests._pytest.options import markers_named_in
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._records.verdicts import Verdict
from vllm_spyre_tests._session.services import Services
from vllm_spyre_tests._session.session import Session
from vllm_spyre_tests._session.settings import read_settings
from vllm_spyre_tests._triage.triage import Triager


@contextlib.contextmanager
def usage_errors() -> Iterator[None]:
    """Turn the kit's `UsageError` into pytest's."""
    try:
        yield
    except UsageError as error:
        raise pytest.UsageError(escape_for_terminal(str(error))) from None


def settings_of(config: pytest.Config) -> Settings:
    # The sweep, one short test of each architecture, is asked for with `-m` and has no option.
    names = Options.__annotations__.keys() - {"sweep"}
    given = {name: config.getoption(f"vllm_{name}") for name in names}
    options = Options(**given, sweep="sweep" in markers_named_in(config.getoption("markexpr")))
    return read_settings(options, config.invocation_params.dir)


class Run:
    """What the kit's hooks share."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.pid = os.getpid()
        worker: dict[str, Any] = getattr(config, "workerinput", {})
        if prompts := worker.get("vllm_prompts") or config.getoption("vllm_prompts"):
            if prompts in ("-", "/dev/stdin") and config.getoption("capture") == "fd":
                raise UsageError(
                    "pytest's capture hides the standard input. Give -s, or use `check`"
                )
            config.option.vllm_prompts = copy_if_pipe(prompts, config.invocation_params.dir)
        settings = settings_of(config)
        if config.getoption("vllm_record_only") and not config.getoption("vllm_report"):
            raise UsageError("--record-only needs --report DIR, where the transcripts go")
        if config.getoption("vllm_resume") and not config.getoption("vllm_report"):
            raise UsageError("--resume needs --report DIR, where the run to go on with is")
        self.is_worker = bool(worker)
        self.finished: frozenset[str] = frozenset(worker.get("vllm_finished", ()))
        """These are the ids of the tests that ran before `--resume`."""
        self.whole_backends: set[str] = set()
        """On these backends, `-m` and `-k` have left out none of the default tests."""
        self.combines = False
        """True if a test of the covering array is selected."""
        self.deadline: float | None = worker.get("vllm_deadline")
        """`--budget` runs out at this time, in seconds since the epoch."""
        if (budget := config.getoption("vllm_budget")) and not worker:
            self.deadline = time.time() + 60 * budget
        # Only the command `check` gives `--vllm-front`. It has the addresses of the services, the
        # processes that start engines and hold Hugging Face's models.
        self.from_cli = config.getoption("vllm_front") is not None
        shared = worker.get("vllm_services") or json.loads(config.getoption("vllm_front") or "{}")
        workers = worker.get("workercount") or getattr(config.option, "numprocesses", None)
        services = Services(workers if isinstance(workers, int) and workers else 1, shared)
        self.session = Session(settings, services, config.getoption("vllm_record_only"))
        self.triager = Triager(
            self.session,
            run_id=worker.get("testrunuid") or uuid.uuid4().hex,
            diagnose=config.getoption("vllm_diagnose"),
            writes_repro_files=bool(config.getoption("vllm_report")),
        )
        # The kit's command runs with `-q`, so one `-v` brings its verbosity to 0.
        self.is_verbose: bool = config.getoption("verbose") > (-1 if self.from_cli else 0)
        self._undo = contextlib.ExitStack()
        # Keep a copy of the standard error now, while pytest is not capturing it.
        self.terminal = os.fdopen(os.dup(2), "w", encoding="utf-8", errors="backslashreplace")
        self._undo.enter_context(logging_to(self.terminal, True, self.is_verbose))
        # A local xdist worker must not outlive its controller.
        if worker.get("vllm_controller") == os.getppid():
            when_orphaned(os.getppid(), lambda: os._exit(1))
            self.take_signals()

    @property
    def targets(self) -> list[Target]:
        with usage_errors():
            return self.session.targets

    @property
    def time_is_up(self) -> bool:
        return self.deadline is not None and time.time() >= self.deadline

    def echo(self, text: str) -> None:
        """Print an engine's output. A worker uses standard error, as xdist drops its stdout."""
        with contextlib.suppress(OSError):
            os.write(
                self.terminal.fileno() if self.is_worker else 1, escape_for_terminal(text).encode()
            )

    def send_failure_early(self, item: pytest.Item, recording: Recording, verdict: Verdict) -> None:
        """In a worker, send a failure ahead of its report. The worker may be ended during triage,
        while it reruns the failure to locate it.
        """
        if self.is_worker and os.getpid() == self.pid:  # and not in a child of `--forked`
            failure = (
                item.nodeid,
                item.location,
                serialize_result(recording, verdict),
                input_of(item),
            )
            vars(self.config)["workerinput"]["vllm_failures"].send((*failure, verdict.message))

    def take_signals(self) -> None:
        """Have SIGTERM act like Ctrl-C."""
        if threading.current_thread() is threading.main_thread():
            self._undo.callback(interrupt_once())

    def pytest_sessionstart(self) -> None:
        settings = self.session.settings
        if settings.named_models or settings.named_backends or settings.file:
            _ = self.targets  # plan now, so that a wrong name is not a collection error

    def pytest_keyboard_interrupt(self) -> None:
        self.session.engines.abandon()

    def pytest_unconfigure(self) -> None:
        with self._undo:
            self.session.close()
        with contextlib.suppress(OSError):
            self.terminal.close()
