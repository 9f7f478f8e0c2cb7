"""What an engine did with a scenario."""

import re
from collections import Counter
from typing import Any, Literal

from pydantic import Field

from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._base.terms import Observation
from vllm_spyre_tests._records.findings import Finding
from vllm_spyre_tests._records.requests import ControlCall
from vllm_spyre_tests._records.scenarios import Requests

_REFUSAL = re.compile(
    r"(not |un)(yet )?(support|implemented|enabled|available)|NotImplemented"
    # With several workers, this is how vLLM says that one lacks the method.
    r"|Worker' object has no attribute '(sleep|wake_up|reload_weights|reset_\w+_cache)'",
    re.I,
)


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
    by_rank: dict[int, int] = {}
    """The generated tokens of each data-parallel rank."""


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


class Output(Record):
    """One sample of one request. Steps are counted from the start of the scenario."""

    request: int
    sample: int = 0
    prompt: tuple[int, ...] | None = None
    """As the engine reports it. Old servers do not."""
    encoder_prompt: tuple[int, ...] | None = None
    tokens: tuple[int, ...] = ()
    logprobs: tuple[dict[int, float], ...] | None = None
    ranks: tuple[dict[int, int], ...] | None = None
    """The rank that came with each logprob. A server gives none."""
    labelled: tuple[tuple[int, float], ...] | None = None
    """The id and logprob that a server gave for each token, apart from its top logprobs."""
    prompt_logprobs: tuple[dict[int, float], ...] | None = None
    """One for each token of the prompt. The first token has none, so its table is empty."""
    drafts: dict[int, int] = {}
    """By the position of its first token, the length of each draft. A server does not tell."""
    text: str = ""
    reasoning: str | None = None
    """What a server's reasoning parser took out of the text."""
    finish_reason: str | None = None
    unanswered: bool = False
    """A running server gave nothing that could be judged, or it was never sent."""
    refusal: str | None = None
    error: str | None = None
    """An exception that adding the request raised, of a type that no validation would raise."""
    vector: tuple[float, ...] | None = None
    """An embedding, or a score as a vector of one."""
    usage: tuple[int, int, int] | None = None
    """The server's count of prompt, completion and total tokens for the whole request."""

    arrived: int | None = None
    aborted: int | None = None
    prefill_steps: tuple[int, ...] = ()
    """The steps that worked on the prompt. The last of them gives the first token."""
    token_steps: tuple[int, ...] = ()
    cached_tokens: int = 0
    kv_transfer_params: dict[str, Any] | None = None
    """The connector's reply, if the request had any."""
    new_salt: bool = False
    """No request before it on this engine had its `cache_salt`."""
    abandoned: tuple[int, int] | None = None
    """By the server's own count: the tokens left to do when the client hung up, and those done."""

    def step_of(self, position: int) -> int | None:
        """The step that gave this token. Over HTTP there are none."""
        return self.token_steps[position] if position < len(self.token_steps) else None


class CallOutcome(Record):
    """What came of one control call."""

    name: ControlCall
    request: int
    """The one that it came before."""
    error: str | None = None
    effect: bool | None = None
    """Whether the engine was seen to do it. None where there was nothing to see."""

    @property
    def refused(self) -> bool:
        """By its words, since an exception loses its type on the way from a worker."""
        return bool(_REFUSAL.search(self.error or ""))


class Round(Record):
    """What an engine used in one phase of a measured scenario."""

    memory: dict[str, int] = {}
    """By gauge, what its processes held as the phase began."""
    given: dict[str, int] = {}
    """The most that its configuration allows for some of the gauges."""
    seconds: tuple[float, ...] = ()
    """The processor time of each step, in user mode and without garbage collection."""
    places: dict[int, tuple[str, ...]] = {}
    """By step, the engine's functions in which much of that went."""


class Crash(Record):
    """Why the engine did not get through a scenario: it did not start as asked, died or hung."""

    kind: Literal["start", "mode", "crash", "hang"]
    cause: str
    words: str | None = None
    """The engine's own part of the cause. Before format 3 it was not kept apart."""
    module: str = ""
    """The innermost of the engine's own that the exception passed through."""
    way: Literal["dropped", "stalled", "overrun"] | None = None
    """Of a hang, other than silence."""
    exit_code: int | None = None
    """Of a process that ended by itself."""

    @property
    def finding(self) -> Finding:
        code = f"{self.kind}.{self.way}" if self.way else self.kind
        words = self.cause if self.words is None else self.words
        return Finding(code=code, message=self.cause, words=words)


class Transcript(Record):
    """A scenario's requests, and all that came back."""

    requests: Requests
    outputs: tuple[Output, ...] = ()
    crash: Crash | None = Field(default=None, alias="fault")
    compilations: tuple[str, ...] = ()
    """Why the engine compiled again during the scenario, each time that it did."""
    steps: tuple[EngineStep, ...] = ()
    """Empty over HTTP, and where the scheduler cannot be read."""
    bounds: Bounds | None = None
    blocks_kept: int | None = None
    """How many more blocks the idle engine has in use than before the scenario."""
    held: tuple[dict[str, int], ...] = ()
    """After each phase of a long scenario, the size of each of the engine's containers that grew."""
    counts: Counts | None = None
    calls: tuple[CallOutcome, ...] = ()
    loaded: dict[int, int] | None = None
    """By request, the tokens that came from a KV connector. None if the engine has none."""
    rounds: tuple[Round, ...] = ()
    unreadable: dict[Observation, str] = {}
    """What the kit tried to read in the engine and could not, and why."""
    role: Literal["scenario", "baseline", "probe", "calibration"] = "scenario"
    """A baseline shows what happens without a setting. A probe looks for leaks afterwards.
    A calibration measures the engine's noise."""

    def __getitem__(self, request: int) -> Output:
        """The first sample of a request. Negative indices count from the end."""
        return self.samples(request)[0]

    def samples(self, request: int) -> list[Output]:
        index = range(len(self.requests))[request]
        return [out for out in self.outputs if out.request == index] or [Output(request=index)]

    @property
    def largest_batch(self) -> int:
        """The most samples that got a token in one step."""
        sizes = Counter(step for out in self.outputs for step in set(out.token_steps))
        return max(sizes.values(), default=0)

    def shared_a_step(self, *requests: int) -> bool:
        """Whether there is a step in which all these requests got a token."""
        return bool(set.intersection(*(set(self[index].token_steps) for index in requests)))


class EngineFacts(Record):
    """What a started engine says about itself."""

    scheduler: str = ""
    chunked_prefill: bool = False
    prefix_caching: bool = False
    step_budget: int = 0
    """vLLM's `max_num_batched_tokens`."""
    slots: int = 0
    context: int = 0
    block: int = 0
    pool: int | None = None
    volume: int | None = None
    window: int | None = None
    """Of a model whose attention slides."""
    max_logprobs: int = 20
    adapter_slots: int = 0
    speculates: bool = False
    multimodal: bool = False
    async_scheduling: bool = False
    eager: bool = False
    model_runner_v2: bool = False
    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    """Offline, the number of different parts of the model that its workers hold."""
    data_parallel: int = 1
    expert_parallel: bool = False
    kv_connector: str = ""
    executor: str = ""
    dtype: str = ""
    """As vLLM reports it, which need not be what the backend computes in."""
    platform: str = ""
    plugin_path: str = ""
