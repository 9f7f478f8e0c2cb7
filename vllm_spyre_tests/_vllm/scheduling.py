"""Read vLLM's scheduler, in the V0 or the V1 engine, without changing what it computes."""

import contextlib
import functools
import operator
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Work:
    """The work that the scheduler gave one sequence in one step."""

    name: str
    """This is vLLM's internal request id."""
    tokens: int
    length: int
    """This is the length of the whole sequence, of which the step computes `tokens`."""
    decodes: bool
    drafted: int = 0
    """This many of the scheduled tokens are speculative drafts."""


_RUNNER_PATHS = (
    "model_executor.driver_worker.worker.model_runner",
    "model_executor.driver_worker.model_runner",
)


class Scheduling:
    """A view of one offline engine's scheduler and its pools of KV cache blocks.

    These are vLLM's internals, which may change. Where a read fails, the engine goes on, and
    `unreadable_reason` says why.
    """

    def __init__(self, engine: Any) -> None:
        self._work: list[Work] = []
        self._reported_hits = 0
        self.step = 0
        """The caller sets this to the number of the step that is being scheduled."""
        self._in_flight: deque[int] = deque()
        self._completed_step: int | None = None
        self.unreadable_reason: str | None = None
        self._core = getattr(getattr(engine, "engine_core", None), "engine_core", None)
        self._v0 = None if self._core else next(iter(getattr(engine, "scheduler", ())), None)
        self.runner = _runner_of(self._core or engine)
        """This is the model runner, or None if it is in another process."""
        executor = engine.vllm_config.parallel_config.distributed_executor_backend
        # With "uni" the runner is in this process, and a plugin's pool may be hidden in it.
        self._runner_not_found = executor == "uni" and self.runner is None
        if not (self._core or self._v0):
            self.unreadable_reason = "the kit finds no scheduler in the engine's process"
        elif self._v0:
            self._listen_to("schedule", self._on_schedule_v0)
        else:
            self._listen_to("schedule", self._on_schedule)
            self._listen_to("make_stats", self._on_stats)
            self._listen_to("update_from_output", self._on_output)

    @property
    def readable(self) -> bool:
        return self.unreadable_reason is None

    @property
    def parts(self) -> dict[str, Any]:
        """Return the scheduler and the model runner by name, as far as they were found."""
        parts = {"scheduler": getattr(self._core, "scheduler", self._v0), "runner": self.runner}
        return {name: part for name, part in parts.items() if part is not None}

    def take_work(self) -> list[Work]:
        """Return the work that has been scheduled since the last call."""
        work, self._work = self._work, []
        return work

    def take_completed_step(self) -> int:
        """Return the step whose results just came. Async scheduling makes it an earlier one."""
        completed, self._completed_step = self._completed_step, None
        return self.step if completed is None else completed

    @property
    def in_flight(self) -> bool:
        """Say whether a step has been scheduled, and its results have not come."""
        return bool(self._in_flight)

    def request_names(self) -> list[str] | None:
        """Return the ids of the scheduler's requests, or None if they cannot be read."""
        with self._catch_read_errors():
            if self._core and self.readable:
                return list(self._core.scheduler.requests)
        return None

    def computed_tokens(self) -> dict[str, int]:
        """Return each request's `num_computed_tokens`, by its internal id."""
        with self._catch_read_errors():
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
        """Return a running count of cached tokens, for schedulers whose outputs leave it out."""
        if not self.counts_hits:
            return 0
        return self._reported_hits + int(self.parts["scheduler"].prefix_cache_stats.hits)

    def pools(self) -> list[tuple[int, int]]:
        """Return each pool's total and free blocks, or nothing if any pool cannot be read.

        A plugin's own pool comes first, because it is the one that limits the engine.
        """
        with contextlib.suppress(AttributeError):
            if self._v0:
                manager = self._v0.block_manager
                # A sliding window keeps one null block in place of the blocks that it has passed.
                filler = manager.block_allocator._null_block is not None  # noqa: SLF001
                return [(manager.num_total_gpu_blocks, manager.get_num_free_gpu_blocks() + filler)]
            if self._runner_not_found:
                return []
            pools = [*self._plugin_pools, self._core.scheduler.kv_cache_manager.block_pool]  # type: ignore[union-attr]
            return [(pool.num_gpu_blocks, pool.get_num_free_blocks()) for pool in pools]
        return []

    @functools.cached_property
    def _plugin_pools(self) -> list[Any]:
        """Find the pools that the model runner or one of its attributes holds, under any name."""
        parts = [*getattr(self.runner, "__dict__", {}).values()]
        parts += [inner for part in parts for inner in getattr(part, "__dict__", {}).values()]
        return [*{id(p): p for p in parts if hasattr(type(p), "get_num_free_blocks")}.values()]

    def _on_schedule(self, output: Any) -> None:
        self._in_flight.append(self.step)
        for name, tokens in output.num_scheduled_tokens.items():
            request = self.parts["scheduler"].requests[name]
            start = request.num_computed_tokens - tokens
            # Under async scheduling, a placeholder stands for an output token that is on its way.
            awaited = getattr(request, "num_output_placeholders", 0)
            begun = request.num_output_tokens or (awaited and start >= request.num_prompt_tokens)
            work = Work(
                name=name,
                tokens=tokens,
                length=request.num_tokens,
                # A preempted request has begun too, and prefills until it has caught up.
                decodes=bool(begun) and start >= request.num_tokens - 1,
                drafted=len(output.scheduled_spec_decode_tokens.get(name, ())),
            )
            self._work.append(work)

    def _on_output(self, _: Any) -> None:
        self._completed_step = self._in_flight.popleft()

    def _on_schedule_v0(self, result: Any) -> None:
        scheduler_outputs = result[1]
        for scheduled in scheduler_outputs.scheduled_seq_groups:
            group = scheduled.seq_group
            self._work.append(
                Work(
                    name=group.request_id,
                    tokens=scheduled.token_chunk_size,
                    length=group.first_seq.get_len(),
                    decodes=not group.is_prefill(),
                )
            )

    def _on_stats(self, stats: Any) -> None:
        """Add up the hits. With metrics on, the scheduler resets its count at each report."""
        if stats and stats.prefix_cache_stats:
            self._reported_hits += stats.prefix_cache_stats.hits

    @contextlib.contextmanager
    def _catch_read_errors(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, LookupError, TypeError) as error:
            self.unreadable_reason = (
                self.unreadable_reason or f"the kit cannot read this scheduler: {error!r:.200}"
            )

    def _listen_to(self, method: str, listener: Callable[[Any], None]) -> None:
        """Wrap a method of the scheduler, so that `listener` gets each of its results."""
        with self._catch_read_errors():
            scheduler = self._v0 or self._core.scheduler  # type: ignore[union-attr]
            original = getattr(scheduler, method)

            @functools.wraps(original)
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                result = original(*args, **kwargs)
                with self._catch_read_errors():
                    listener(result)
                return result

            setattr(scheduler, method, wrapper)


def _runner_of(holder: Any) -> Any:
    for path in _RUNNER_PATHS:
        with contextlib.suppress(AttributeError):
            return operator.attrgetter(path)(holder)
    return None
