"""Experiments on fresh engines, to learn what a failure depends on."""

from collections.abc import Iterable, Sequence

from vllm_spyre_tests._data.scenarios import Request
from vllm_spyre_tests._data.transcripts import Transcript
from vllm_spyre_tests._data.verdicts import Judgement
from vllm_spyre_tests._judge.transcript import Judge
from vllm_spyre_tests._runs.host import EngineHost
from vllm_spyre_tests._runs.targets import Target


def one_after_another(scenarios: Iterable[Sequence[Request]]) -> list[Request]:
    """One scenario that runs each of these in turn."""
    joined: list[Request] = []
    for scenario in scenarios:
        first = 1 + max((request.phase for request in joined), default=-1)
        phases = sorted({request.phase for request in scenario})
        joined += [request.but(phase=first + phases.index(request.phase)) for request in scenario]
    return joined


class Reruns:
    """Runs and judges scenarios, each on an engine of its own."""

    def __init__(self, host: EngineHost, target: Target, judge: Judge) -> None:
        self._host, self._target, self._judge = host, target, judge

    def run(self, requests: Sequence[Request]) -> tuple[Transcript, Judgement]:
        self._host.stop()
        transcript = self._host.run(self._target, requests)
        self._host.stop()
        return transcript, self._judge.judge(transcript)

    def isolate(self, failure: Judgement, history: Sequence[Sequence[Request]]) -> str:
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
            if scenario and self.run(scenario)[1].findings:
                return f"on a fresh engine: {conclusion}"
        return "on a fresh engine it did not go wrong again"
