"""`check --watch`: keep vLLM imported, and run again whenever the plugin is edited.

Each engine is forked afresh and imports the plugin's worker code itself, so it runs the edit.
The few plugin files that vLLM loads on import are already in the launcher. An edit to one of
those, or to a data file that they may have read, starts a new launcher.
"""

import contextlib
import importlib.util
import json
import os
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from vllm_spyre_tests._cli.common import say
from vllm_spyre_tests._data.errors import UsageError
from vllm_spyre_tests._processes.services import IMPORTED, when_orphaned
from vllm_spyre_tests._runs.services import Services
from vllm_spyre_tests._runs.targets import Target

_POLL = 0.2


def watch(targets: Sequence[Target], services: Services, run_tests: Callable[[], int]) -> int:
    """Runs until interrupted, and returns the last run's exit code."""
    specs = map(importlib.util.find_spec, {t.backend.plugin.replace("-", "_") for t in targets})
    folders = [Path(spec.origin).parent for spec in specs if spec and spec.origin]
    if not folders:
        raise UsageError("--watch found no plugin to watch. See `vllm-spyre-tests doctor`")
    importlib.import_module("pytest")
    before = _snapshot(folders)
    while True:
        for target in targets:
            services.launcher(target.backend)
        services.reference().close()
        status = in_a_fork(run_tests)
        say(f"exit code {status}; watching {', '.join(map(str, folders))} (Ctrl-C ends this)")
        try:
            while (after := _snapshot(folders)) == before:
                time.sleep(_POLL)
        except KeyboardInterrupt:
            return status
        changed = {p for p in before.keys() | after.keys() if before.get(p) != after.get(p)}
        before = after
        say(f"changed: {', '.join(sorted(path.name for path in changed))}")
        for path in changed:  # Python trusts bytecode of the same size and second
            with contextlib.suppress(OSError):
                Path(importlib.util.cache_from_source(str(path))).unlink()
        imported = _imported(services)
        if any(path.suffix != ".py" or _module(path, folders) in imported for path in changed):
            say("vLLM may load that file on import, so it is imported again")
            services.close()


def _module(path: Path, folders: Sequence[Path]) -> str:
    package = next(folder for folder in folders if path.is_relative_to(folder))
    return ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(
        ".__init__"
    )


def _imported(services: Services) -> set[str]:
    modules: set[str] = set()
    for folder in services.addresses.values():
        with contextlib.suppress(OSError, ValueError):
            modules |= set(json.loads(Path(folder, IMPORTED).read_text()))
    return modules


def _snapshot(folders: Sequence[Path]) -> dict[Path, tuple[int, int]]:
    state = {}
    for path in (path for folder in folders for path in folder.rglob("[!.]*")):
        if path.suffix in (".py", ".yaml", ".json"):
            with contextlib.suppress(OSError):
                state[path] = (path.stat().st_mtime_ns, path.stat().st_size)
    return state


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
