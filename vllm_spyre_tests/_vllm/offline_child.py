"""The process that holds an offline engine.

It runs scenarios, which are lists of timed requests in phases that run one after another. A
transcript is the record of what the engine did with one.
"""

import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from vllm_spyre_tests._base.terms import POOLING_KINDS
from vllm_spyre_tests._processes import debugger
from vllm_spyre_tests._records.crashes import Crash
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._vllm import offline_pooling, vllm_api, workers
from vllm_spyre_tests._vllm.base import observed
from vllm_spyre_tests._vllm.control import Controls
from vllm_spyre_tests._vllm.observers import OBSERVERS, Steps
from vllm_spyre_tests._vllm.offline_controls import OfflineControls
from vllm_spyre_tests._vllm.refusals import print_what_pydantic_hides
from vllm_spyre_tests._vllm.scheduling import Scheduling
from vllm_spyre_tests._vllm.stepper import Stalled, Stepper


def main(connection: Connection) -> None:
    """Start the engine, send its `EngineFacts`, and then run each scenario that arrives.

    A scenario is answered with heartbeats, which are False if no request got further, and then with
    the fields of its transcript. A dict that arrives before a scenario asks to capture one
    request's hidden states.
    """
    startup = connection.recv()
    vllm_api.prepare(startup)

    from vllm import LLM

    debugger.install()
    try:
        llm = LLM(**startup["arguments"])
    except Exception as error:
        print_what_pydantic_hides(error)
        debugger.post_mortem(error)
        raise
    scheduling = Scheduling(llm.llm_engine)
    facts = vllm_api.facts(llm.llm_engine.vllm_config, startup["features"])
    if facts.pipeline_parallel > 1 or facts.expert_parallel:
        facts = facts.but(**workers.layout(llm))
    controls = OfflineControls(llm, Path(startup["scratch"]))
    pool = next((total_blocks for total_blocks, _ in scheduling.pools()), None)  # the KV cache
    # A plugin may keep its limit on batch size times sequence length in an environment variable.
    volume = os.environ.get(startup["volume_variable"] or "")
    fields = vllm_api.request_fields(startup["kind"], server=False)
    connection.send(facts.but(pool=pool, volume=volume or None, request_fields=fields))
    try:
        while True:
            message, to_capture = connection.recv(), None
            if isinstance(message, dict):
                message, to_capture = connection.recv(), message
            requests = [Request.model_validate(request) for request in message]
            connection.send(
                _run(llm, scheduling, controls, startup, requests, connection, to_capture)
            )
    except EOFError:
        pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it is already shutting down
        if core := getattr(llm.llm_engine, "engine_core", None):
            core.shutdown()
        for process in multiprocessing.active_children():
            if process.daemon:  # Python ends these at exit, but not in a forked process
                process.terminate()


def _run(
    llm: Any,
    scheduling: Scheduling,
    controls: Controls,
    startup: dict[str, Any],
    requests: Sequence[Request],
    connection: Connection,
    to_capture: dict[str, Any] | None,
) -> dict[str, Any]:
    """Run one scenario, and return the fields of its transcript, also if the engine raises."""
    from vllm_spyre_tests._vllm import capture  # vLLM must be the first to import torch

    last_beat, has_moved = 0.0, False

    def heartbeat(moved: bool = True) -> None:
        nonlocal last_beat, has_moved
        has_moved |= moved
        if time.monotonic() - last_beat > 0.2:
            connection.send(has_moved)
            last_beat, has_moved = time.monotonic(), False

    kind, features = startup["kind"], startup["features"]
    stepper = Stepper(llm, scheduling, controls, features, requests, heartbeat, startup["folder"])
    observers = [observer(stepper) for observer in OBSERVERS]
    observers += [observer for feature in features for observer in feature.observers(stepper)]
    try:
        if kind in POOLING_KINDS:
            return offline_pooling.run(llm, scheduling, kind, requests, heartbeat)
        for feature in features:
            if (outputs := feature.run_offline(llm, requests, heartbeat)) is not None:
                return {"outputs": outputs}
        if to_capture:
            llm.collective_rpc(capture.begin, args=(stepper.name_of(to_capture["request"]),))
        stepper.run(observers)
        if to_capture:
            llm.collective_rpc(capture.save, args=(to_capture["path"],))
        outputs = stepper.outputs()
        return {"outputs": outputs, "calls": stepper.calls, **observed(observers, outputs)}
    except Stalled as stall:
        crash = stall.crash
    except Exception as error:
        traceback.print_exc(file=sys.stderr)
        debugger.post_mortem(error)
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{frame.name} ({frame.filename.rpartition('/')[2]}:{frame.lineno})"
        raised = f"{place}: {error!r:.1000}"
        crash = Crash(kind="crash", cause=f"the engine raised in {raised}", words=raised)
    outputs = stepper.outputs()
    steps = [observer for observer in observers if isinstance(observer, Steps)]
    return {"outputs": outputs, "crash": crash, "calls": stepper.calls, **observed(steps, outputs)}
