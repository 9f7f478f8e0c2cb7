"""Notes which statements of an instrumented plugin have run. An engine's processes import this.

Each statement has a byte in a file that is mapped into memory, so no note is lost when vLLM kills a
process. A variable names the file, and an engine has that of the pytest worker that started it.
"""

import functools
import mmap
import os
from pathlib import Path

VARIABLE, SIZE = "FAULTBANK_PROBES", 2**16


def hit(statement: int) -> None:
    import torch

    if not torch.compiler.is_compiling():  # A note would break the graph.
        hits_in(os.environ[VARIABLE])[statement] = 1


@functools.cache
def hits_in(path: str) -> mmap.mmap:
    with Path(path).open("a+b") as file:
        file.truncate(SIZE)
        return mmap.mmap(file.fileno(), SIZE)


def take(path: str) -> set[int]:
    """Return the statements that have run since the last call."""
    hits = hits_in(path)
    seen, hits[:] = hits[:], bytes(SIZE)
    return {statement for statement, has_run in enumerate(seen) if has_run}
