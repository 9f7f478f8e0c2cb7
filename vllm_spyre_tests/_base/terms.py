"""The vocabulary shared by tests, backends and configuration."""

from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from vllm_spyre_tests._base.record import Record

Dtype = Literal["float32", "bfloat16", "float16"]
Precision = Literal["float32", "bfloat16", "float16", "dlfloat16", "float8"]
"""What an engine computes in. DLFloat16, the format of a Spyre card, has 9 fraction bits.

In float8, what goes into each layer's products and into the KV cache is E4M3.
"""
Executor = Literal["mp", "ray"]
Kind = Literal["decoder", "embedding", "scoring", "encoder_decoder"]
Observation = Literal[
    "scheduler", "pool", "containers", "metrics", "cache_hits", "compilations", "connector", "usage"
]
"""The names of the observers."""
OBSERVERS_OF_FEATURES = {"scheduler", "cache_hits", "connector"}
"""It is through these observers that the kit sees a feature take effect."""
Reading = Literal[Observation, "answers", "arithmetic", "checks", "inspections"]
"""What the kit may be unable to read.

Beside the observers, these are a running server's answers, arithmetic that is too noisy to show a
gross fault, another package's checks, and the plugin's source or log.
"""
FRACTION_BITS: dict[Precision, int] = {
    "float32": 23,
    "float16": 10,
    "dlfloat16": 9,
    "bfloat16": 7,
    "float8": 3,
}
POOLING_KINDS: tuple[Kind, ...] = ("embedding", "scoring")


class Mode(StrEnum):
    """How the engine batches. Each mode after `static` builds on the one before."""

    STATIC = "static"
    CONTINUOUS = "continuous"
    CHUNKED = "chunked"
    PREFIX = "prefix"


class Capability(StrEnum):
    """What a test may require. The first four follow from the mode; backends declare the rest."""

    WARMUP_SHAPES = "warmup_shapes"
    """Static batching. In a mode that lacks one of these four, the test is not collected."""
    JOIN_MID_DECODE = "join_mid_decode"
    """Every other mode."""
    CHUNKED_PREFILL = "chunked_prefill"
    """Chunked and prefix mode."""
    PREFIX_CACHING = "prefix_caching"
    """Prefix mode."""

    SEEDS = "seeds"
    """A request may have a seed. `SEEDED_REPLAY` implies it."""
    SEEDED_REPLAY = "seeded_replay"
    """A seeded request draws one row of exponential noise per token from a CPU generator."""
    RAW_LOGPROBS = "raw_logprobs"
    """Reported logprobs come from before bias, penalties and temperature."""
    STRUCTURED_OUTPUT = "structured_output"
    POOLING = "pooling"
    ENCODER_DECODER = "encoder_decoder"
    QUANTIZED = "quantized"
    PREEMPTION = "preemption"
    """When blocks run out, a running request gives up its own, and is computed again later."""
    PROMPT_LOGPROBS = "prompt_logprobs"
    """Without it, or without one of the six that follow it here, a backend still gets a test. It
    must serve or refuse the request, or refuse to start. If it ignores the request the test is
    inconclusive, and a crash fails.
    """
    LORA = "lora"
    SPECULATION = "speculation"
    PIPELINE = "pipeline"
    DATA_PARALLEL = "data_parallel"
    EXPERT_PARALLEL = "expert_parallel"
    KV_TRANSFER = "kv_transfer"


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
    """Requests that run at once."""
    context: PositiveInt = 512
    """The most tokens of a prompt and its answer."""
    block: PositiveInt = 64
    """Tokens in a block of the KV cache."""
    chunk: PositiveInt = 128
    """The most tokens in a step, where prefill comes in chunks."""
    warmup: Annotated[
        tuple[tuple[PositiveInt, PositiveInt, PositiveInt], ...], Field(min_length=1)
    ] = (
        (64, 20, 4),
        (128, 24, 2),
    )
    """For static batching: (prompt length, new tokens, batch size) of each compiled shape."""
    pool: PositiveInt | None = None
    """Blocks in the KV cache. None leaves it to the platform."""
    volume: PositiveInt | None = None
    """The most that a decode batch times its longest sequence may come to."""


_Limit = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Tolerance(Record):
    """Limits given as numbers, by a user or by a backend."""

    logprob: _Limit | None = None
    """On the largest error of any reported logprob."""
    mean_logprob: _Limit | None = None
    """On the mean error over a scenario."""
    probability: Annotated[float, Field(gt=0, lt=1)] | None = None
    """On the probability of each reported token."""
    pooling: _Limit | None = None
    """On an embedding's direction and norm, or on a score."""
    noise: Annotated[float, Field(ge=1, allow_inf_nan=False)] | None = None
    """How many times noisier than its format the engine may be. The default is 4."""
