"""Under a repeated workload memory stops growing, and it stays within what the engine was given.

The gauges are the bytes that `malloc` has handed out, the memory that torch reports for the device,
Python's objects, open files and threads. A leak adds to one in each of the last four rounds.
Resident memory is not used, since it also rises as the KV cache is first written. The KV cache is
held to `kv_cache_memory_bytes`, and a GPU to `gpu_memory_utilization`. A Spyre card's memory cannot
be read.
"""

import itertools

from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._judge.registry import check

_ROUNDS = 4
"""A leak shows in each of so many last ones. Caches fill in those before."""
_FLOORS = {
    "host memory": 2**14,
    "device memory": 1,
    "Python objects": 8,
    "open files": 1,
    "threads": 1,
}
"""By gauge, the least growth in a round that counts. Memory is in bytes."""


@check(codes=["memory.growth", "memory.limit"], area="clean-up")
def memory(evidence: Evidence) -> Result | None:
    transcript = evidence.transcript
    if not any(request.measure == "memory" for request in transcript.requests):
        return None
    if len(rounds := transcript.rounds[1:][-_ROUNDS - 1 :]) <= _ROUNDS:
        return Result(reason=f"memory is judged over {_ROUNDS + 2} rounds or more")
    result, last = Result(tokens=sum(len(out.tokens) for out in transcript.outputs)), rounds[-1]
    for gauge, floor in _FLOORS.items():
        readings = [own.memory.get(gauge, 0) for own in rounds]
        growth = [later - earlier for earlier, later in itertools.pairwise(readings)]
        if min(growth) >= floor:
            unit = " bytes" if gauge.endswith("memory") else ""
            text = f"each round of the same workload adds to its {gauge}: {growth}{unit}"
            result.fail(None, "memory.growth", text, words=gauge, got=min(growth))
    for gauge, given in last.given.items():
        if (held := last.memory[gauge]) > given:
            text = f"its {gauge} takes {held:,} bytes, and it was given {given:,}"
            result.fail(None, "memory.limit", text, words=gauge, got=held, expected=given)
    if not result.findings and "host memory" not in last.memory:
        return Result(
            reason="the engine's allocator does not tell how much it has handed out",
            unreadable="usage",
        )
    return result
