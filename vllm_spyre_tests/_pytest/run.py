"""What one pytest process knows about the run, and the lifetime of its helpers."""

import contextlib
import functools
import json
import os
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

import pytest

from vllm_spyre_tests._config.prompt_files import rereadable
from vllm_spyre_tests._config.settings import Options, Settings
from vllm_spyre_tests._data.errors import UsageError
from vllm_spyre_tests._processes.services import when_orphaned
from vllm_spyre_tests._processes.signals import interrupt_once
from vllm_spyre_tests._report.text import harmless
from vllm_spyre_tests._runs import planning
from vllm_spyre_tests._runs.host import EngineHost
from vllm_spyre_tests._runs.services import Services
from vllm_spyre_tests._runs.targets import Target


@contextlib.contextmanager
def usage_errors() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise pytest.UsageError(harmless(str(error))) from None


def settings_of(config: pytest.Config) -> Settings:
    options = Options(
        **{name: config.getoption(f"vllm_{name}") for name in Options.__annotations__}
    )
    return Settings(options, config.invocation_params.dir)


class Run:
    """The settings, the engines that they call for, and the host that runs one at a time."""

    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.pid = os.getpid()
        worker: dict[str, Any] = getattr(config, "workerinput", {})
        if prompts := worker.get("vllm_prompts") or config.getoption("vllm_prompts"):
            if prompts in ("-", "/dev/stdin") and config.getoption("capture") == "fd":
                raise UsageError(
                    "pytest's capture hides the standard input. Give -s, or use `check`"
                )
            config.option.vllm_prompts = rereadable(prompts, config.invocation_params.dir)
        self.settings = settings_of(config)
        if config.getoption("vllm_record_only") and not config.getoption("vllm_report"):
            raise UsageError("--record-only needs --report DIR, where the transcripts go")
        if config.getoption("vllm_resume") and not config.getoption("vllm_report"):
            raise UsageError("--resume needs --report DIR, where the run to go on with is")
        self.notices = dict.fromkeys(self.settings.notices)
        """For the summary, beside those of the cases."""
        self.is_worker = bool(worker)
        self.finished: frozenset[str] = frozenset(worker.get("vllm_finished", ()))
        """The ids of the tests that ran before `--resume`."""
        self.deadline: float | None = worker.get("vllm_deadline")
        """When `--budget` runs out, in seconds since the epoch."""
        if (budget := config.getoption("vllm_budget")) and not worker:
            self.deadline = time.time() + 60 * budget
        self.from_front = config.getoption("vllm_front") is not None
        lent = worker.get("vllm_services") or json.loads(config.getoption("vllm_front") or "{}")
        workers = worker.get("workercount") or getattr(config.option, "numprocesses", None)
        self.services = Services(workers if isinstance(workers, int) and workers else 1, lent)
        self._terminal = os.dup(2)  # taken while pytest is not capturing
        self.host = EngineHost(self.settings, self.services, self.say)
        self.host.record_only = config.getoption("vllm_record_only")
        self._undo = contextlib.ExitStack()
        if worker.get("vllm_controller") == os.getppid():
            when_orphaned(os.getppid(), lambda: os._exit(1))
            self._take_signals()

    @functools.cached_property
    def targets(self) -> list[Target]:
        with usage_errors():
            return planning.plan(self.settings, self.say)

    def target_of(self, node_id: str) -> Target | None:
        """From the id alone, which is all that xdist's controller has."""
        params = node_id.partition("[")[2].removesuffix("]") + "-"
        named = (target for target in self.targets if params.startswith(f"{target.id}-"))
        return max(named, key=lambda target: len(target.id), default=None)

    def say(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self._terminal, f"\n[vllm-spyre-tests] {harmless(text)} ".encode())

    def echo(self, text: str) -> None:
        """A worker's standard output goes nowhere."""
        with contextlib.suppress(OSError):
            os.write(self._terminal if self.is_worker else 1, harmless(text).encode())

    @property
    def time_is_up(self) -> bool:
        return self.deadline is not None and time.time() >= self.deadline

    def get_ready(self, selected: Iterable[Target]) -> None:
        """Fetch every model before any engine starts, and have SIGTERM act like Ctrl-C."""
        runnable = [target for target in dict.fromkeys(selected) if not target.skip_reason]
        if runnable:
            self._take_signals()
        for target in runnable:
            self.host.reference(target)
            if not target.url:
                self.host.folder(target)
        for notice in {n: None for t in runnable if not t.url for n in t.backend.notices()}:
            self.say(f"NOTICE: {notice}")

    def _take_signals(self) -> None:
        if threading.current_thread() is threading.main_thread():
            self._undo.callback(interrupt_once())

    def start_services(self, selected: Iterable[Target]) -> None:
        """Ahead of any fork or worker, so that all of them share these."""
        for backend in {t.backend: None for t in selected if not (t.skip_reason or t.url)}:
            self.services.launcher(backend)
        self.services.reference().close()

    def pytest_sessionstart(self) -> None:
        if self.settings.named or self.settings.named_backends or self.settings.file:
            _ = self.targets  # a wrong name is a usage error, and not one of collection

    def pytest_keyboard_interrupt(self) -> None:
        self.host.abandon()

    def pytest_unconfigure(self) -> None:
        with self._undo:
            self.host.stop()
            self.services.close()
            os.close(self._terminal)


KEY = pytest.StashKey[Run]()
