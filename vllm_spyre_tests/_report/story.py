"""The first line of a comparison, which says in a few words what a change did."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping

from vllm_spyre_tests._report.stored import Entry

_NAMES = {
    "crash": "a crash",
    "hang": "a hang",
    "start": "a failed start",
    "mode": "another engine than was asked for",
    "logprob": "wrong logprobs",
    "token": "wrong tokens",
    "distribution": "a wrong distribution of samples",
    "vector": "wrong pooled results",
    "text": "wrong text",
    "metrics": "wrong metrics",
    "schedule": "a wrong schedule",
    "leak": "a leak into later requests",
}
_MAX_FAULTS_NAMED = 3


def fault_of(entry: Entry) -> str:
    """Name what a failed test found, as in "a crash in `schedule`"."""
    kind = entry.findings[0] if entry.findings else ""
    name = entry.known_failure or _NAMES.get(kind, f"a failed check of {kind}")
    if function := re.search(r"raised in (\w+) \(", entry.message) if kind == "crash" else None:
        return f"{name} in `{function[1]}`"
    return f"{name} in {entry.location}" if entry.location else name


def tell(tests: Mapping[str, Iterable[Entry]], others: Iterable[str]) -> str:
    """`tests` maps what became of some tests, such as "fixed", to the entries that show the fault."""
    parts = []
    for fate, entries in tests.items():
        if faults := Counter(map(fault_of, entries)):
            named = [name for name, _ in faults.most_common(_MAX_FAULTS_NAMED)]
            named += ["and more"] * (len(faults) > _MAX_FAULTS_NAMED)
            parts.append(f"{faults.total()} {fate} ({'; '.join(named)})")
    return ", ".join([*parts, *others])
