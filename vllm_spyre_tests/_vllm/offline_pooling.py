"""Run embedding and scoring requests through `LLM`, and note their batches."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import EngineStep, Output
from vllm_spyre_tests._vllm import vllm_api
from vllm_spyre_tests._vllm.hooks import built
from vllm_spyre_tests._vllm.pooling_calls import PoolingCall, calls_for
from vllm_spyre_tests._vllm.scheduling import Scheduling


def run(
    llm: Any,
    scheduling: Scheduling,
    kind: str,
    requests: Sequence[Request],
    heartbeat: Callable[[], None],
) -> dict[str, Any]:
    """Make the requests' calls, and return the fields of the transcript."""
    outputs, steps = list[Output](), list[EngineStep]()
    for call in calls_for(kind, requests):
        heartbeat()
        batch = [requests[index] for index in call.requests]
        began = time.perf_counter()
        try:
            with _noting_steps(llm.llm_engine, scheduling, call.requests, steps):
                results = _pooled(llm, call)
        except vllm_api.refusals() as error:
            if not call.refused:
                raise
            results = [{"refusal": f"{type(error).__name__}: {error}"}]
        if batch[0].timed:
            results = [result | {"seconds": [time.perf_counter() - began]} for result in results]
        outputs += [
            Output(request=i, interface="PoolingParams", sent=tuple(r.pooling_params()), **result)
            for i, r, result in zip(call.requests, batch, results, strict=True)
        ]
    return {"outputs": outputs, "steps": steps}


def _pooled(llm: Any, call: PoolingCall) -> list[dict[str, Any]]:
    results = getattr(llm, call.method)(*call.texts, use_tqdm=False, **built(call.options))
    return [
        {"prompt": result.prompt_token_ids, "vector": _flat(getattr(result.outputs, call.result))}
        for result in results
    ]


def _flat(value: Any) -> Any:
    """Return a score, a list or a tensor as a list of numbers."""
    if isinstance(value, float):
        return [value]
    return value if isinstance(value, list) else value.flatten().tolist()


@contextlib.contextmanager
def _noting_steps(
    engine: Any, scheduling: Scheduling, indices: Sequence[int], steps: list[EngineStep]
) -> Iterator[None]:
    """Add to `steps` which requests each step ran. `LLM` adds them in order, some of them late."""
    index_of, waiting = dict[str, int](), dict[int, None]()
    add_request, step = engine.add_request, engine.step

    def noted_request(name: str, *arguments: Any, **keywords: Any) -> Any:
        index_of[name] = index = indices[len(index_of)]
        waiting[index] = None
        return add_request(name, *arguments, **keywords)

    def noted_step() -> Any:
        results, work = step(), scheduling.take_work()
        ran = [index_of[one.name.partition("-")[0]] for one in work]  # vLLM may add a suffix
        for index in ran:
            waiting.pop(index, None)
        if ran:
            fields = {
                "prefilled": ran,
                "waiting": [*waiting],
                "tokens": sum(w.tokens for w in work),
            }
            steps.append(EngineStep.model_validate({"number": len(steps), **fields}))
        return results

    with mock.patch.multiple(engine, add_request=noted_request, step=noted_step):
        yield
