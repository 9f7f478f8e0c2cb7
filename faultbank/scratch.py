"""Runs the kit again and again on one scratch copy of the plugin, with vLLM imported only once."""

import contextlib
import os
import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from unittest import mock

from faultbank.planting import Patch, copy_plugin
from vllm_spyre_tests._backends import registry
from vllm_spyre_tests._cli.watch import in_a_fork
from vllm_spyre_tests._processes import machine
from vllm_spyre_tests._session.services import Services
from vllm_spyre_tests._triage.triage import Triager

_LOADED_ON_IMPORT = ("platform.py", "envs.py", "stats_logger.py")


def without_triage() -> contextlib.AbstractContextManager[object]:
    """Keep the kit from looking into a failure, which takes longer than finding it."""
    return mock.patch.object(Triager, "follow_up", lambda _, __, record, *___: (record, None))


class Scratch:
    """A copy of the plugin, and the services that import it. A process can have only one."""

    def __init__(self, folder: Path) -> None:
        self._parent = folder / "plugin"
        os.environ["PYTHONPATH"] = os.pathsep.join(
            map(str, [self._parent, Path(__file__).parents[1]])
        )
        self.services = Services(workers=machine.cores())

    def copy(self, distribution: str) -> None:
        """Start again from a clean copy."""
        self.services.close()
        shutil.rmtree(self._parent, ignore_errors=True)
        self.plugin = copy_plugin(self._parent, distribution.replace("-", "_"))

    def run(
        self, action: Callable[[], int], patch: Patch, backends: Iterable[str], log: Path
    ) -> int:
        """Call `action` in a fork. vLLM is imported anew if that would load the patch's file."""
        is_imported = (
            self.plugin.name == "vllm" or patch.library or patch.file.endswith(_LOADED_ON_IMPORT)
        )

        def quietly() -> int:
            with log.open("w") as file:
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(file.fileno(), stream.fileno())
            sys.path.insert(0, str(self._parent))  # the kit reads the plugin's files too
            return action()

        if is_imported:
            self._end_launchers()
        for backend in backends:
            self.services.launcher(registry.load(backend))
        self.services.reference().close()
        status = in_a_fork(quietly)
        if is_imported:
            self._end_launchers()
        return status

    def _end_launchers(self) -> None:
        for name, address in self.services.addresses.items():
            if name.startswith("launcher"):
                self.services.end_launcher(Path(address))
