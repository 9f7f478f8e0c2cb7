"""A transcript is what an engine did with a scenario, which is a list of timed requests.

A phase is a group of those requests that all end before the next group is sent. Of an engine's
sizes, `slots` is `max_num_seqs`, `context` is `max_model_len`, `pool` is the number of KV cache
blocks, and `volume` is a limit on a decode batch's size times its longest sequence.
"""

import itertools
import re
from collections import Counter
from typing import Any, Literal

from pydantic import Field

from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._base.terms import Observation
from vllm_spyre_tests._records.crashes import Crash
from vllm_spyre_tests._records.requests import ControlCall
from vllm_spyre_tests._records.scenarios import Requests

_REFUSAL = re.compile(
    r"(not |un)(yet )?(support|implemented|enabled|available)|NotImplemented"
    # With several workers, this is how vLLM says that one lacks the method.
    r"|Worker' object has no attribute '(sleep|wake_up|reload_weights|reset_\w+_cache)'",
    re.I,
)


class EngineStep(Record):
    """What the scheduler did in one step of the engine.

    A request is given by its index in `Transcript.requests`. In `prefilled` and `decoded`, it
    appears once for each of its samples.
    """

    number: int
    """The step's number, counted from the start of the scenario."""
    prefilled: tuple[int, ...] = ()
    """These requests had their prompt, or a chunk of it, computed in this step."""
    decoded: tuple[int, ...] = ()
    """These requests were decoded in this step."""
    waiting: tuple[int, ...] = ()
    """These requests have arrived, and have not begun."""
    paused: tuple[int, ...] = ()
    """These requests have begun, and got no work in this step."""
    preempted: tuple[int, ...] = ()
    """These paused requests have lost their KV cache, and must be computed again."""
    tokens: int = 0
    """The number of tokens that were computed, without padding."""
    longest: int = 0
    """The length of the longest sequence that was decoded."""
    lengths: tuple[int, ...] = ()
    """The length of each sequence that was decoded."""
    blocks: int | None = None
    """The number of KV cache blocks in use after the step, if the kit can read it."""

    @property
    def ran(self) -> tuple[int, ...]:
        """All the requests that were prefilled or decoded in this step."""
        return self.prefilled + self.decoded


class Bounds(Record):
    """The limits that no step may exceed, as the running engine has them. `tokens` is the token
    budget of a step.
    """

    slots: int
    tokens: int
    context: int
    block: int
    pool: int | None = None
    volume: int | None = None
    pads_by_blocks: bool = False
    """True if a decode batch is padded in front with whole blocks, which `volume` counts."""
    warmup: tuple[tuple[int, int, int], ...] = ()
    """The (prompt length, new tokens, batch size) of each shape that static batching compiles."""


class Counts(Record):
    """What vLLM's own metrics added up to over one scenario."""

    prompt_tokens: int = 0
    generated_tokens: int = 0
    finished: dict[str, int] = {}
    """The number of finished requests, by finish reason."""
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


class ToolCall(Record):
    """A call that a server's parser took out of the text."""

    name: str = ""
    arguments: str = ""


