"""What one pytest process knows about the run, and the lifetime of its helpers."""

import contextlib
import functools
import json
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import pytest

from vllm_spyre_tests._config.settings import Options, Settings
from vllm_spyre_tests._data.errors import UsageError
from vllm_spyre_tests._processes.services import when_orphaned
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
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.pid = os.getpid()
        self.settings = settings_of(config)
        if config.getoption("vllm_record_only") and not config.getoption("vllm_report"):
            raise UsageError("--record-only needs --report DIR, where the transcripts go")
        worker: dict[str, Any] = getattr(config, "workerinput", {})
        self.is_worker = bool(worker)
        self.from_front = config.getoption("vllm_front") is not None
        lent = worker.get("vllm_services") or json.loads(config.getoption("vllm_front") or "{}")
        workers = worker.get("workercount") or getattr(config.option, "numprocesses", None)
        self.services = Services(workers if isinstance(workers, int) and workers else 1, lent)
        self._terminal = os.dup(2)  # taken while pytest is not capturing
        self.host = EngineHost(self.settings, self.services, self.say)
        self.host.record_only = config.getoption("vllm_record_only")
        self._previous_handler: Any = None
        if worker.get("vllm_controller") == os.getppid():
            when_orphaned(os.getppid(), lambda: os._exit(1))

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

    def get_ready(self, selected: Iterable[Target | None]) -> None:
        """Fetch every model before any engine starts, and have SIGTERM act like Ctrl-C."""
        runnable = [
            target for target in dict.fromkeys(selected) if target and not target.skip_reason
        ]
        with usage_errors():
            for target in runnable:
                self.host.reference(target)
                if not target.url:
                    self.host.folder(target)
        for notice in {n: None for t in runnable if not t.url for n in t.backend.notices()}:
            self.say(f"NOTICE: {notice}")
        if runnable and threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
            self._previous_handler = self._previous_handler or previous or signal.SIG_DFL

    def start_services(self, selected: Iterable[Target]) -> None:
        """Ahead of any fork or worker, so that all of them share these."""
        for backend in {t.backend: None for t in selected if not (t.skip_reason or t.url)}:
            self.services.launcher(backend)
        self.services.reference().close()

    def pytest_sessionstart(self) -> None:
        if self.settings.named or self.settings.file:
            _ = self.targets  # a wrong name is a usage error, and not one of collection

    def pytest_unconfigure(self) -> None:
        if self._previous_handler is not None:
            signal.signal(signal.SIGTERM, self._previous_handler)
        self.host.stop()
        self.services.close()
        os.close(self._terminal)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        if node.gateway.spec.popen and not node.gateway.spec.python and not node.gateway.spec.env:
            self.start_services(self.targets)
            node.workerinput["vllm_services"] = self.services.addresses
        node.workerinput["vllm_controller"] = self.pid

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, node: Any, ids: list[str]) -> None:
        if node.gateway.spec.popen:
            self.get_ready(map(self.target_of, ids))

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_xdist_make_scheduler(self, config: pytest.Config, log: Any) -> Any:
        if config.getoption("dist") == "each":
            return None

        from xdist.scheduler import LoadScopeScheduling

        target_of = self.target_of

        class ByEngine(LoadScopeScheduling):  # type: ignore[misc]
            def _split_scope(self, nodeid: str) -> str:
                target = target_of(nodeid)
                return target.id if target else nodeid.partition("::")[0]

        return ByEngine(config, log)


KEY = pytest.StashKey[Run]()
