"""A scenario: the requests of one run on an engine, with their timing."""

from collections.abc import Iterable, Sequence
from typing import Annotated

from pydantic import AfterValidator, Field, PositiveInt

from vllm_spyre_tests._base.files import FORMAT
from vllm_spyre_tests._base.options import EngineOptions
from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._base.terms import Dtype, Mode
from vllm_spyre_tests._records.requests import MAX_SAMPLES, Request


def _check_compatible(requests: tuple[Request, ...]) -> tuple[Request, ...]:
    if (count := sum(request.n for request in requests)) > MAX_SAMPLES:
        raise ValueError(f"there are {count:,} samples, and at most {MAX_SAMPLES:,} may be")
    if len({request.beam_search for request in requests}) > 1:
        raise ValueError("beam search steps the engine itself, so it shares no scenario")
    if len({request.measure for request in requests}) > 1:
        raise ValueError("all requests of a scenario have the same `measure`")
    return requests


Requests = Annotated[
    tuple[Request, ...], Field(max_length=MAX_SAMPLES), AfterValidator(_check_compatible)
]


class Scenario(Record):
    """A scenario file. The optional fields choose the engine that `replay` uses by default."""

    format: int = FORMAT
    requests: Annotated[Requests, Field(min_length=1)]
    """Each request has the fields of `Request`."""
    note: str = ""
    model: str | None = None
    backend: str | None = None
    mode: Mode | None = None
    dtype: Dtype | None = None
    engine: EngineOptions = EngineOptions()
    """The options of the marker `vllm_engine`, except `switches` and `each`, which give a test
    several engines.
    """
    tensor_parallel: PositiveInt = 1
    """The scenario runs on an engine with this tensor-parallel size."""
    server: bool = False
    """If true, the scenario goes through the OpenAI server."""
    fails_with: str = ""
    """The kind of failure, such as `logprob`, for which the scenario was saved. `replay --bisect`
    uses it to tell that failure from others.
    """


def one_after_another(scenarios: Iterable[Sequence[Request]]) -> list[Request]:
    """Join these scenarios by renumbering their phases, so that each starts after the last ends."""
    joined: list[Request] = []
    for scenario in scenarios:
        first = 1 + max((request.phase for request in joined), default=-1)
        phases = sorted({request.phase for request in scenario})
        joined += [request.but(phase=first + phases.index(request.phase)) for request in scenario]
    return joined