class Output(Record):
    """What came back for one sample of one request. Steps count from the start of the scenario."""

    request: int
    """The index of the request in `Transcript.requests`."""
    sample: int = 0
    """Which of the request's `n` samples this is, counted from 0."""
    interface: str = ""
    """vLLM's class that took the request, such as `SamplingParams` or `ChatCompletionRequest`."""
    sent: tuple[str, ...] = ()
    """The names of that class's fields that the request had."""
    prompt: tuple[int, ...] | None = None
    """The prompt as the engine reports it. Old servers do not report it."""
    encoder_prompt: tuple[int, ...] | None = None
    """The encoder's prompt, as the engine reports it."""
    tokens: tuple[int, ...] = ()
    """The ids that the engine generated."""
    logprobs: tuple[dict[int, float], ...] | None = None
    """For each generated token, the logprobs that the engine reported, by token id."""
    ranks: tuple[dict[int, int], ...] | None = None
    """The rank that came with each logprob. A server gives none."""
    labelled: tuple[tuple[int, float], ...] | None = None
    """The id and logprob that a server gave for each sampled token, beside the top logprobs."""
    prompt_logprobs: tuple[dict[int, float], ...] | None = None
    """There is a table for each token of the prompt. The first token's table is empty."""
    drafts: dict[int, int] = {}
    """The length of each draft, by the position of its first token. A server does not tell this."""
    text: str = ""
    """The text that the engine returned."""
    reasoning: str | None = None
    """What a server's reasoning parser took out of the text."""
    tool_calls: tuple[ToolCall, ...] = ()
    """The `name` and `arguments` of each call that a server's parser took out of the text."""
    finish_reason: str | None = None
    """vLLM's reason for ending the answer, such as "length" or "stop"."""
    says_tool_calls: bool | None = None
    """For a chat with tools, True if the finish reason was `tool_calls`. It is stored as `stop`."""
    unanswered: bool = False
    """True if a running server gave nothing that could be judged, or the request was never sent."""
    refusal: str | None = None
    """The engine's message, if it turned the request down."""
    error: str | None = None
    """An exception that adding the request raised, of a type that no validation would raise."""
    vector: tuple[float, ...] | None = None
    """An embedding, or a score as a vector of one."""
    usage: tuple[int, int, int] | None = None
    """The server's count of prompt, completion and total tokens for the whole request."""

    arrived: int | None = None
    """The step at which the request was added."""
    aborted: int | None = None
    """The step at which the request was aborted, if it was."""
    prefill_steps: tuple[int, ...] = ()
    """The steps that worked on the prompt. The last of them gives the first token."""
    token_steps: tuple[int, ...] = ()
    """The step that gave each token. This is empty over HTTP."""
    seconds: tuple[float, ...] = ()
    """For a `timed` request, how long after it was sent each token or its pooled result came."""
    cached_tokens: int = 0
    """How many of the prompt's tokens came from the prefix cache or a KV connector."""
    kv_transfer_params: dict[str, Any] | None = None
    """The KV connector's reply, if the request had `kv_transfer_params`."""
    own_figures: dict[str, Any] = {}
    """The plugin put these into `kv_transfer_params`, although the request had none."""
    new_salt: bool = False
    """True if no earlier request on this engine had this request's `cache_salt`."""
    abandoned: tuple[int, int] | None = None
    """The number of tokens that were left when the client hung up, and the number that the server
    still generated by its own count.
    """

    def step_of(self, position: int) -> int | None:
        """Return the step that gave this token. Over HTTP the steps are not known."""
        return self.token_steps[position] if position < len(self.token_steps) else None


class CallOutcome(Record):
    """What came of one call that controls the engine, such as `sleep`."""

    name: ControlCall
    request: int
    """The index of the request before which the call was made."""
    error: str | None = None
    effect: bool | None = None
    """True if the call was seen to take effect. It is None if there was nothing to see."""

    @property
    def refused(self) -> bool:
        """True if the error reads as a refusal. An exception from a worker has lost its type."""
        return bool(_REFUSAL.search(self.error or ""))


class Round(Record):
    """The memory and time that an engine used in one phase, if the scenario measures them."""

    memory: dict[str, int] = {}
    """What the engine's processes held as the phase began, by gauge, such as "host memory"."""
    given: dict[str, int] = {}
    """The most that the engine's configuration allows, for some of the gauges."""
    seconds: tuple[float, ...] = ()
    """The processor time of each step, in user mode and without garbage collection."""
    places: dict[int, tuple[str, ...]] = {}
    """For each step, the engine's functions that took much of its processor time."""


