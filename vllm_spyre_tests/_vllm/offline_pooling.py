"""Run embedding and scoring requests through `LLM`, and note their batches."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import EngineStep, Output
from vllm_spyre_tests._vllm import vllm_api
from vllm_spyre_tests._vllm.scheduling import Scheduling


def run(
    llm: Any,
    scheduling: Scheduling,
    kind: str,
    requests: Sequence[Request],
    heartbeat: Callable[[], None],
) -> dict[str, Any]:
    """Make one call for each phase, and return the fields of the transcript.

    A request that should be refused gets a call of its own. So do those of a cross-encoder with
    different parameters, since `LLM.score` takes one set for all. With `task` in its
    `extra_fields`, a request goes to `LLM.encode`.
    """
    calls = defaultdict(list)
    for index, request in enumerate(requests):
        params = (
            f"{request.pooling_params()} {request.text_pair is None}" if kind == "scoring" else ""
        )
        calls[request.phase, index if request.refused else -1, params].append(index)
    outputs, steps = list[Output](), list[EngineStep]()
    for _, indices in sorted(calls.items()):
        heartbeat()
        batch = [requests[index] for index in indices]
        began = time.perf_counter()
        try:
            with _noting_steps(llm.llm_engine, scheduling, indices, steps):
                results = _pooled(llm, kind, batch)
        except vllm_api.refusals() as error:
            if not batch[0].refused:
                raise
            results = [{"refusal": f"{type(error).__name__}: {error}"}]
        if batch[0].timed:
            results = [result | {"seconds": [time.perf_counter() - began]} for result in results]
        outputs += [
            Output(request=i, interface="PoolingParams", sent=tuple(r.pooling_params()), **result)
            for i, r, result in zip(indices, batch, results, strict=True)
        ]
    return {"outputs": outputs, "steps": steps}


def _pooled(llm: Any, kind: str, batch: Sequence[Request]) -> list[dict[str, Any]]:
    from vllm import PoolingParams

    texts, options = [request.text for request in batch], dict[str, Any](use_tqdm=False)
    if any(request.pooling_params() for request in batch):
        params = [PoolingParams(**request.pooling_params()) for request in batch]
        options["pooling_params"] = params[0] if kind == "scoring" else params
    if task := batch[0].extra_fields.get("task"):
        results = llm.encode(texts, pooling_task=task, **options)
        vectors = ((r.prompt_token_ids, r.outputs.data.flatten().tolist()) for r in results)
        return [{"prompt": prompt, "vector": vector} for prompt, vector in vectors]
    if kind == "scoring" and batch[0].text_pair is None:
        results = llm.classify(texts, **options)
        return [{"prompt": r.prompt_token_ids, "vector": r.outputs.probs} for r in results]
    if kind == "scoring":
        results = llm.score(texts, [request.text_pair for request in batch], **options)
        return [{"prompt": r.prompt_token_ids, "vector": [r.outputs.score]} for r in results]
    results = llm.embed(texts, **options)
    return [{"prompt": r.prompt_token_ids, "vector": r.outputs.embedding} for r in results]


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
