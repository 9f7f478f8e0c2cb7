"""Measure line coverage for `--cov`, in the process that forks engines and in all its descendants.

coverage.py writes its data when a process exits, but vLLM kills its own processes. So each process
writes its lines as it goes.
"""

import json
import os
import threading
import time
import uuid
from pathlib import Path
from typing import Any

from vllm_spyre_tests._base.files import write_atomically

VARIABLE = "_VLLM_SPYRE_TESTS_COVERAGE"
"""This variable holds a JSON list: the folder to write to, and then the folders to measure."""
PERIOD = 0.4
"""A process waits this many seconds between two writes."""
_forking = threading.Lock()
"""This keeps a fork from happening while the writing thread is inside coverage.py."""


def measure_from_now_on() -> None:
    if not (setting := os.environ.get(VARIABLE)):
        return
    from coverage import Coverage

    output_folder, *folders = json.loads(setting)
    measuring = Coverage(data_file=None, config_file=False, include=[f"{f}/*" for f in folders])
    measuring.set_option("run:disable_warnings", ["no-data-collected", "already-imported"])
    measuring.start()

    def begin() -> None:
        path = Path(output_folder, f"{uuid.uuid4().hex}.json")
        threading.Thread(target=_keep_writing, args=[measuring, path], daemon=True).start()

    release = _forking.release
    os.register_at_fork(before=_forking.acquire, after_in_parent=release, after_in_child=release)
    os.register_at_fork(after_in_child=begin)
    begin()


def _keep_writing(measuring: Any, path: Path) -> None:
    written: dict[str, list[int]] = {}
    while True:
        time.sleep(PERIOD)
        if not os.environ.get(VARIABLE):  # the kit clears it in forks that are no engine
            return
        with _forking:
            data = measuring.get_data()
            lines = {file: data.lines(file) for file in data.measured_files()}
            if lines != written:
                write_atomically(path, json.dumps(written := lines))
