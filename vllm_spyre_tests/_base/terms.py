"""The vocabulary shared by tests, backends and configuration."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from vllm_spyre_tests._base.record import Record

Dtype = Literal["float32", "bfloat16", "float16"]
"""A dtype that an engine can be started with."""
Precision = Literal["float32", "bfloat16", "float16", "dlfloat16", "float8", "int8"]
"""The number format that an engine computes in. DLFloat16, the format of a Spyre card, has 9
fraction bits.

In float8, what goes into each layer's matrix products and into the KV cache is E4M3. In int8,
what goes into those products has 8 bits and a scale for each token, and the rest is bfloat16.
"""
Executor = Literal["mp", "ray"]
Kind = Literal["decoder", "embedding", "scoring", "encoder_decoder"]
"""What a model does. A "scoring" model is a cross-encoder, and an "encoder_decoder" is one like
BART.
"""
Observation = Literal[
    "scheduler", "pool", "containers", "metrics", "cache_hits", "compilations", "connector", "usage"
]
"""What the kit can read inside a running engine. Each of these has an observer of its name.

"pool" is the KV cache's blocks, "containers" are the engine's Python dicts and lists, "connector"
is the KV connector, and "usage" is memory and processor time.
"""
OBSERVERS_OF_FEATURES = {"scheduler", "cache_hits", "connector"}
"""These observers are how the kit sees a feature take effect."""
Reading = Literal[Observation, "answers", "arithmetic", "checks", "inspections"]
"""What the kit may be unable to read, and what `unreadable` can therefore list.

"answers" are those of a server that the kit did not start. "arithmetic" means that the engine is
too noisy to show a gross fault. "checks" are those of a package that is not installed, and
"inspections" are of the plugin's source or log.
"""
Counted = Literal["decoding", "paused", "pauses", "resumes"]
"""What a plugin's own metric may count: the requests that are decoding or are paused now, or how
often a request has been paused or resumed.
"""
Figure = Literal[
    "prefill steps",
    "share of chunks skipped",
    "seconds",
    "seconds in prefill steps",
    "seconds between prefill steps",
    "seconds of the whole prefill",
    "seconds of each prefill step",
    "seconds of each decode step",
    "start of each prefill step",
    "start of each decode step",
    "length in each step",
    "padding blocks in each decode step",
    "start of each pause",
    "seconds of each pause",
    "whether it waited for blocks",
]
"""What a figure may say that a plugin returns with each request."""
FRACTION_BITS: dict[Precision, int] = {
    "float32": 23,
    "float16": 10,
    "dlfloat16": 9,
    "bfloat16": 7,
    "float8": 3,
    "int8": 7,  # outside the matrix products
}
POOLING_KINDS: tuple[Kind, ...] = ("embedding", "scoring")


class Mode(StrEnum):
    """How an engine batches requests. Chunked mode builds on continuous, and prefix on chunked."""

    STATIC = "static"
    """Static batching: a batch has a precompiled shape, and no request joins it once it runs."""
    CONTINUOUS = "continuous"
    """Continuous batching, in which each prompt is prefilled in one step."""
    CHUNKED = "chunked"
    """Continuous batching with chunked prefill."""
    PREFIX = "prefix"
    """Continuous batching with chunked prefill and prefix caching."""


class Capability(StrEnum):
    """Something that an engine can do, and that a test can ask for with `requires`.

    The first four follow from the engine's mode, and a test is not collected in a mode that lacks
    them. A backend declares the others.

    The suite also tries `PROMPT_LOGPROBS` and the capabilities after it on a backend that does not
    declare them. The engine may then serve the request, refuse it, or refuse to start. A crash
    fails the test, and an engine that ignores the request makes it inconclusive.
    """

    WARMUP_SHAPES = "warmup_shapes"
    """The engine serves only the shapes that it compiled at warm-up, as in static mode."""
    JOIN_MID_DECODE = "join_mid_decode"
    """A request may join a batch that is decoding. Every mode but static has this."""
    CHUNKED_PREFILL = "chunked_prefill"
    """A prompt may be prefilled over several steps, as in chunked and prefix mode."""
    PREFIX_CACHING = "prefix_caching"
    """The engine reuses the KV cache of a shared prefix, as in prefix mode."""

    SEEDS = "seeds"
    """A request may have a seed. `SEEDED_REPLAY` implies it."""
    SEEDED_REPLAY = "seeded_replay"
    """The kit can reproduce a seeded request's tokens, because the sampler draws one row of
    exponential noise per token from a CPU generator.
    """
    RAW_LOGPROBS = "raw_logprobs"
    """Reported logprobs come from before bias, penalties and temperature."""
    STRUCTURED_OUTPUT = "structured_output"
    """The engine can hold an answer to a `Constraint`."""
    POOLING = "pooling"
    """The engine runs embedding models and cross-encoders."""
    ENCODER_DECODER = "encoder_decoder"
    """The engine runs encoder-decoder models, such as BART."""
    QUANTIZED = "quantized"
    """The engine runs quantised weights."""
    PREEMPTION = "preemption"
    """When KV cache blocks run out, a running request gives up its own, and is recomputed later."""
    NEVER_PAUSES = "never_pauses"
    """The scheduler admits a request only if the batch will stay within `Shapes.volume` to the end.
    """
    PAUSING = "pausing"
    """When a batch outgrows `Shapes.volume`, its requests take turns. That limit therefore keeps no
    request from starting.
    """
    PROMPT_LOGPROBS = "prompt_logprobs"
    """The engine returns the logprobs of a prompt's tokens."""
    LORA = "lora"
    """The engine serves LoRA adapters."""
    SPECULATION = "speculation"
    """The engine supports speculative decoding."""
    PIPELINE = "pipeline"
    """The engine supports pipeline parallelism."""
    DATA_PARALLEL = "data_parallel"
    """The engine supports data parallelism."""
    EXPERT_PARALLEL = "expert_parallel"
    """The engine can spread a model's experts over its workers."""
    KV_TRANSFER = "kv_transfer"
    """The engine can save and load its KV cache through a connector."""


