"""The observers that read an offline engine's internals during a scenario.

A scenario is a list of timed requests, in phases that run one after another. Each observer's `read`
returns fields of the `Transcript`, which is the record of the run.
"""

import sys
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import REGISTRY

from vllm_spyre_tests._records.transcripts import EngineStep, Output
from vllm_spyre_tests._vllm import metrics, vllm_api
from vllm_spyre_tests._vllm.scheduling import Work
from vllm_spyre_tests._vllm.stepper import RequestState, StepObserver

_MIN_PHASES, _MIN_REQUESTS_PER_PHASE = 4, 8
"""A scenario can show a leak only with this many phases, and this many requests per phase."""
_CONTAINERS = (dict, list, set, deque)
_MAX_DEPTH = 5
_SKIPPED_ATTRIBUTES = ("block_pool", "tokenizer")
"""The search for containers skips these attributes. A block pool keeps what it has cached, but only
up to its own size.
"""


class Pool(StepObserver):
    """Counts the blocks of the pool (the KV cache) that are still in use when the scenario ends."""

    name = "pool"

    def begin(self) -> None:
        self._free = [free for _, free in self.scheduling.pools()]

    def in_use(self) -> list[int]:
        """Return how many more blocks each pool has in use than when the scenario began."""
        pools = self.scheduling.pools()
        if len(pools) != len(self._free):
            return []
        return [before - free for before, (_, free) in zip(self._free, pools, strict=True)]

    def read(self, outputs: Sequence[Output]) -> dict[str, Any]:
        if not (in_use := self.in_use()):
            self.unreadable_reason = "the kit cannot read this engine's pool of blocks"
        return {"blocks_kept": max(in_use, default=None)}


class Steps(StepObserver):
    """Records which requests the scheduler gave work in each step, and which it did not."""

    name = "scheduler"

    def begin(self) -> None:
        self._pool, self._steps = Pool(self.stepper), list[EngineStep]()

    def after_step(
        self, number: int, live: list[RequestState], ran: list[tuple[RequestState, Work]]
    ) -> None:
        if not self.scheduling.readable:
            return
        ran = sorted(ran, key=lambda state_and_work: state_and_work[0].index)
        computed = self.scheduling.computed_tokens()
        with_kv_cache = {
            state.index
            for name, tokens in computed.items()
            if tokens and (state := self.stepper.request_state(name))
        }
        idle = [state for state in live if all(state is not other for other, _ in ran)]
        if (names := self.scheduling.request_names()) is not None:
            # Under async scheduling, a request is in `live` a step longer than in the scheduler.
            in_scheduler = {
                state.index for state in map(self.stepper.request_state, names) if state
            }
            idle = [state for state in idle if state.index in in_scheduler]
        lengths = tuple(work.length for _, work in ran if work.decodes)
        step = EngineStep(
            number=number,
            prefilled=tuple(state.index for state, work in ran if not work.decodes),
            decoded=tuple(state.index for state, work in ran if work.decodes),
            waiting=tuple(state.index for state in idle if not state.prefill_steps),
            paused=tuple(state.index for state in idle if state.prefill_steps),
            preempted=tuple(
                s.index for s in idle if s.prefill_steps and s.index not in with_kv_cache
            ),
            tokens=sum(work.tokens for _, work in ran),
            longest=max(lengths, default=0),
            lengths=lengths,
            blocks=next(iter(self._pool.in_use()), None),
        )
        # Of several idle steps in a row, only the first is kept.
        if step.ran or not self._steps or self._steps[-1].ran:
            self._steps.append(step)

    def read(self, outputs: Sequence[Output]) -> dict[str, Any]:
        if any(out.tokens for out in outputs) and not any(step.ran for step in self._steps):
            self.unreadable_reason = (
                "tokens came, and the scheduler that the kit reads gave out no work"
            )
        self.unreadable_reason = self.scheduling.unreadable_reason or self.unreadable_reason
        return {"steps": self._steps}


