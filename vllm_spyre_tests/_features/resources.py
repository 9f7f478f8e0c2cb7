"""The memory and the processor time that an engine uses over rounds of the same workload."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from vllm_spyre_tests._features.base import Feature
from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.support import MatrixRow
from vllm_spyre_tests._records.transcripts import Output, Round
from vllm_spyre_tests._reference.client import Reference
from vllm_spyre_tests._vllm import vllm_api, workers
from vllm_spyre_tests._vllm.scheduling import Work
from vllm_spyre_tests._vllm.stepper import RequestState, StepObserver, Stepper
from vllm_spyre_tests._vllm.stopwatch import Stopwatch

_LEAK_ROUNDS = 4
"""A leak must show in each of this many last rounds. The earlier rounds fill the caches."""
_MIN_GROWTH = {
    "host memory": 2**14,
    "device memory": 1,
    "Python objects": 8,
    "open files": 1,
    "threads": 1,
}
"""For each gauge, this is the least growth in a round that counts. Memory is in bytes."""


@check(codes=["memory.growth", "memory.limit"], area="clean-up")
def memory(evidence: Evidence) -> Result | None:
    """Under a repeated workload memory stops growing, and it stays within the configured limits.

    The gauges are the bytes that `malloc` has handed out, the memory that torch reports for the device,
    Python's objects, open files and threads. A leak adds to one in each of the last four rounds.
    Resident memory is not used, since it also rises as the KV cache is first written. The KV cache is
    held to `kv_cache_memory_bytes`, and a GPU to `gpu_memory_utilization`. A Spyre card's memory cannot
    be read.
    """
    transcript = evidence.transcript
    if not any(request.measure == "memory" for request in transcript.requests):
        return None
    # A reading is taken as a round begins, so the first one precedes all work and is left out.
    if len(rounds := transcript.rounds[1:][-_LEAK_ROUNDS - 1 :]) <= _LEAK_ROUNDS:
        return Result(reason=f"memory is judged over {_LEAK_ROUNDS + 2} rounds or more")
    result, last = Result(tokens=sum(len(out.tokens) for out in transcript.outputs)), rounds[-1]
    for gauge, floor in _MIN_GROWTH.items():
        readings = [round_.memory.get(gauge, 0) for round_ in rounds]
        growth = [later - earlier for earlier, later in itertools.pairwise(readings)]
        if min(growth) >= floor:
            unit = " bytes" if gauge.endswith("memory") else ""
            text = f"each round of the same workload adds to its {gauge}: {growth}{unit}"
            result.fail(None, "memory.growth", text, words=gauge, got=min(growth))
    for gauge, given in last.given.items():  # the configured limits
        if (held := last.memory[gauge]) > given:
            text = f"its {gauge} takes {held:,} bytes, and it was given {given:,}"
            result.fail(None, "memory.limit", text, words=gauge, got=held, expected=given)
    if not result.findings and "host memory" not in last.memory:
        return Result(
            reason="the engine's allocator does not tell how much it has handed out",
            unreadable="usage",
        )
    return result


_SLOW_FACTOR, _SLOW_SECONDS = 10, 0.5
"""A slow step exceeds the same step of another round by this factor and by these seconds. The time
is processor time, which other jobs hardly change.
"""


@check(codes=["work"], area="compiler")
def work(evidence: Evidence) -> Result | None:
    """No step does far more work than the same step of another round, as a late compilation would.

    A step fails if it takes ten times the processor time of the other, and half a second more. The
    finding names the function in which the time went. A step that only waits is not seen, and
    neither is a model that runs in other processes.
    """
    transcript = evidence.transcript
    if not any(request.measure == "work" for request in transcript.requests):
        return None
    rounds = [round_.seconds for round_ in transcript.rounds]
    if not all(rounds):
        return Result(
            reason="the model runs in other processes, whose time the kit cannot split",
            unreadable="usage",
        )
    if len(rounds) < 2 or len(set(map(len, rounds))) > 1:
        return Result(reason="there are no two rounds with the same steps")
    result = Result(tokens=sum(len(output.tokens) for output in transcript.outputs))
    for step, seconds in enumerate(zip(*rounds, strict=True)):
        least, most = min(seconds), max(seconds)
        if result.over(None, most, max(_SLOW_FACTOR * least, least + _SLOW_SECONDS)):
            worst = seconds.index(most)
            text = (
                f"step {step} of round {worst} took {most:.2f} s of processor time, "
                f"and {least:.2f} s in another round"
            )
            for place in transcript.rounds[worst].places.get(step) or [""]:
                result.fail(None, "work", text + (place and f". Much went in {place}"), words=place)
    return result


class _Usage(StepObserver):
    """An observer of the memory at the start of a round, or of the processor time of its steps."""

    name = "usage"

    def begin(self) -> None:
        measure = self.stepper.requests[0].measure
        self._round = workers.memory(self.stepper.llm) if measure == "memory" else Round()
        can_time_steps = measure == "work" and self.scheduling.runner is not None
        self._watch = Stopwatch({"vllm", vllm_api.plugin_package()}) if can_time_steps else None

    def before_step(self) -> None:
        if self._watch:
            self._watch.begin()

    def after_step(
        self, number: int, live: list[RequestState], ran: list[tuple[RequestState, Work]]
    ) -> None:
        # An idle step is left out, if the kit can read from the scheduler that nothing ran.
        if self._watch and (ran or not self.scheduling.readable):
            self._watch.end()

    def read(self, outputs: Sequence[Output]) -> dict[str, Any]:
        if not self.stepper.requests[0].measure:
            return {}
        return {"rounds": [self._watch.close() if self._watch else self._round]}


class Resources(Feature):
    """A round is the requests of one `phase` that have `measure`. The engine must be offline."""

    checks = (memory, work)
    markers: Mapping[str, str] = {
        "resources": "memory, the work of each step, and tracebacks in the log"
    }
    rows = (MatrixRow(name="resources", finding_kinds=("memory", "work")),)

    def observers(self, stepper: Stepper) -> Sequence[StepObserver]:
        return [_Usage(stepper)]

    def why_invalid(self, request: Request, spec: EngineSpec, reference: Reference) -> str | None:
        if request.measure and spec.server:
            return "only an offline engine can be measured"
        return None

    def why_not_locatable(self, spec: EngineSpec, requests: Sequence[Request]) -> str | None:
        if any(request.measure for request in requests):
            return "the kit cannot follow a request through measured rounds"
        return None
