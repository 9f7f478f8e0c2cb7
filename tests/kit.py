"""Run the kit in a process of its own, and read what it leaves."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil

ONE_ENGINE = ("--model", "tiny-llama", "--mode", "continuous")
OFFLINE = ("-m", "not server and not multi")
HEADER = """
import pytest
from vllm_spyre_tests import Request, assert_matches_reference
pytest_plugins = ["vllm_spyre_tests.plugin"]
"""
_WARM = """
import json, sys
from vllm_spyre_tests._cli import main
from vllm_spyre_tests._runs import services
plain = services.Services.__init__
def lending(self, workers=1, lent=None):
    plain(self, workers, lent or json.loads(sys.argv[1]))
services.Services.__init__ = lending
sys.exit(main.main(sys.argv[2:]))
"""
_TAG = "KIT_TEST_RUN"


@dataclass
class Result:
    code: int
    output: str
    folder: Path

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    @property
    def outcomes(self):
        return {case["id"].rpartition("::")[2]: case["outcome"] for case in self.report["cases"]}

    @property
    def manifest(self):
        return json.loads((self.folder / "run.json").read_text())

    def case(self, name):
        (case,) = [case for case in self.report["cases"] if name in case["id"]]
        return case


class Kit:
    def __init__(self, folder, lent=None):
        self.folder = folder
        self.env = {_TAG: uuid.uuid4().hex}
        self.python = sys.executable
        self._lent = lent

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path

    def start(self, *arguments, **env):
        how = ["-c", _WARM, json.dumps(self._lent)] if self._lent else ["-m", "vllm_spyre_tests"]
        with (self.folder / "output.txt").open("w") as output:
            return subprocess.Popen(
                [self.python, *how, *map(str, arguments)],
                cwd=self.folder,
                env=os.environ | self.env | env,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )

    def output(self):
        return (self.folder / "output.txt").read_text()

    def __call__(self, *arguments, report="report", **env):
        extra = ("--report", report) if report and arguments[0] != "doctor" else ()
        code = self.start(*arguments, *extra, **env).wait(900)
        print(self.output())
        return Result(code, self.output(), self.folder / (report or ""))

    def processes(self):
        """Everything alive that descends from a command that this object started."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(_TAG) == self.env[_TAG] and process.status() != "zombie":
                    found.append(process)
        return found


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the wait ran out"
        time.sleep(0.1)
    return value
