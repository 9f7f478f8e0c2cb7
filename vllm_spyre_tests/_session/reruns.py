"""Experiments on fresh engines, to learn what a failure depends on."""

from collections.abc import Callable, Iterable, Sequence

from vllm_spyre_tests._records.scenarios import Request
from vllm_spyre_tests._records.verdicts import Judgement

Rerun = Callable[[Sequence[Request]], Judgement]
"""Runs a scenario on a fresh engine, and judges it."""


def one_after_another(scenarios: Iterable[Sequence[Request]]) -> list[Request]:
    """One scenario that runs each of these in turn."""
    joined: list[Request] = []
    for scenario in scenarios:
        first = 1 + max((request.phase for request in joined), default=-1)
        phases = sorted({request.phase for request in scenario})
        joined += [request.but(phase=first + phases.index(request.phase)) for request in scenario]
    return joined


def isolate(rerun: Rerun, failure: Judgement, history: Sequence[Sequence[Request]]) -> str:
    """`history` is all that the engine ran, the failing scenario included."""
    requests, index = failure.transcript.requests, failure.findings[0].request
    suspects = requests if index is None else [requests[index]]
    batch = [r for r in requests if r.phase in {suspect.phase for suspect in suspects}]
    experiments = [
        *(("wrong alone", [suspect]) for suspect in suspects[:8]),
        *(
            ("wrong only in this batch", [r for r in batch if r.phase == phase])
            for phase in {r.phase for r in batch}
        ),
        ("wrong only after an earlier request", requests),
        ("wrong only after an earlier request", one_after_another(history)),
    ]
    for conclusion, scenario in experiments:
        if scenario and rerun(scenario).findings:
            return f"on a fresh engine: {conclusion}"
    return "on a fresh engine it did not go wrong again"
