"""Read vLLM's Prometheus counters, from a server's `/metrics` page or from this process."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from prometheus_client import Metric
from prometheus_client.parser import text_string_to_metric_families

from vllm_spyre_tests._records.transcripts import METRICS, Counts, Output
from vllm_spyre_tests._vllm.base import Observer

GENERATED, _FINISHED = METRICS["generated_tokens"], METRICS["finished"]
_TOTALS = {key: name for key, name in METRICS.items() if name != _FINISHED}
_UNFINISHED_GAUGES = ("vllm:num_requests_running", "vllm:num_requests_waiting")
_RANK = "rank"
_CATCH_UP_SECONDS = 5.0
Reading = Counter[str]


def read(families: Iterable[Metric]) -> Reading:
    """Sum the metrics that the kit uses.

    The result is empty if vLLM keeps no metrics there, or none yet: V0 makes them in its first
    step.
    """
    reading = Reading()
    for sample in (sample for family in families for sample in family.samples):
        if sample.name == _FINISHED:
            reading[f"{_FINISHED} {sample.labels['finished_reason']}"] += int(sample.value)
        elif sample.name in (*_TOTALS.values(), *_UNFINISHED_GAUGES):
            reading[sample.name] += int(sample.value)
        if sample.name == GENERATED and sample.labels.get("engine", "").isdecimal():
            reading[f"{_RANK} {sample.labels['engine']}"] += int(sample.value)
    return reading


def is_idle(reading: Reading) -> bool:
    return not any(reading[name] for name in _UNFINISHED_GAUGES)


def between(before: Reading, after: Reading) -> Counts:
    """Return how much each counter rose between two readings."""
    added = {name: after[name] - before[name] for name in after}
    finished = {n.partition(" ")[2]: v for n, v in added.items() if n.startswith(_FINISHED) and v}
    by_rank = {n.partition(" ")[2]: v for n, v in added.items() if n.startswith(_RANK)}
    totals = {key: added.get(name, 0) for key, name in _TOTALS.items()}
    return Counts(finished=finished, by_rank=by_rank if len(by_rank) > 1 else {}, **totals)


class ServerMetrics(Observer):
    """Reads a server's counters. They describe the kit's requests only if it is the sole client."""

    name = "metrics"

    def __init__(self, page: Callable[[], str | None]) -> None:
        self._page = page
        self.before = self.now()

    def now(self) -> Reading | None:
        if (page := self._page()) is None:
            return None
        counters = (line for line in page.splitlines() if "_bucket{" not in line)  # slow to parse
        return read(text_string_to_metric_families("\n".join(counters)))

    def settled(self, has_caught_up: Callable[[Reading], bool]) -> Reading | None:
        """Poll until the counters catch up or time runs out. A server answers before it counts."""
        deadline = time.monotonic() + _CATCH_UP_SECONDS
        while reading := self.now():
            if has_caught_up(reading) or time.monotonic() > deadline:
                return reading
            time.sleep(0.05)
        return None

    def read(self, outputs: Sequence[Output]) -> dict[str, Any]:
        ended = sum(output.finish_reason is not None for output in outputs)
        if (before := self.before) is not None and (
            after := self.settled(lambda now: sum(between(before, now).finished.values()) >= ended)
        ):
            return {"counts": between(before, after)}
        self.unreadable_reason = "the server's page has none of vLLM's metrics"
        return {}
