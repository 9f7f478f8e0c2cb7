"""The kit starts vLLM's OpenAI server on loopback, or tests a server that is already running.

Under `--base-url`, `--model` names the weights that Hugging Face runs for comparison. Requests go
to the model with that `id` or `root` in `/v1/models`, or else to the only model served. `--backend`
and `--dtype` decide how far logprobs may differ, so give the dtype that the server computes in.
Tests that need control of the engine skip. No failure is excused as a known one, since the server's
plugin need not be the installed one.

- The key comes from `VLLM_API_KEY` or `OPENAI_API_KEY`. It is not printed or stored, even if the
  server echoes it. Text that the model generated is kept, even if the key occurs in it.
- After a 429 the request is sent up to four times, with the pause that `Retry-After` asks for, up
  to 10 s. If every try gets a 429, the other answers are judged, and if they are right the test is
  inconclusive, which means that it could not tell right from wrong.
- A test is inconclusive if the server gives tokens as text, without their ids.
- With a reasoning parser, the reasoning and the text together must be the decoded token ids, apart
  from tags such as `<think>`.
- The kit reports a hang if no token comes for the configured `timeouts.step`, even if keep-alive
  pings do, or if a stream runs 100 tokens past `max_tokens`. Each 4,096 tokens of the longest
  prompt add `timeouts.step` once more.
"""

import contextlib
import json
import shlex
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vllm_spyre_tests._base.secrets import without_key
from vllm_spyre_tests._base.terms import Kind
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._processes.children import ChildEnded
from vllm_spyre_tests._records.crashes import Crash
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import EngineFacts, Transcript
from vllm_spyre_tests._vllm.arguments import engine_arguments, preparations, with_scratch
from vllm_spyre_tests._vllm.base import Spawn, StartFailed, observed
from vllm_spyre_tests._vllm.hangs import Watchdog, failed_start, where_stuck
from vllm_spyre_tests._vllm.hooks import VllmHooks
from vllm_spyre_tests._vllm.http import Driver
from vllm_spyre_tests._vllm.late_compilations import Compilations
from vllm_spyre_tests._vllm.payloads import storable
from vllm_spyre_tests._vllm.server_controls import ServerControls
from vllm_spyre_tests._vllm.tracebacks import crash_of

_MAIN = "vllm_spyre_tests._vllm.server_child:main"
SERVER_MODULES = (
    "vllm.entrypoints.cli.main",
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.openai",
    "vllm.entrypoints.cli.run_batch",
    "vllm.v1.engine.async_llm",
    "vllm.entrypoints.anthropic.api_router",
    "vllm.entrypoints.openai.chat_completion.api_router",
    "vllm.entrypoints.openai.completion.api_router",
    "vllm.entrypoints.openai.responses.api_router",
    "vllm.entrypoints.serve.cache.api_router",
    "vllm.entrypoints.serve.render.api_router",
    "uvicorn.protocols.websockets.auto",
)
_SERVED_NAME = "model"
_PORT_ATTEMPTS = 3


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def command_line_flags(arguments: Mapping[str, Any]) -> Iterator[str]:
    """Turn keyword arguments into the flags of `vllm serve`."""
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

    def __init__(
        self, spec: EngineSpec, features: Sequence[VllmHooks], spawn: Spawn, scratch: Path
    ) -> None:
        self._spec, self._features, self._scratch = spec, features, scratch
        for attempts_left in reversed(range(_PORT_ATTEMPTS)):
            try:
                self._start(spec, spawn, _free_port())
                return
            except StartFailed as failure:
                if not (attempts_left and "address already in use" in failure.log.lower()):
                    raise

    def _start(self, spec: EngineSpec, spawn: Spawn, port: int) -> None:
        arguments = with_scratch(engine_arguments(spec), self._scratch)
        model = arguments.pop("model")
        arguments |= {"host": "127.0.0.1", "port": port, "served_model_name": _SERVED_NAME}
        command = ["vllm", "serve", model, *command_line_flags(arguments)]
        preload = SERVER_MODULES if spec.forks else ()
        self.child = spawn(_MAIN, {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}, preload)
        startup = {"command": command, "features": self._features, "kind": spec.setup.kind}
        self.child.send(startup | preparations(spec, self._scratch))
        deadline, url = time.monotonic() + spec.start_timeout, f"http://127.0.0.1:{port}/v1"
        try:
            kind, timeout = spec.setup.kind, spec.step_timeout
            self._driver = Driver(
                url, kind, timeout, spec.folder, self._features, self.child.is_paused
            )
            self._driver.model = _SERVED_NAME
            self._driver.controls = ServerControls(self._driver, spec.folder, self._scratch)
            # The first ping that reaches the child makes it send the engine's settings (its facts)
            # over its pipe, so no other server on this port can pass for it.
            while time.monotonic() < deadline:
                if self.child.is_paused():  # in a debugger
                    deadline = time.monotonic() + spec.start_timeout
                self._driver.ping()
                with contextlib.suppress(TimeoutError):
                    self.facts: EngineFacts = self.child.receive(0)
                    watchdog = Watchdog(spec, self.child, self._driver.generated)
                    self._driver.calls.is_stuck = watchdog.is_stuck
                    return
            raise TimeoutError
        except (ChildEnded, TimeoutError) as error:
            failure = failed_start("server", self.child, error, spec.start_timeout)
        self.close()
        cause = f"{failure.crash.cause}\n  {shlex.join(command)}"
        raise StartFailed(failure.crash.but(cause=cause), failure.log)

    def run(self, requests: Sequence[Request]) -> Transcript:
        compilations = Compilations(self._spec, self.child, self.facts)
        transcript = self._driver.run(requests)
        if (crash := transcript.crash) and crash.kind == "crash":
            ending = self.child.ending(wait=1)
            event = f"the server {ending}" if ending else crash.cause
            log = self.child.log(compilations.start, whole=True)
            logged = crash_of("crash", event, log, self.child.exit_code)
            return transcript.but(crash=logged.but(words=logged.words or crash.words))
        if crash:
            transcript = transcript.but(crash=crash.but(stack=where_stuck(self.child)))
        return transcript.but(**observed([compilations], transcript.outputs))

    def close(self) -> None:
        self._driver.close()
        self.child.close()


class RunningServer(Driver):
    """A server that someone else started."""

    def __init__(
        self, url: str, model: str, kind: Kind, timeout: float, features: Sequence[VllmHooks]
    ) -> None:
        super().__init__(url, kind, timeout, None, features)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            entry = _entry_for(model, self.models(), url)
            on_failure.pop_all()
        self.model, context = entry["id"], entry.get("max_model_len")
        self.facts = EngineFacts(context=context if isinstance(context, int) else 0, platform=url)


def _entry_for(model: str, listed: list[dict[str, Any]], url: str) -> dict[str, Any]:
    """Pick the entry of `/v1/models` to send requests to, or raise `StartFailed`.

    vLLM lists each `--served-model-name` with the same `root`, and each adapter with a `parent`.
    """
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
    raise StartFailed(Crash(kind="start", cause=storable(without_key(cause))))
