"""What an engine did in each step, and the limits that it ran under."""

from vllm_spyre_tests._base.record import Record


class EngineStep(Record):
    """One step. Requests go by their index, and one that ran is listed once for each sample."""

    number: int
    prefilled: tuple[int, ...] = ()
    decoded: tuple[int, ...] = ()
    waiting: tuple[int, ...] = ()
    """They have arrived, and not begun."""
    paused: tuple[int, ...] = ()
    """They have begun, and got no work in this step."""
    preempted: tuple[int, ...] = ()
    """Those of the paused that have lost their cache, and must be computed again."""
    tokens: int = 0
    """How many were computed, padding aside."""
    longest: int = 0
    """The length of the longest sequence that was decoded."""
    lengths: tuple[int, ...] = ()
    """That of each."""
    blocks: int | None = None
    """In use after the step, where that can be read."""

    @property
    def ran(self) -> tuple[int, ...]:
        return self.prefilled + self.decoded


class Bounds(Record):
    """What no step may exceed, as the running engine has it."""

    slots: int
    tokens: int
    context: int
    block: int
    pool: int | None = None
    volume: int | None = None
    pads_by_blocks: bool = False
    warmup: tuple[tuple[int, int, int], ...] = ()
    """Only in static batching."""


class Counts(Record):
    """What vLLM's own metrics added up to over one scenario."""

    prompt_tokens: int = 0
    generated_tokens: int = 0
    finished: dict[str, int] = {}
    """By finish reason."""
    cache_queries: int = 0
    cache_hits: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


METRICS = {
    "prompt_tokens": "vllm:prompt_tokens_total",
    "generated_tokens": "vllm:generation_tokens_total",
    "finished": "vllm:request_success_total",
    "cache_queries": "vllm:prefix_cache_queries_total",
    "cache_hits": "vllm:prefix_cache_hits_total",
    "preemptions": "vllm:num_preemptions_total",
    "drafted_tokens": "vllm:spec_decode_num_draft_tokens_total",
    "accepted_tokens": "vllm:spec_decode_num_accepted_tokens_total",
}
"""vLLM's name for each of the `Counts`."""