class Containers(StepObserver):
    """Looks for leaks: it measures the engine's lists, dicts, sets and deques after each phase.

    The field `held` gets the sizes of those that grew. A short scenario is not measured.
    """

    name = "containers"

    def begin(self) -> None:
        phases = len({request.phase for request in self.stepper.requests})
        self._is_long = (
            _MIN_PHASES <= phases <= len(self.stepper.requests) / _MIN_REQUESTS_PER_PHASE
        )
        self._sizes: list[dict[str, int]] = []

    def after_phase(self) -> None:
        if self._is_long:
            parts = {**self.scheduling.parts, "engine": self.stepper.engine}
            self._sizes.append(container_sizes(parts, vllm_api.plugin_package()))

    def read(self, outputs: Sequence[Output]) -> dict[str, Any]:
        if self._is_long and (lacking := {"scheduler", "runner"} - self.scheduling.parts.keys()):
            self.unreadable_reason = f"the kit finds no {min(lacking)} in the engine's process"
        last = self._sizes[-1] if self._sizes else {}
        grew = [path for path in last if last[path] > self._sizes[0].get(path, 0)]
        return {"held": [{path: sizes.get(path, 0) for path in grew} for sizes in self._sizes]}


class Metrics(StepObserver):
    """Records how much vLLM's counters rose, if the engine keeps any."""

    name = "metrics"

    def begin(self) -> None:
        self._before = metrics.read(REGISTRY.collect())

    def read(self, outputs: Sequence[Output]) -> dict[str, Any]:
        if not self.stepper.engine.log_stats:
            return {}
        if after := metrics.read(REGISTRY.collect()):
            return {"counts": metrics.between(self._before, after)}
        self.unreadable_reason = "the kit finds none of vLLM's metrics in the engine's process"
        return {}


class CacheHits(StepObserver):
    """Notes whether the engine reports prefix cache hits. The counts are in the outputs."""

    name = "cache_hits"

    def read(self, outputs: Sequence[Output]) -> dict[str, Any]:
        if not self.stepper.reports_cache_hits:
            self.unreadable_reason = "the engine does not tell how many tokens came from its cache"
        return {}


OBSERVERS = (Pool, Steps, Containers, Metrics, CacheHits)
"""These observers watch every scenario. Features add their own."""


def container_sizes(parts: Mapping[str, Any], plugin: str) -> dict[str, int]:
    """Return the size of each container under `parts` and the plugin's globals, by attribute path.

    The kit counts entries because resident memory would be too noisy.
    """
    packages, seen = {"vllm", plugin}, set[int]()
    plugin_modules = [name for name in sys.modules if name.partition(".")[0] == plugin != "vllm"]
    roots = {**parts, **{name: sys.modules[name] for name in plugin_modules}}

    def is_unseen_engine_object(value: Any) -> bool:
        package = str(type(value).__module__).partition(".")[0]
        return package in packages and not isinstance(value, type) and id(value) not in seen

    def walk(path: str, holder: Any, depth: int) -> Iterator[tuple[str, int]]:
        members = {**vars(type(holder)), **getattr(holder, "__dict__", {})}
        for name, value in members.items():
            if name.startswith("__") or name in _SKIPPED_ATTRIBUTES or id(value) in seen:
                continue
            if isinstance(value, _CONTAINERS) and not (isinstance(value, deque) and value.maxlen):
                seen.add(id(value))
                yield f"{path}.{name}", _entries(value)
            for part in value if isinstance(value, (list, tuple)) else [value]:
                if depth < _MAX_DEPTH and is_unseen_engine_object(part):
                    seen.add(id(part))
                    yield from walk(f"{path}.{name}", part, depth + 1)

    sizes = Counter[str]()  # the objects in one list share their paths
    for name, root in roots.items():
        for path, size in walk(name, root, 1):
            sizes[path] += size
    return sizes


def _entries(container: Any) -> int:
    """Count the entries of a container, and those of the containers directly inside it."""
    inner = container.values() if isinstance(container, dict) else container
    return len(container) + sum(len(part) for part in list(inner) if isinstance(part, _CONTAINERS))
