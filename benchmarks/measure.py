"""Time whole processes, and watch their memory."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

KIT = (sys.executable, "-m", "vllm_spyre_tests")


@dataclass(frozen=True)
class Measurement:
    """What one whole process cost."""

    seconds: float
    peak_bytes: int
    """Of all the processes together. Pages that forks share are counted once."""
    last_line: str


def measure(
    command: Sequence[str | Path],
    folder: Path,
    env: Mapping[str, str] | None = None,
    memory_every: float | None = None,
) -> Measurement:
    """The command must succeed."""
    peak, began = 0, time.monotonic()
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(
            command, cwd=folder, env=os.environ | dict(env or {}), stdout=output, stderr=output
        )
        while process.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(memory_every)
            peak = max(peak, _memory(process.pid)) if process.returncode is None else peak
        seconds = time.monotonic() - began
        output.seek(0)
        printed = output.read()
    if process.returncode:
        sys.exit(f"{list(map(str, command))} failed:\n{printed[-4000:]}")
    last_line = (printed.strip().splitlines() or [""])[-1]
    print(
        f"{seconds:7.1f} s  {' '.join(map(str, command[1:]))[:70]}  {last_line[-70:]}",
        file=sys.stderr,
    )
    return Measurement(seconds, peak, last_line)


def _memory(pid: int) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total
