"""For `--cov`: the lines that a launcher and all its descendants run.

coverage.py writes when a process exits, and vLLM kills its own. So each writes as it goes.
"""

import json
import os
import threading
import time
import uuid
from pathlib import Path
from typing import Any

from vllm_spyre_tests._base.files import write_atomically

VARIABLE = "VLLM_SPYRE_TESTS_COVERAGE"
"""In JSON: the folder for each process's lines, and then the folders to measure."""
PERIOD = 0.4
"""Seconds between two writes."""
_forking = threading.Lock()


def measure_from_now_on() -> None:
    if not (order := os.environ.get(VARIABLE)):
        return
    from coverage import Coverage

    parts, *folders = json.loads(order)
    measuring = Coverage(data_file=None, config_file=False, include=[f"{f}/*" for f in folders])
    measuring.set_option("run:disable_warnings", ["no-data-collected", "already-imported"])
    measuring.start()

    def begin() -> None:
        path = Path(parts, f"{uuid.uuid4().hex}.json")
        threading.Thread(target=_keep_writing, args=[measuring, path], daemon=True).start()

    release = _forking.release
    os.register_at_fork(before=_forking.acquire, after_in_parent=release, after_in_child=release)
    os.register_at_fork(after_in_child=begin)
    begin()


def _keep_writing(measuring: Any, path: Path) -> None:
    written: dict[str, list[int]] = {}
    while True:
        time.sleep(PERIOD)
        if not os.environ.get(VARIABLE):  # this process is no engine's
            return
        with _forking:
            data = measuring.get_data()
            lines = {file: data.lines(file) for file in data.measured_files()}
            if lines != written:
                write_atomically(path, json.dumps(written := lines))
