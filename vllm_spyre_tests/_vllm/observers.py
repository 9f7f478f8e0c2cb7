"""What the kit reads in an offline engine, beside its outputs."""

from collections.abc import Sequence
from typing import Any

from prometheus_client import REGISTRY

from vllm_spyre_tests._records.schedules import EngineStep
from vllm_spyre_tests._records.transcripts import Output
from vllm_spyre_tests._vllm import metrics, vllm_api
from vllm_spyre_tests._vllm.containers import container_sizes
from vllm_spyre_tests._vllm.scheduling import Work
from vllm_spyre_tests._vllm.stepper import Flight, StepObserver, Stepper

_FEWEST_PHASES, _FEWEST_IN_A_PHASE = 4, 8
"""In a scenario that can show growth."""


class Pool(StepObserver):
    """The blocks that the idle engine has in use."""

    name = "pool"

    def __init__(self, stepper: Stepper) -> None:
        super().__init__(stepper)
        self._free = [free for _, free in self.scheduling.pools()]

    def in_use(self) -> list[int]:
        """For each pool, beyond those that were in use at the start."""
        pools = self.scheduling.pools()
        if len(pools) != len(self._free):
            return []
        return [before - free for before, (_, free) in zip(self._free, pools, strict=True)]

    def read(self, outputs: Sequence[Output]) -> dict[str, Any]:
        return {"blocks_kept": max(self.in_use(), default=None)}

    def trouble(self, outputs: Sequence[Output]) -> str | None:
        return None if self.in_use() else "the kit cannot read this engine's pool of blocks"


class Steps(StepObserver):
    """Who got work in each step, and who did not."""

    name = "scheduler"

    def __init__(self, stepper: Stepper) -> None:
        super().__init__(stepper)
        self._pool, self._steps = Pool(stepper), list[EngineStep]()

    def after_step(self, number: int, live: list[Flight], ran: list[tuple[Flight, Work]]) -> None:
        if not self.scheduling.readable:
            return
        ran = sorted(ran, key=lambda entry: entry[0].index)
        computed = self.scheduling.computed_tokens()
        cached = {f.index for name, n in computed.items() if n and (f := self.stepper.flight(name))}
        idle = [flight for flight in live if all(flight is not other for other, _ in ran)]
        lengths = tuple(work.length for _, work in ran if work.decodes)
        step = EngineStep(
            number=number,
            prefilled=tuple(flight.index for flight, work in ran if not work.decodes),
            decoded=tuple(flight.index for flight, work in ran if work.decodes),
            waiting=tuple(flight.index for flight in idle if not flight.prefill_steps),
            paused=tuple(flight.index for flight in idle if flight.prefill_steps),
            preempted=tuple(f.index for f in idle if f.prefill_steps and f.index not in cached),
            tokens=sum(work.tokens for _, work in ran),
            longest=max(lengths, default=0),
            lengths=lengths,
            blocks=next(iter(self._pool.in_use()), None),
        )
        # One idle step stands for a run of them.
        if step.ran or not self._steps or self._steps[-1].ran:
            self._steps.append(step)

    def read(self, outputs: Sequence[Output]) -> dict[str, Any]:
        return {"steps": self._steps}

    def trouble(self, outputs: Sequence[Output]) -> str | None:
        if self.scheduling.trouble:
            return self.scheduling.trouble
        if any(out.tokens for out in outputs) and not any(step.ran for step in self._steps):
            return "tokens came, and the scheduler that the kit reads gave out no work"
        return None


class Containers(StepObserver):
    """After each phase of a long scenario, the size of each of the engine's containers."""

    name = "containers"

    def __init__(self, stepper: Stepper) -> None:
        super().__init__(stepper)
        phases = len({request.phase for request in stepper.requests})
        self._is_long = _FEWEST_PHASES <= phases <= len(stepper.requests) / _FEWEST_IN_A_PHASE
        self._sizes: list[dict[str, int]] = []

    def after_phase(self) -> None:
        if self._is_long:
            parts = {**self.scheduling.parts, "engine": self.stepper.engine}
            self._sizes.append(container_sizes(parts, vllm_api.plugin_package()))

    def read(self, outputs: Sequence[Output]) -> dict[str, Any]:
        last = self._sizes[-1] if self._sizes else {}
        grew = [path for path in last if last[path] > self._sizes[0].get(path, 0)]
        return {"held": [{path: sizes.get(path, 0) for path in grew} for sizes in self._sizes]}

    def trouble(self, outputs: Sequence[Output]) -> str | None:
        if self._is_long and (lacking := {"scheduler", "runner"} - self.scheduling.parts.keys()):
            return f"the kit finds no {min(lacking)} in the engine's process"
        return None


class Metrics(StepObserver):
    """What vLLM's counters added up to, if the engine keeps any."""

    name = "metrics"

    def __init__(self, stepper: Stepper) -> None:
        super().__init__(stepper)
        self._before = metrics.read(REGISTRY.collect())

    def read(self, outputs: Sequence[Output]) -> dict[str, Any]:
        after = metrics.read(REGISTRY.collect()) if self.stepper.engine.log_stats else None
        return {"counts": metrics.between(self._before, after) if after else None}

    def trouble(self, outputs: Sequence[Output]) -> str | None:
        if self.stepper.engine.log_stats and not metrics.read(REGISTRY.collect()):
            return "the kit finds none of vLLM's metrics in the engine's process"
        return None


class CacheHits(StepObserver):
    """The hits themselves are in each output."""

    name = "cache_hits"

    def trouble(self, outputs: Sequence[Output]) -> str | None:
        if self.stepper.heard_of_hits:
            return None
        return "the engine does not tell how many tokens came from its cache"


OBSERVERS = (Steps, Pool, Containers, Metrics, CacheHits)