class Transcript(Record):
    """The requests of one `engine.run`, and all that came back.

    `transcript[i]` is the `Output` of request `i`, or of its first sample if it has several.
    """

    requests: Requests
    """The requests that were sent. Outputs and steps refer to them by index."""
    outputs: tuple[Output, ...] = ()
    """One output for each sample of each request."""
    crash: Crash | None = Field(default=None, alias="fault")
    """Why the engine did not get through the requests, or None if it did. Its `kind` is "start",
    "mode", "crash" or "hang", and its `cause` is the message.
    """
    compilations: tuple[str, ...] = ()
    """Why the engine compiled again during the scenario, each time that it did."""
    steps: tuple[EngineStep, ...] = ()
    """What the scheduler did in each step. This is empty over HTTP, and where the kit cannot read
    the scheduler.
    """
    bounds: Bounds | None = None
    """The running engine's limits on a step: `slots`, `tokens` (the token budget), `context`,
    `block`, `pool` and `volume`.
    """
    blocks_kept: int | None = None
    """How many more blocks the idle engine has in use than before the scenario."""
    held: tuple[dict[str, int], ...] = ()
    """After each phase of a long scenario, the length of each dict, list, set or deque inside the
    engine that grew, by attribute path.
    """
    counts: Counts | None = None
    """What vLLM's own metrics counted during these requests, such as `generated_tokens`,
    `cache_hits` and `preemptions`. It is None if the kit read no metrics.
    """
    own_metrics: dict[int, dict[str, int]] = {}
    """The plugin's own metrics after each step, if the engine keeps any."""
    encodings: int | None = None
    """The number of requests whose images were encoded, if the backend can tell."""
    calls: tuple[CallOutcome, ...] = ()
    """What came of each of the requests' `calls`: its `name`, its `error`, and whether it had an
    `effect`.
    """
    loaded: dict[int, int] | None = None
    """For each request, the tokens that came from a KV connector. It is None without a connector.
    """
    rounds: tuple[Round, ...] = ()
    """The `memory` and the `seconds` of processor time of each phase, if the requests set
    `measure`.
    """
    unreadable: dict[Observation, str] = {}
    """What the kit tried to read in the engine and could not, and why."""
    role: Literal["scenario", "baseline", "probe", "calibration"] = "scenario"
    """A baseline is run only to learn what its requests give. A probe is a few plain requests after
    a test, which go wrong if the test left state behind. A calibration measures the engine's
    rounding noise.
    """

    def __getitem__(self, request: int) -> Output:
        """Return the first sample of a request. Negative indices count from the end."""
        return self.samples(request)[0]

    def samples(self, request: int) -> list[Output]:
        """Return the outputs of all the samples of the request with this index."""
        index = range(len(self.requests))[request]
        return [out for out in self.outputs if out.request == index] or [Output(request=index)]

    def paused_decodes(self, step: EngineStep) -> list[int]:
        """Return the requests that had a token already, and that a step of only decodes left out."""
        if step.prefilled or not step.decoded:
            return []
        firsts = {index: self[index].token_steps[:1] for index in step.paused}
        return [index for index, first in firsts.items() if first and first[0] < step.number]

    def pauses(self, index: int) -> list[int]:
        """Return how many decode steps the request sat out, each time that it was paused."""
        decodes = (step for step in self.steps if step.decoded and not step.prefilled)
        runs = itertools.groupby(decodes, lambda step: index in self.paused_decodes(step))
        return [len(list(steps)) for is_paused, steps in runs if is_paused]

    def prefix_cache_hits(self, request: int) -> int:
        """Return how many of a request's tokens came from the engine's own prefix cache."""
        return self[request].cached_tokens - (self.loaded or {}).get(request, 0)

    @property
    def largest_batch(self) -> int:
        """The most samples that got a token in one step."""
        sizes = Counter(step for out in self.outputs for step in set(out.token_steps))
        return max(sizes.values(), default=0)

    def shared_a_step(self, *requests: int) -> bool:
        """Say whether there is a step in which all these requests got a token."""
        return bool(set.intersection(*(set(self[index].token_steps) for index in requests)))


class EngineFacts(Record):
    """What a started engine says about itself, after the platform has changed its configuration."""

    scheduler: str = ""
    """The name of the scheduler's class."""
    chunked_prefill: bool = False
    """vLLM's `enable_chunked_prefill`."""
    prefix_caching: bool = False
    """vLLM's `enable_prefix_caching`."""
    step_budget: int = 0
    """vLLM's `max_num_batched_tokens`."""
    slots: int = 0
    """vLLM's `max_num_seqs`."""
    context: int = 0
    """vLLM's `max_model_len`."""
    block: int = 0
    """vLLM's `block_size`."""
    pool: int | None = None
    """The number of blocks in the KV cache. It is None for a server, or if the kit cannot read it.
    """
    volume: int | None = None
    """An offline engine's limit on a decode batch's size times its longest sequence, if it has one.
    """
    window: int | None = None
    """The sliding window of the model's attention, if it has one."""
    max_logprobs: int = 20
    """The most logprobs that a request may ask for."""
    adapter_slots: int = 0
    """vLLM's `max_loras`, or 0 without LoRA."""
    speculates: bool = False
    """True if speculative decoding is on."""
    multimodal: bool = False
    """True if vLLM treats the model as multimodal."""
    async_scheduling: bool = False
    """vLLM's `async_scheduling`."""
    eager: bool = False
    """vLLM's `enforce_eager`."""
    model_runner_v2: bool = False
    """True if the engine uses vLLM's V2 model runner."""
    tensor_parallel: int = 1
    """vLLM's `tensor_parallel_size`."""
    pipeline_parallel: int = 1
    """The number of pipeline stages. Offline, the kit counts the different parts of the model that
    the workers hold.
    """
    data_parallel: int = 1
    """vLLM's `data_parallel_size`."""
    expert_parallel: bool = False
    """vLLM's `enable_expert_parallel`."""
    kv_connector: str = ""
    """The name of the KV connector, or the empty string without one."""
    executor: str = ""
    """The executor that runs the workers, such as "mp" or "ray"."""
    dtype: str = ""
    """The dtype that vLLM reports, which need not be what the backend computes in."""
    platform: str = ""
    """The full name of the platform's class."""
    plugin_path: str = ""
    """The folder from which the platform's package was imported."""
    request_fields: dict[str, tuple[str, ...]] = {}
    """The fields of each of vLLM's classes by which this engine takes requests."""
