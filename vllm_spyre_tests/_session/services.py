"""A run has long-lived helper processes: a launcher for each backend, and the reference.

A launcher starts the engines' processes. The reference holds Hugging Face's models.
"""

import hashlib
import os
import sys
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from pathlib import Path

from vllm_spyre_tests._backends.base import Backend
from vllm_spyre_tests._base.files import cache_folder
from vllm_spyre_tests._base.options import digest
from vllm_spyre_tests._base.packages import installed_version
from vllm_spyre_tests._processes import machine
from vllm_spyre_tests._processes.children import LAUNCHER
from vllm_spyre_tests._processes.containment import CONTAINED
from vllm_spyre_tests._processes.services import Service, connect
from vllm_spyre_tests._reference.client import SERVICE

_REFERENCE = "reference"
_LLM = "vllm.entrypoints.llm"
PRELOAD = (
    _LLM,
    "vllm.v1.engine.llm_engine",
    "vllm.v1.sample.sampler",
    "vllm.v1.core.sched.scheduler",
    "vllm.model_executor.model_loader",
    "torch._inductor.compile_fx",
    "vllm_spyre_tests._vllm.offline_child",
    "vllm_spyre_tests._features",
)
"""Nearly every engine imports these modules. None of them computes anything or opens a device."""


class Services:
    """This class starts each helper process when it is first needed, and again if it has died.

    Another process shares the helpers by passing `addresses` as `shared`.
    """

    def __init__(self, workers: int = 1, shared: Mapping[str, str] | None = None) -> None:
        self.threads = max(1, machine.cores() // workers)
        self.addresses = dict(shared or {})
        self._started_here: list[Service] = []

    def launcher(self, backend: Backend) -> Path:
        """Return the folder of the backend's launcher, which is its address for `connect`.

        Unless the backend's engines can be forked after vLLM's import, it preloads no module.
        """
        modules = [*PRELOAD, *backend.preload] if backend.forks_engines else []
        env = {**_allocator_settings(backend), **backend.import_environment()}
        return self._ensure(f"launcher {backend.name}", LAUNCHER, modules, env)

    def launcher_with(
        self, backend: Backend, variables: Mapping[str, str], tag: str, imports_vllm: bool = False
    ) -> Path:
        """Return a launcher that has `variables` in place of the backend's.

        It preloads nothing, or with `imports_vllm` what `from vllm import LLM` does. Each `tag` gets
        a launcher of its own.
        """
        env = {**_allocator_settings(backend), **variables, **CONTAINED}
        name = f"launcher {backend.name} {digest(variables)} {tag}"
        return self._ensure(name, LAUNCHER, [_LLM] if imports_vllm else [], env)

    def end_launcher(self, folder: Path) -> None:
        """Stop a launcher to free its memory, unless another process started it."""
        for service in [started for started in self._started_here if started.folder == folder]:
            self._started_here.remove(service)
            service.close()

    def reference(self) -> Connection:
        return connect(self._ensure(_REFERENCE, SERVICE, [], _huge_pages()))

    def close(self) -> None:
        while self._started_here:
            self._started_here.pop().close()

    def _ensure(
        self, name: str, module: str, arguments: Sequence[str], env: Mapping[str, str]
    ) -> Path:
        """Return the folder of the named service, and start the service if it does not answer."""
        try:
            connect(Path(self.addresses[name])).close()
        except (KeyError, OSError):
            service = Service(module, arguments, {**service_environment(self.threads), **env})
            self._started_here.append(service)
            self.addresses[name] = str(service.folder)
        return Path(self.addresses[name])


def _allocator_settings(backend: Backend) -> dict[str, str]:
    return _huge_pages() if backend.hardware == "cpu" else {}


def _huge_pages() -> dict[str, str]:
    """Return the variable that makes `malloc` use huge pages.

    On CPU a plugin may copy its whole KV cache in each step, and most of that time is page faults.
    """
    return {"GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")}


def service_environment(threads: int) -> dict[str, str]:
    """Return a helper process's variables.

    The user's values win, except over `CONTAINED`, which keeps vLLM on loopback with no telemetry.
    """
    installation = hashlib.sha256(f"{sys.prefix} {installed_version('vllm')}".encode())
    unless_set = {
        "OMP_NUM_THREADS": str(threads),
        "OPENBLAS_NUM_THREADS": "1",
        "GOMP_SPINCOUNT": "10000",  # Threads that spin for long starve the other processes.
        "VLLM_CACHE_ROOT": str(cache_folder(f"vllm-{installation.hexdigest()[:12]}")),
    }
    return {name: os.environ.get(name) or value for name, value in unless_set.items()} | CONTAINED
