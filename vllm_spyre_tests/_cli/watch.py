"""`check --watch`: keep vLLM imported, and run again whenever the engines' code is edited.

That is any file of the plugin, and any source that an engine or its launcher has loaded. Each engine
is forked afresh, so it runs an edit to what it imports itself. An edit to what the launcher holds,
or to a data file that it may have read, starts a new launcher.
"""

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

_POLL = 0.2


def watch(session: Session, run_tests: Callable[[], int]) -> int:
    """Runs until interrupted, and returns the last run's exit code."""
    plugins = {spec.backend.plugin for spec in session.specs if not spec.skip_reason}
    folders = list(filter(None, map(package_folder, plugins)))
    if not folders:
        raise UsageError("--watch found no plugin to watch. See `vllm-spyre-tests doctor`")
    importlib.import_module("pytest")
    with tempfile.TemporaryDirectory(prefix="vllm-tests-", ignore_cleanup_errors=True) as lists:
        os.environ[sources.VARIABLE] = lists
        held: dict[str, Stamp] = {}
        while True:
            of_plugin = _snapshot(folders)
            session.start_services(session.specs)
            status = in_a_fork(run_tests)
            held |= sources.take(Path(lists, sources.OF_LAUNCHERS))
            loaded = sources.take(Path(lists, sources.OF_ENGINES)) | held
            loaded = {path: stamp for path, stamp in loaded.items() if stamp_of(path)}
            places = f"{', '.join(map(str, folders))} and {len(loaded)} imported files"
            log.info(f"exit code {status}; watching {places} (Ctrl-C ends this)")
            try:
                while not (changed := _changes(folders, of_plugin, loaded)):
                    time.sleep(_POLL)
            except KeyboardInterrupt:
                return status
            log.info(f"changed: {', '.join(sorted(Path(path).name for path in changed))}")
            for path in changed:  # Python trusts bytecode of the same size and second
                with contextlib.suppress(OSError):
                    Path(importlib.util.cache_from_source(path)).unlink()
            of_engines = {
                path for path in (*of_plugin, *loaded) if path.endswith(".py")
            } - held.keys()
            if changed - of_engines:
                log.info("vLLM may load that file on import, so it is imported again")
                session.services.close()
                held = {}


def _changes(
    folders: Sequence[Path], of_plugin: dict[str, Stamp], loaded: dict[str, Stamp]
) -> set[str]:
    edited = {path for path, _ in _snapshot(folders).items() ^ of_plugin.items()}
    return edited | {path for path, stamp in loaded.items() if stamp_of(path) != stamp}


def _snapshot(folders: Sequence[Path]) -> dict[str, Stamp]:
    paths = (path for folder in folders for path in folder.rglob("[!.]*"))
    names = (str(path) for path in paths if path.suffix in (".py", ".yaml", ".json"))
    return {name: stamp for name in names if (stamp := stamp_of(name))}


def in_a_fork(run_tests: Callable[[], int]) -> int:
    """pytest keeps state in its modules, so each run gets a copy of this process."""
    parent = os.getpid()
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    status = 3
    try:
        when_orphaned(parent, lambda: os._exit(1))
        status = int(run_tests())
    except Exception:
        traceback.print_exc()
    finally:
        print(end="", flush=True)
        os._exit(status)