_CHUNKED = frozenset({Capability.JOIN_MID_DECODE, Capability.CHUNKED_PREFILL})
MODE_CAPABILITIES = {
    Mode.STATIC: frozenset({Capability.WARMUP_SHAPES}),
    Mode.CONTINUOUS: frozenset({Capability.JOIN_MID_DECODE}),
    Mode.CHUNKED: _CHUNKED,
    Mode.PREFIX: _CHUNKED | {Capability.PREFIX_CACHING},
}


class Shapes(Record):
    """The sizes that an engine starts with. Tests derive every length from them."""

    slots: PositiveInt = 4
    """The number of requests that run at once (`max_num_seqs`)."""
    context: PositiveInt = 512
    """The most tokens that a prompt and its answer may have together (`max_model_len`)."""
    block: PositiveInt = 64
    """The number of tokens in a block of the KV cache (`block_size`)."""
    chunk: PositiveInt = 128
    """The most tokens in one step of chunked prefill (`max_num_batched_tokens`)."""
    warmup: Annotated[
        tuple[tuple[PositiveInt, PositiveInt, PositiveInt], ...], Field(min_length=1)
    ] = (
        (64, 20, 4),
        (128, 24, 2),
    )
    """The (prompt length, new tokens, batch size) of each shape that static batching compiles."""
    pool: PositiveInt | None = None
    """The number of blocks in the KV cache. None leaves it to the platform."""
    volume: PositiveInt | None = None
    """The limit on the size of a decode batch times the length of its longest sequence."""


_Limit = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Tolerance(Record):
    """Limits on how far an engine may be from Hugging Face, as a user or a backend gives them."""

    logprob: _Limit | None = None
    """The limit on the largest error of any reported logprob."""
    mean_logprob: _Limit | None = None
    """The limit on the mean error of the logprobs in a scenario, which is one list of requests."""
    probability: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The limit on the error in the probability of each reported token."""
    pooling: _Limit | None = None
    """The limit on the error in an embedding's direction and norm, or in a score."""
    noise: Annotated[float, Field(ge=1, allow_inf_nan=False)] | None = None
    """The engine's error may be this many times what rounding to its number format causes. The
    default is 4.
    """
