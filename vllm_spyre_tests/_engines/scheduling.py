"""Reads vLLM's scheduler, in either of its engines. Nothing that it computes is changed."""

import contextlib
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Work:
    """What one sequence was given in a step."""

    name: str
    """vLLM's internal id."""
    tokens: int
    length: int
    decodes: bool
    drafted: int = 0
    """How many of its tokens are a draft."""


class Scheduling:
    """A view of one offline engine's scheduler and block pools."""

    def __init__(self, engine: Any) -> None:
        self._work: list[Work] = []
        self._reported_hits = 0
        self.step = 0
        """The caller's number for the step that is being scheduled."""
        self._in_flight: deque[int] = deque()
        self._settled: int | None = None
        self._core = getattr(getattr(engine, "engine_core", None), "engine_core", None)
        self._v0 = None if self._core else next(iter(getattr(engine, "scheduler", ())), None)
        self.readable = bool(self._core or self._v0)
        if self._core:
            _overhear(self._core.scheduler, "schedule", self._scheduled)
            _overhear(self._core.scheduler, "make_stats", self._reported)
            _overhear(self._core.scheduler, "update_from_output", self._came_back)
        elif self._v0:
            _overhear(self._v0, "schedule", self._scheduled_in_v0)

    @property
    def parts(self) -> dict[str, Any]:
        """The scheduler, and the model runner if it is in this process."""
        parts = {"scheduler": self._core.scheduler if self._core else self._v0}
        with contextlib.suppress(AttributeError):
            parts["runner"] = self._core.model_executor.driver_worker.worker.model_runner  # type: ignore[union-attr]
        return parts

    def take_work(self) -> list[Work]:
        """What has been scheduled since the last call."""
        work, self._work = self._work, []
        return work

    def take_settled(self) -> int:
        """The step whose results have just come. Under async scheduling it is an earlier one."""
        settled, self._settled = self._settled, None
        return self.step if settled is None else settled

    @property
    def in_flight(self) -> bool:
        """Whether a step has been scheduled, and its results have not come."""
        return bool(self._in_flight)

    def request_names(self) -> list[str] | None:
        """The internal id of each request that it holds, where that can be read."""
        return list(self._core.scheduler.requests) if self._core else None

    def computed_tokens(self) -> dict[str, int]:
        """How far each request has got, by its internal id."""
        if self._core:
            requests = self._core.scheduler.requests
            return {name: request.num_computed_tokens for name, request in requests.items()}
        groups = self._v0.running if self._v0 else ()
        return {g.request_id: g.first_seq.data.get_num_computed_tokens() for g in groups}

    def cache_hits(self) -> int:
        """A running count of cached tokens, for schedulers that leave it out of their outputs."""
        stats = getattr(self.parts["scheduler"], "prefix_cache_stats", None)
        return self._reported_hits + int(stats.hits) if stats else 0

    def pools(self) -> list[tuple[int, int]]:
        """The size and the free blocks of each. A plugin's own pool, which binds, comes first."""
        if self._v0:
            with contextlib.suppress(AttributeError):
                manager = self._v0.block_manager
                # A sliding window takes one block for good, to stand for those that it has left.
                filler = manager.block_allocator._null_block is not None  # noqa: SLF001
                return [(manager.num_total_gpu_blocks, manager.get_num_free_gpu_blocks() + filler)]
        managers = (getattr(part, "kv_cache_manager", None) for part in self.parts.values())
        pools = [manager.block_pool for manager in managers if hasattr(manager, "block_pool")]  # type: ignore[union-attr]
        return [(pool.num_gpu_blocks, pool.get_num_free_blocks()) for pool in reversed(pools)]

    def _scheduled(self, output: Any) -> None:
        self._in_flight.append(self.step)
        for name, tokens in output.num_scheduled_tokens.items():
            request = self.parts["scheduler"].requests[name]
            start = request.num_computed_tokens - tokens
            awaited = getattr(request, "num_output_placeholders", 0)
            begun = request.num_output_tokens or (awaited and start >= request.num_prompt_tokens)
            work = Work(
                name=name,
                tokens=tokens,
                length=request.num_tokens,
                decodes=bool(begun) and start >= request.num_tokens - 1,
                drafted=len(output.scheduled_spec_decode_tokens.get(name, ())),
            )
            self._work.append(work)

    def _came_back(self, _: Any) -> None:
        self._settled = self._in_flight.popleft()

    def _scheduled_in_v0(self, result: Any) -> None:
        for scheduled in result[1].scheduled_seq_groups:
            group = scheduled.seq_group
            self._work.append(
                Work(
                    name=group.request_id,
                    tokens=scheduled.token_chunk_size,
                    length=group.first_seq.get_len(),
                    decodes=not group.is_prefill(),
                )
            )

    def _reported(self, stats: Any) -> None:
        """With metrics on, the scheduler hands its count over and starts again."""
        if stats and stats.prefix_cache_stats:
            self._reported_hits += stats.prefix_cache_stats.hits


def _overhear(owner: Any, method: str, listener: Callable[[Any], None]) -> None:
    plain = getattr(owner, method)

    def overheard(*args: Any, **kwargs: Any) -> Any:
        result = plain(*args, **kwargs)
        listener(result)
        return result

    setattr(owner, method, overheard)
