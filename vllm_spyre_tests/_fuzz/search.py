"""Run workloads on one warm engine until one goes wrong or the time is up."""

import time
from collections.abc import Callable, Iterator

from vllm_spyre_tests._data.cases import Case
from vllm_spyre_tests._data.findings import NOT_STARTED
from vllm_spyre_tests._data.scenarios import Request
from vllm_spyre_tests._data.transcripts import Transcript
from vllm_spyre_tests._data.verdicts import Judgement, Verdict
from vllm_spyre_tests._engines.base import NoAnswer
from vllm_spyre_tests._fuzz.shrink import Shrinker
from vllm_spyre_tests._runs.host import EngineHost
from vllm_spyre_tests._runs.recording import Recording
from vllm_spyre_tests._runs.reruns import Reruns
from vllm_spyre_tests._runs.targets import Target
from vllm_spyre_tests._runs.verdicts import verdict_of
from vllm_spyre_tests._runs.workloads import Workloads

_WORKLOADS_PER_ENGINE = 40
"""This bounds the history that a finding may depend on."""
_WORKLOADS_AT_ONCE, _PROGRESS_SECONDS = 3, 5


class Search:
    """The fuzzer's work on one engine configuration."""

    def __init__(
        self, host: EngineHost, target: Target, seed: int, steer: bool, say: Callable[[str], None]
    ) -> None:
        self._host, self._target, self._say = host, target, say
        self._recording = Recording(host, target, f"fuzz[{target.id}-seed{seed}]")
        assert self._recording.judge
        self.judge = self._recording.judge
        self._workloads = Workloads(self._recording, seed, steer=steer)
        self._count = self._passed = self._tokens = 0
        self._max_error: float | None = None

    def findings(self, seconds: float) -> Iterator[Case]:
        """Starting the engine and shrinking do not count against `seconds`."""
        spent, told = 0.0, 0.0
        calibration = self._recording.calibrate()
        if calibration and self.judge.judge(calibration).findings:
            yield self._recording.case().but(transcripts=[calibration], facts=self._host.facts)
            return
        while spent < seconds:
            worn = len(self._host.history) >= _WORKLOADS_PER_ENGINE
            if worn and self._target.forks and not self._target.server:
                self._host.stop()
            began = time.monotonic()
            transcript = self._run(self._next())
            judgement = self.judge.judge(transcript)
            if self._count:
                spent += time.monotonic() - began
            self._count += 1
            if judgement.findings:
                yield self._finding(transcript, judgement)
                if judgement.findings[0].kind in NOT_STARTED:
                    return
                continue
            self._workloads.learn(transcript)
            self._passed += 1
            self._tokens += judgement.tokens_checked
            self._max_error = max(self._max_error or 0.0, *judgement.errors, 0.0)
            if spent - told > _PROGRESS_SECONDS:
                told = spent
                done = f"{self._count} workloads, {self._tokens} tokens"
                self._say(f"{self._target.id}: {done}, {spent:.0f} of {seconds:.0f} s")

    def summary(self) -> tuple[Case, Verdict]:
        """The workloads that passed, as one case."""
        case = self._recording.case().but(facts=self._host.facts)
        verdict = verdict_of(case, None)
        if self._passed:
            verdict = verdict.but(
                outcome="passed",
                checked="liveness" if case.criteria.liveness_only else "compared",
                message=f"{self._passed} workloads",
                tokens_checked=self._tokens,
                max_error=self._max_error,
                limits=self.judge.limits,
            )
        return case, verdict

    def _run(self, requests: list[Request]) -> Transcript:
        try:
            return self._host.run(self._target, requests)
        except NoAnswer as silence:
            if silence.transcript and self.judge.judge(silence.transcript).findings:
                return silence.transcript
            raise

    def _next(self) -> list[Request]:
        """A server gets several workloads at once, so that clients queue for its slots."""
        count = _WORKLOADS_AT_ONCE if self._target.server else 1
        requests = [request for _ in range(count) for request in self._workloads.next()]
        if self._target.server:
            return [request.but(stream=index % 2 == 0) for index, request in enumerate(requests)]
        return requests

    def _finding(self, transcript: Transcript, judgement: Judgement) -> Case:
        case = self._recording.case()
        case = case.but(id=f"{case.id[:-1]}-workload{self._count}]", facts=self._host.facts)
        if judgement.findings[0].kind in NOT_STARTED:
            return case.but(transcripts=[transcript])
        if self._target.server:
            return case.but(transcripts=[transcript], isolation="over HTTP it is not shrunk")
        self._say(
            f"workload {self._count} went wrong; confirming it on a fresh engine, and shrinking"
        )
        shrinker = Shrinker(Reruns(self._host, self._target, self.judge), self._target, self._say)
        if smallest := shrinker.shrink(transcript, judgement, list(self._host.history)):
            return case.but(transcripts=[smallest], isolation=shrinker.conclusion())
        return case.but(
            transcripts=[transcript], isolation="on a fresh engine it did not go wrong again"
        )
