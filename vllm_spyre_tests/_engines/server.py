"""vLLM's OpenAI server: one of our own on loopback, or one that is already running."""

import contextlib
import json
import shlex
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vllm_spyre_tests._data.api_key import without_key
from vllm_spyre_tests._data.scenarios import Request
from vllm_spyre_tests._data.terms import Kind
from vllm_spyre_tests._data.transcripts import Breakdown, EngineFacts, Transcript
from vllm_spyre_tests._engines.base import Launch, StartFailed
from vllm_spyre_tests._engines.http import Driver
from vllm_spyre_tests._engines.logs import breakdown_of
from vllm_spyre_tests._engines.payloads import storable
from vllm_spyre_tests._models import adapters
from vllm_spyre_tests._processes.children import ChildEnded

_MAIN = "vllm_spyre_tests._engines.server_child:main"
_PRELOAD = (
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.openai",
    "vllm.entrypoints.cli.run_batch",
    "vllm.v1.engine.async_llm",
)
_SERVED_NAME = "model"
_PORT_ATTEMPTS = 3


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _flags(arguments: Mapping[str, Any]) -> Iterator[str]:
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            yield f"--{flag}" if value else f"--no-{flag}"
        elif isinstance(value, list):
            yield from (f"--{flag}", *map(str, value))
        else:
            yield from (f"--{flag}", value if isinstance(value, str) else json.dumps(value))


class OwnServer:
    """The handle on a child that runs `vllm serve`."""

    def __init__(self, launch: Launch) -> None:
        self._compilations, self._model = launch.compilations, Path(launch.arguments["model"])
        for attempts_left in reversed(range(_PORT_ATTEMPTS)):
            try:
                self._start(launch, _free_port())
                return
            except StartFailed as failure:
                if not (attempts_left and "address already in use" in failure.log.lower()):
                    raise

    def _start(self, launch: Launch, port: int) -> None:
        arguments = dict(launch.arguments)
        model = arguments.pop("model")
        arguments |= {"host": "127.0.0.1", "port": port, "served_model_name": _SERVED_NAME}
        command = ["vllm", "serve", model, *_flags(arguments)]
        environment = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
        if arguments.get("enable_lora"):
            environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
        preload = _PRELOAD if launch.forks else ()
        self._child = launch.child(_MAIN, environment, preload)
        self._child.send({"command": command, **launch.preparations})
        deadline = time.monotonic() + launch.start_timeout
        try:
            self._driver = Driver(
                f"http://127.0.0.1:{port}/v1",
                launch.kind,
                launch.step_timeout,
                ours=True,
                is_paused=self._child.is_paused,
            )
            self._driver.model = _SERVED_NAME
            # The facts come over our own wire, so a stranger on this port cannot pass for it.
            while time.monotonic() < deadline:
                if self._child.is_paused():
                    deadline = time.monotonic() + launch.start_timeout
                _knock(port)
                with contextlib.suppress(TimeoutError):
                    self.facts = EngineFacts.model_validate(self._child.receive(0))
                    return
            failure = breakdown_of(
                "start", f"the server did not start in {launch.start_timeout:g} s", ""
            )
        except ChildEnded as ended:
            event = f"the server {ended} while starting"
            failure = breakdown_of("start", event, self.log(), self._child.exit_code)
        log = self.log()
        self.close()
        raise StartFailed(failure.but(cause=f"{failure.cause}\n  {shlex.join(command)}"), log)

    def run(self, requests: Sequence[Request]) -> Transcript:
        start = self._child.log_size()
        for adapter in filter(None, (request.adapter for request in requests)):
            self._driver.load_adapter(adapter, adapters.folder_of(adapter, self._model))
        transcript = self._driver.run(requests)
        if (breakdown := transcript.breakdown) and breakdown.kind == "crash":
            ending = self._child.ending(wait=1)
            event = f"the server {ending}" if ending else breakdown.cause
            logged = breakdown_of("crash", event, self._child.log(start), self._child.exit_code)
            return transcript.but(breakdown=logged.but(words=logged.words or breakdown.words))
        return transcript.but(compilations=self._compilations(self._child.log(start, whole=True)))

    def log(self, whole: bool = False) -> str:
        return self._child.log(whole=whole)

    def close(self) -> None:
        self._driver.close()
        self._child.close()


def _knock(port: int) -> None:
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1) as door:
        door.sendall(b"GET /health HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\n\r\n")
        door.recv(1)


class RunningServer:
    """A server that someone else started."""

    def __init__(self, url: str, model: str, kind: Kind, timeout: float) -> None:
        self._driver = Driver(url, kind, timeout, ours=False)
        try:
            entry = _entry_for(model, self._driver.models(), url)
        except BaseException:
            self._driver.close()
            raise
        self._driver.model, context = entry["id"], entry.get("max_model_len")
        self.facts = EngineFacts(context=context if isinstance(context, int) else 0, platform=url)

    def run(self, requests: Sequence[Request]) -> Transcript:
        return self._driver.run(requests)

    def log(self, whole: bool = False) -> str:
        return ""

    def close(self) -> None:
        self._driver.close()


def _entry_for(model: str, listed: list[dict[str, Any]], url: str) -> dict[str, Any]:
    """vLLM lists each `--served-model-name` with the same `root`, and each adapter with a `parent`."""
    served = [entry for entry in listed if isinstance(entry.get("id"), str)]
    bases = [entry for entry in served if not entry.get("parent")]
    only_one = len({str(entry.get("root") or entry["id"]) for entry in bases}) == 1
    matches = (
        [entry for entry in served if entry["id"] == model]
        or [entry for entry in bases if entry.get("root") == model]
        or (bases if only_one else [])
    )
    if matches:
        return matches[0]
    cause = f"{url} lists no model with an id"
    if served:
        cause = f"{url} serves {[entry['id'] for entry in served]}, and not {model!r}"
    raise StartFailed(Breakdown(kind="start", cause=storable(without_key(cause))))
