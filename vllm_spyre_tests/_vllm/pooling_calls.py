"""Group embedding and scoring requests into calls of `LLM`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._vllm.hooks import Constructor


@dataclass(frozen=True)
class PoolingCall:
    """One call of `LLM`. It is plain data, so that a script in `repro/` can make the same call."""

    requests: list[int]
    """The indices of the requests, in the order of their texts."""
    method: str
    texts: list[list[str | None]]
    """The positional arguments. For `LLM.score` they are the queries and then the documents."""
    options: dict[str, Any]
    result: str
    """The attribute of each output that has the embedding, the score or the probabilities."""
    refused: bool


def calls_for(kind: str, requests: Sequence[Request]) -> list[PoolingCall]:
    """Return one call for each phase.

    A request that should be refused gets a call of its own. So do those of a cross-encoder with
    different parameters, since `LLM.score` takes one set for all. With `task` in its
    `extra_fields`, a request goes to `LLM.encode`.
    """
    groups = defaultdict(list)
    for index, request in enumerate(requests):
        params = (
            f"{request.pooling_params()} {request.text_pair is None}" if kind == "scoring" else ""
        )
        groups[request.phase, index if request.refused else -1, params].append(index)
    return [_call_for(kind, requests, indices) for _, indices in sorted(groups.items())]


def _call_for(kind: str, requests: Sequence[Request], indices: list[int]) -> PoolingCall:
    batch = [requests[index] for index in indices]
    texts, options = [[request.text for request in batch]], dict[str, Any]()
    if any(request.pooling_params() for request in batch):
        params = [Constructor("vllm", "PoolingParams", (), r.pooling_params()) for r in batch]
        options["pooling_params"] = params[0] if kind == "scoring" else params
    if task := batch[0].extra_fields.get("task"):
        method, result = "encode", "data"
        options["pooling_task"] = task
    elif kind == "scoring" and batch[0].text_pair is None:
        method, result = "classify", "probs"
    elif kind == "scoring":
        method, result = "score", "score"
        texts.append([request.text_pair for request in batch])
    else:
        method, result = "embed", "embedding"
    return PoolingCall(indices, method, texts, options, result, batch[0].refused)
