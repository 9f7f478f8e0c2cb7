"""The process that holds an offline engine."""

import signal
import sys
import time
import traceback
from collections.abc import Sequence
from typing import Any

from vllm_spyre_tests._data.scenarios import Request
from vllm_spyre_tests._data.terms import POOLING_KINDS
from vllm_spyre_tests._data.transcripts import Breakdown, Output, Transcript
from vllm_spyre_tests._engines import vllm_api
from vllm_spyre_tests._engines.stepper import Stalled, Stepper
from vllm_spyre_tests._processes.wire import Wire


def main(wire: Wire) -> None:
    """Sends the engine's facts, then for each scenario heartbeats (null) and a transcript."""
    order = wire.receive()
    if order["rendezvous"]:
        vllm_api.host_rendezvous()

    from vllm import LLM

    llm = LLM(**order["arguments"])
    wire.send(vllm_api.facts(llm.llm_engine.vllm_config).compact())
    try:
        while True:
            requests = tuple(Request.model_validate(request) for request in wire.receive())
            wire.send(
                _run(llm, order["kind"], requests, wire).model_dump_json(exclude={"requests"})
            )
    except EOFError:
        pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it is already shutting down
        if core := getattr(llm.llm_engine, "engine_core", None):
            core.shutdown()


def _run(llm: Any, kind: str, requests: tuple[Request, ...], wire: Wire) -> Transcript:
    last_beat = 0.0

    def beat() -> None:
        nonlocal last_beat
        if time.monotonic() - last_beat > 0.2:
            last_beat = time.monotonic()
            wire.send(None)

    stepper, breakdown = Stepper(llm, requests, beat), None
    try:
        if kind in POOLING_KINDS:
            return Transcript(requests=requests, outputs=tuple(_pool(llm, kind, requests)))
        stepper.run()
    except Stalled as stall:
        breakdown = Breakdown(kind="hang", cause=str(stall))
    except Exception as error:
        traceback.print_exc(file=sys.stderr)
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{frame.name} ({frame.filename.rpartition('/')[2]}:{frame.lineno})"
        breakdown = Breakdown(kind="crash", cause=f"the engine raised in {place}: {error!r:.1000}")
    return Transcript(requests=requests, outputs=tuple(stepper.outputs()), breakdown=breakdown)


def _pool(llm: Any, kind: str, requests: Sequence[Request]) -> list[Output]:
    """Each phase is one call. A request that should be refused gets a call of its own."""
    calls: dict[tuple[int, int], list[int]] = {}
    for index, request in enumerate(requests):
        calls.setdefault((request.phase, index if request.refused else -1), []).append(index)
    outputs = []
    for (_, alone), indices in sorted(calls.items()):
        texts = [requests[index].text for index in indices]
        try:
            if kind == "scoring":
                results = llm.score(texts, [requests[i].text_pair for i in indices], use_tqdm=False)
            else:
                results = llm.embed(texts, use_tqdm=False)
        except vllm_api.refusals() as error:
            if alone < 0:
                raise
            outputs.append(Output(request=alone, refusal=f"{type(error).__name__}: {error}"))
            continue
        for index, result in zip(indices, results, strict=True):
            vector = (result.outputs.score,) if kind == "scoring" else result.outputs.embedding
            outputs.append(Output(request=index, prompt=result.prompt_token_ids, vector=vector))
    return outputs
