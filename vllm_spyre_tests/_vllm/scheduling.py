"""Reads vLLM's scheduler, in either of its engines. Nothing that it computes is changed."""

import contextlib
import functools
import operator
from collections import deque
from collections.abc import Callable, Iterator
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


_RUNNERS = (
    "model_executor.driver_worker.worker.model_runner",
    "model_executor.driver_worker.model_runner",
)


class Scheduling:
    """A view of one offline engine's scheduler and block pools.

    vLLM promises none of this. Where a read fails, the engine goes on, and `trouble` says why.
    """

    def __init__(self, engine: Any) -> None:
        self._work: list[Work] = []
        self._reported_hits = 0
        self.step = 0
        """The caller's number for the step that is being scheduled."""
        self._in_flight: deque[int] = deque()
        self._settled: int | None = None
        self.trouble: str | None = None
        self._core = getattr(getattr(engine, "engine_core", None), "engine_core", None)
        self._v0 = None if self._core else next(iter(getattr(engine, "scheduler", ())), None)
        self.runner = _runner_of(self._core or engine)
        """None if it is in another process."""
        executor = engine.vllm_config.parallel_config.distributed_executor_backend
        self._runner_is_lost = executor == "uni" and self.runner is None
        if not (self._core or self._v0):
            self.trouble = "the kit finds no scheduler in the engine's process"
        elif self._v0:
            self._overhear("schedule", self._scheduled_in_v0)
        else:
            self._overhear("schedule", self._scheduled)
            self._overhear("make_stats", self._reported)
            self._overhear("update_from_output", self._came_back)

    @property
    def readable(self) -> bool:
        return self.trouble is None

    @property
    def parts(self) -> dict[str, Any]:
        """The scheduler and the model runner, as far as they were found."""
        parts = {"scheduler": getattr(self._core, "scheduler", self._v0), "runner": self.runner}
        return {name: part for name, part in parts.items() if part is not None}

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
        with self._reading():
            if self._core and self.readable:
                return list(self._core.scheduler.requests)
        return None

    def computed_tokens(self) -> dict[str, int]:
        """How far each request has got, by its internal id."""
        with self._reading():
            if self._core:
                requests = self._core.scheduler.requests
                return {name: request.num_computed_tokens for name, request in requests.items()}
            groups = self._v0.running if self._v0 else ()
            return {g.request_id: g.first_seq.data.get_num_computed_tokens() for g in groups}
        return {}

    @property
    def counts_hits(self) -> bool:
        return hasattr(getattr(self.parts.get("scheduler"), "prefix_cache_stats", None), "hits")

    def cache_hits(self) -> int:
        """A running count of cached tokens, for schedulers that leave it out of their outputs."""
        if not self.counts_hits:
            return 0
        return self._reported_hits + int(self.parts["scheduler"].prefix_cache_stats.hits)

    def pools(self) -> list[tuple[int, int]]:
        """The size and the free blocks of each. A plugin's own pool, which binds, comes first.

        Empty if any of them cannot be read.
        """
        with contextlib.suppress(AttributeError):
            if self._v0:
                manager = self._v0.block_manager
                # A sliding window takes one block for good, to stand for those that it has left.
                filler = manager.block_allocator._null_block is not None  # noqa: SLF001
                return [(manager.num_total_gpu_blocks, manager.get_num_free_gpu_blocks() + filler)]
            if self._runner_is_lost:
                return []
            pools = [*self._own_pools, self._core.scheduler.kv_cache_manager.block_pool]  # type: ignore[union-attr]
            return [(pool.num_gpu_blocks, pool.get_num_free_blocks()) for pool in pools]
        return []

    @functools.cached_property
    def _own_pools(self) -> list[Any]:
        """Those that the model runner or one of its parts holds, under whatever names."""
        parts = [*getattr(self.runner, "__dict__", {}).values()]
        parts += [inner for part in parts for inner in getattr(part, "__dict__", {}).values()]
        return [*{id(p): p for p in parts if hasattr(type(p), "get_num_free_blocks")}.values()]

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

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, LookupError, TypeError) as error:
            self.trouble = self.trouble or f"the kit cannot read this scheduler: {error!r:.200}"

    def _overhear(self, method: str, listener: Callable[[Any], None]) -> None:
        with self._reading():
            scheduler = self._v0 or self._core.scheduler  # type: ignore[union-attr]
            plain = getattr(scheduler, method)

            @functools.wraps(plain)
            def overheard(*args: Any, **kwargs: Any) -> Any:
                result = plain(*args, **kwargs)
                with self._reading():
                    listener(result)
                return result

            setattr(scheduler, method, overheard)


def _runner_of(holder: Any) -> Any:
    for path in _RUNNERS:
        with contextlib.suppress(AttributeError):
            return operator.attrgetter(path)(holder)
    return None
