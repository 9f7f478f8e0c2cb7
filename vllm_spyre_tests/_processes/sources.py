"""Record each source file that an engine loads, so that `--watch` can tell when one changes.

The files of a launcher, the process that forks engines, go into a list of their own.
"""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any

VARIABLE = "_VLLM_SPYRE_TESTS_SOURCES"
"""This variable names the folder for the two lists of files. Without it, nothing is recorded."""
LAUNCHER_LIST, ENGINE_LIST = "launchers.jsonl", "engines.jsonl"
Stamp = tuple[int, int]
"""A file's modification time in nanoseconds, and its size."""


def stamp_of(path: str) -> Stamp | None:
    try:
        stat = os.stat(path)  # noqa: PTH116  (thousands of these are polled)
    except OSError:
        return None
    return stat.st_mtime_ns, stat.st_size


def note_from_now_on(in_a_launcher: bool) -> None:
    """Record the files that this process and its forks load.

    An engine may be killed at any time, so each entry is written at once.
    """
    if not (folder := os.environ.get(VARIABLE)):
        return
    launcher, seen = os.getpid() if in_a_launcher else None, set[str]()

    def listen(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec":
            code = arguments[0]
            path = getattr(code, "co_filename", None)
        elif event in ("compile", "import"):  # for syntax errors and extension modules
            path = arguments[1]  # after the source, or the module's name
        else:
            return
        if isinstance(path, str) and path not in seen and (stamp := stamp_of(path)):
            seen.add(path)
            listing = Path(folder, LAUNCHER_LIST if os.getpid() == launcher else ENGINE_LIST)
            # Text mode could import a codec, which would call this hook again.
            with contextlib.suppress(OSError), listing.open("ab") as file:
                file.write(f"{json.dumps([path, *stamp])}\n".encode())

    sys.addaudithook(listen)


def take(listing: Path) -> dict[str, Stamp]:
    """Return the files that were recorded since the last call, and delete the list."""
    try:
        lines = listing.read_text("ascii").splitlines(keepends=True)
    except FileNotFoundError:
        return {}
    listing.unlink()
    entries = (json.loads(line) for line in lines if line.endswith("\n"))
    return {path: (modified, size) for path, modified, size in entries}
