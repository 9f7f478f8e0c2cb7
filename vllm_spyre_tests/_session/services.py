"""The long-lived helpers of a run: a launcher for each backend, and the reference."""

from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from vllm_spyre_tests._backends.base import Backend
from vllm_spyre_tests._base.options import digest
from vllm_spyre_tests._processes import machine
from vllm_spyre_tests._processes.children import LAUNCHER
from vllm_spyre_tests._processes.containment import CONTAINED
from vllm_spyre_tests._processes.services import Service, connect
from vllm_spyre_tests._reference.client import SERVICE
from vllm_spyre_tests._vllm import environment

_REFERENCE = "reference"


class Services:
    """Starts each on first need, and again if it has died. Others share them by `addresses`."""

    def __init__(self, workers: int = 1, shared: Mapping[str, str] | None = None) -> None:
        self.threads = max(1, machine.cores() // workers)
        self.addresses = dict(shared or {})
        self._own: list[Service] = []

    def launcher(self, backend: Backend) -> Path:
        """For a backend that cannot fork, it imports nothing, so each engine starts afresh."""
        modules = [*environment.PRELOAD, *backend.preload] if backend.forks_engines else []
        return self._ensure(
            f"launcher {backend.name}", LAUNCHER, modules, backend.import_environment()
        )

    def launcher_with(self, backend: Backend, variables: Mapping[str, str], tag: str) -> Path:
        """One that imports nothing, and has had these variables from its start."""
        env = {**backend.import_environment(), **variables, **CONTAINED}
        return self._ensure(f"launcher {backend.name} {digest(variables)} {tag}", LAUNCHER, [], env)

    def reference(self) -> Connection:
        return connect(self._ensure(_REFERENCE, SERVICE, [], {}))

    def close(self) -> None:
        while self._own:
            self._own.pop().close()

    def _ensure(
        self, name: str, module: str, arguments: Sequence[str], env: Mapping[str, str]
    ) -> Path:
        try:
            connect(Path(self.addresses[name])).close()
        except (KeyError, OSError):
            service = Service(module, arguments, {**environment.for_services(self.threads), **env})
            self._own.append(service)
            self.addresses[name] = str(service.folder)
        return Path(self.addresses[name])
