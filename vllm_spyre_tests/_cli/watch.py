"""`check --watch` runs again whenever you edit the plugin, or any other source that an engine has
loaded. It keeps vLLM imported, so most edits take only seconds.
"""

# The launcher is the process that imports vLLM and forks the engines. Each engine is forked afresh,
# so it picks up an edit to a file that it imports itself. An edit to what the launcher has
# imported, or to a data file that it may have read, starts a new launcher.

import contextlib
import importlib
import os
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.log import log
from vllm_spyre_tests._base.packages import package_folder
from vllm_spyre_tests._processes import sources
from vllm_spyre_tests._processes.services import when_orphaned
from vllm_spyre_tests._processes.sources import Stamp, stamp_of
from vllm_spyre_tests._session.session import Session

_POLL_SECONDS = 0.2


def watch(session: Session, run_tests: Callable[[], int]) -> int:
    """Run the tests after each edit until interrupted, and return the last run's exit code."""
    plugins = {spec.backend.plugin for spec in session.specs if not spec.skip_reason}
    folders = list(filter(None, map(package_folder, plugins)))
    if not folders:
        raise UsageError("--watch found no plugin to watch. See `vllm-spyre-tests doctor`")
    importlib.import_module("pytest")  # once, for all the forks
    with tempfile.TemporaryDirectory(
        prefix="vllm-tests-", ignore_cleanup_errors=True
    ) as lists_folder:
        os.environ[sources.VARIABLE] = lists_folder
        launcher_files: dict[str, Stamp] = {}
        while True:
            plugin_files = _snapshot(folders)
            session.start_services(session.specs)
            status = in_a_fork(run_tests)
            launcher_files |= sources.take(Path(lists_folder, sources.LAUNCHER_LIST))
            loaded = sources.take(Path(lists_folder, sources.ENGINE_LIST)) | launcher_files
            loaded = {path: stamp for path, stamp in loaded.items() if stamp_of(path)}
            places = f"{', '.join(map(str, folders))} and {len(loaded)} imported files"
            log.info(f"exit code {status}; watching {places} (Ctrl-C ends this)")
            try:
                while not (changed := _changes(folders, plugin_files, loaded)):
                    time.sleep(_POLL_SECONDS)
            except KeyboardInterrupt:
                return status
            log.info(f"changed: {', '.join(sorted(Path(path).name for path in changed))}")
            for path in changed:  # a .pyc misses an edit of equal size within one second
                with contextlib.suppress(OSError):
                    Path(importlib.util.cache_from_source(path)).unlink()
            engine_files = {
                path for path in (*plugin_files, *loaded) if path.endswith(".py")
            } - launcher_files.keys()
            if changed - engine_files:
                log.info("vLLM may load that file on import, so it is imported again")
                session.services.close()
                launcher_files = {}


def _changes(
    folders: Sequence[Path], plugin_files: dict[str, Stamp], loaded: dict[str, Stamp]
) -> set[str]:
    edited = {path for path, _ in _snapshot(folders).items() ^ plugin_files.items()}
    return edited | {path for path, stamp in loaded.items() if stamp_of(path) != stamp}


def _snapshot(folders: Sequence[Path]) -> dict[str, Stamp]:
    """Map each source or data file to its modification time and size."""
    paths = (path for folder in folders for path in folder.rglob("[!.]*"))
    names = (str(path) for path in paths if path.suffix in (".py", ".yaml", ".json"))
    return {name: stamp for name in names if (stamp := stamp_of(name))}


def in_a_fork(run_tests: Callable[[], int]) -> int:
    """Run the tests in a fork of this process, because pytest keeps state in its modules."""
    parent = os.getpid()
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    status = 3  # pytest's exit code for an internal error
    try:
        when_orphaned(parent, lambda: os._exit(1))
        status = int(run_tests())
    except Exception:
        traceback.print_exc()
    finally:
        print(end="", flush=True)
        os._exit(status)
