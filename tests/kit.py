"""Run the kit in a process of its own, and read what it leaves."""

import contextlib
import fcntl
import http.server
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import termios
import threading
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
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
from vllm_spyre_tests._session import services
plain = services.Services.__init__
def sharing(self, workers=1, shared=None):
    plain(self, workers, shared or json.loads(sys.argv[1]))
services.Services.__init__ = sharing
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
    def __init__(self, folder, shared=None):
        self.folder = folder
        self.env = {_TAG: uuid.uuid4().hex}
        self.python = sys.executable
        self._shared = shared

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

    def command(self, *arguments):
        how = (
            ["-c", _WARM, json.dumps(self._shared)] if self._shared else ["-m", "vllm_spyre_tests"]
        )
        return [self.python, *how, *map(str, arguments)]

    @staticmethod
    def allow_ctrl_c():
        """A shell starts background jobs with Ctrl-C ignored, and children inherit that."""
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def start(self, *arguments, **env):
        with (self.folder / "output.txt").open("w") as output:
            return subprocess.Popen(
                self.command(*arguments),
                cwd=self.folder,
                env=os.environ | self.env | env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=self.allow_ctrl_c,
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


class Terminal:
    def __init__(self, kit, *arguments):
        self._master, slave = os.openpty()
        self.screen = ""
        self.process = subprocess.Popen(
            kit.command(*arguments),
            cwd=kit.folder,
            env=os.environ | kit.env,
            stdin=slave,
            stdout=slave,
            stderr=slave,
            start_new_session=True,
            preexec_fn=lambda: (kit.allow_ctrl_c(), fcntl.ioctl(0, termios.TIOCSCTTY, 0)),
        )
        self._slave = slave

    def _read(self):
        while select.select([self._master], [], [], 0)[0]:
            text = os.read(self._master, 2**16).decode(errors="replace")
            print(text, end="")
            self.screen += text
        return self.screen

    def answer(self, prompt_number, line):
        def prompted():
            assert self.process.poll() is None, self._read()
            return self._read().count("(Pdb) ") >= prompt_number

        wait_for(prompted)
        os.write(self._master, f"{line}\n".encode())

    def finish(self):
        wait_for(lambda: self._read() and self.process.poll() is not None)
        self._read()
        os.close(self._master)
        os.close(self._slave)
        return self.process.returncode


def beside(folder, *requirements):
    """A folder for PYTHONPATH, with other versions of packages than the stack's."""
    command = [shutil.which("uv"), "pip", "install", "--quiet", "--python", sys.executable]
    subprocess.run([*command, "--target", folder, *requirements], check=True, cwd=ROOT)
    return str(folder)


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the wait ran out"
        time.sleep(0.1)
    return value


@contextlib.contextmanager
def serving(answer):
    """A server on loopback. `answer` takes the handler of each request."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with contextlib.suppress(ConnectionError):
                answer(self)

        do_POST = do_HEAD = do_GET

        def reply(self, body, status=200, **headers):
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.send_response(status)
            usual = {"Content-Type": "application/json", "Content-Length": len(data)}
            for name, value in (usual | headers).items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else data)

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
