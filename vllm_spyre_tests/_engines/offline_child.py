"""The process that holds an offline engine."""

import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from prometheus_client import REGISTRY

from vllm_spyre_tests._data.scenarios import Request
from vllm_spyre_tests._data.terms import POOLING_KINDS
from vllm_spyre_tests._data.transcripts import Breakdown, Inside, Output, Transcript
from vllm_spyre_tests._engines import metrics, vllm_api
from vllm_spyre_tests._engines.census import census
from vllm_spyre_tests._engines.scheduling import Scheduling
from vllm_spyre_tests._engines.stepper import Stalled, Stepper
from vllm_spyre_tests._processes import debugger
from vllm_spyre_tests._processes.wire import Wire

_FEWEST_PHASES, _FEWEST_IN_A_PHASE = 4, 8
"""In a scenario that can show growth."""


def main(wire: Wire) -> None:
    """Sends the engine's facts, then for each scenario heartbeats (null) and a transcript."""
    order = wire.receive()
    vllm_api.prepare(order)

    from vllm import LLM

    debugger.install()
    try:
        llm = LLM(**order["arguments"])
    except Exception as error:
        debugger.post_mortem(error)
        raise
    scheduling = Scheduling(llm.llm_engine)
    facts = vllm_api.facts(llm.llm_engine.vllm_config)
    pool = next((size for size, _ in scheduling.pools()), None)
    volume = os.environ.get(order["volume_variable"] or "")
    wire.send(facts.but(pool=pool, volume=volume or None).compact())
    try:
        while True:
            requests = tuple(Request.model_validate(request) for request in wire.receive())
            transcript = _run(llm, scheduling, order["kind"], requests, wire)
            wire.send(transcript.model_dump_json(exclude={"requests"}, exclude_defaults=True))
    except EOFError:
        pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it is already shutting down
        if core := getattr(llm.llm_engine, "engine_core", None):
            core.shutdown()


def _run(
    llm: Any, scheduling: Scheduling, kind: str, requests: tuple[Request, ...], wire: Wire
) -> Transcript:
    last_beat = 0.0

    def beat() -> None:
        nonlocal last_beat
        if time.monotonic() - last_beat > 0.2:
            last_beat = time.monotonic()
            wire.send(None)

    stepper = Stepper(llm, scheduling, requests, beat)
    try:
        if kind in POOLING_KINDS:
            return Transcript(requests=requests, outputs=tuple(_pool(llm, kind, requests, beat)))
        return _generate(llm.llm_engine, scheduling, stepper, requests)
    except Stalled as stall:
        breakdown = stall.breakdown
    except Exception as error:
        traceback.print_exc(file=sys.stderr)
        debugger.post_mortem(error)
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{frame.name} ({frame.filename.rpartition('/')[2]}:{frame.lineno})"
        words = f"{place}: {error!r:.1000}"
        breakdown = Breakdown(kind="crash", cause=f"the engine raised in {words}", words=words)
    return Transcript(
        requests=requests,
        outputs=tuple(stepper.outputs()),
        steps=tuple(stepper.steps),
        breakdown=breakdown,
    )


def _generate(
    engine: Any, scheduling: Scheduling, stepper: Stepper, requests: tuple[Request, ...]
) -> Transcript:
    """Run the scenario, and read what the engine holds and has counted."""
    sizes: list[dict[str, int]] = []
    phases = len({request.phase for request in requests})
    shows_growth = _FEWEST_PHASES <= phases <= len(requests) / _FEWEST_IN_A_PHASE

    def count_entries() -> None:
        if shows_growth:
            sizes.append(census({**scheduling.parts, "engine": engine}, vllm_api.plugin_package()))

    before = metrics.read(REGISTRY.collect())
    stepper.run(after_phase=count_entries)
    after = metrics.read(REGISTRY.collect()) if engine.log_stats else None
    last = sizes[-1] if sizes else {}
    grew = [path for path in last if last[path] > sizes[0].get(path, 0)]
    transcript = Transcript(
        requests=requests,
        outputs=tuple(stepper.outputs()),
        steps=tuple(stepper.steps),
        blocks_kept=max(stepper.blocks_in_use(), default=None),
        held=tuple({path: size.get(path, 0) for path in grew} for size in sizes),
        counts=metrics.between(before, after) if after else None,
    )
    unreadable: dict[Inside, str] = {}
    if scheduling.trouble:
        unreadable["scheduler"] = scheduling.trouble
    elif any(out.tokens for out in transcript.outputs) and not any(s.ran for s in stepper.steps):
        unreadable["scheduler"] = (
            "tokens came, and the scheduler that the kit reads gave out no work"
        )
    if transcript.blocks_kept is None:
        unreadable["pool"] = "the kit cannot read this engine's pool of blocks"
    if shows_growth and (lacking := sorted({"scheduler", "runner"} - scheduling.parts.keys())):
        unreadable["containers"] = f"the kit finds no {lacking[0]} in the engine's process"
    if engine.log_stats and not after:
        unreadable["metrics"] = "the kit finds none of vLLM's metrics in the engine's process"
    if not stepper.heard_of_hits:
        unreadable["cache_hits"] = "the engine does not tell how many tokens came from its cache"
    return transcript.but(unreadable=unreadable)


def _pool(
    llm: Any, kind: str, requests: Sequence[Request], beat: Callable[[], None]
) -> list[Output]:
    """Each phase is one call. A request that should be refused gets a call of its own."""
    calls: dict[tuple[int, int], list[int]] = {}
    for index, request in enumerate(requests):
        calls.setdefault((request.phase, index if request.refused else -1), []).append(index)
    outputs = []
    for (_, alone), indices in sorted(calls.items()):
        beat()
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
