"""vLLM's Prometheus counters, from a server's page or from this process."""

from collections import Counter
from collections.abc import Iterable

from prometheus_client import Metric

from vllm_spyre_tests._data.schedules import METRICS, Counts

GENERATED, _FINISHED = METRICS["generated_tokens"], METRICS["finished"]
_TOTALS = {key: name for key, name in METRICS.items() if name != _FINISHED}
_AT_WORK = ("vllm:num_requests_running", "vllm:num_requests_waiting")
Reading = Counter[str]


def read(families: Iterable[Metric]) -> Reading:
    """Empty if vLLM keeps no metrics there, or none yet: V0 makes them in its first step."""
    reading = Reading()
    for sample in (sample for family in families for sample in family.samples):
        if sample.name == _FINISHED:
            reading[f"{_FINISHED} {sample.labels['finished_reason']}"] += int(sample.value)
        elif sample.name in (*_TOTALS.values(), *_AT_WORK):
            reading[sample.name] += int(sample.value)
    return reading


def is_idle(reading: Reading) -> bool:
    return not any(reading[name] for name in _AT_WORK)


def between(before: Reading, after: Reading) -> Counts:
    added = {name: after[name] - before[name] for name in after}
    finished = {n.partition(" ")[2]: v for n, v in added.items() if n.startswith(_FINISHED) and v}
    return Counts(finished=finished, **{key: added.get(name, 0) for key, name in _TOTALS.items()})
