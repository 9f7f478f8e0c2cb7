"""What the command `qualify` stores with each round of its requests, and what it makes of them."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from vllm_spyre_tests._base.record import Record

Subject = Literal["quality", "speed", "invariance"]
_Share = Annotated[float, Field(gt=0, lt=1)]


class ReleaseLimits(Record):
    """The section `[qualify]` has the limits that a model must keep for `qualify` to pass it."""

    top_token_agreement: _Share = 0.9
    """The engine must pick the same token as Hugging Face at least this often."""
    kl_mean: PositiveFloat = 0.02
    """The mean KL divergence from Hugging Face's distribution may be this large, in nats."""
    kl_p99: PositiveFloat = 0.2
    """The KL divergence of 99 tokens in 100 must be below this."""
    perplexity_ratio: Annotated[float, Field(gt=1)] = 1.05
    """The engine's perplexity may be this many times Hugging Face's."""
    cosine: _Share = 0.995
    """The mean cosine between an embedding and Hugging Face's must be at least this."""
    ranking_agreement: _Share = 0.9
    """A pooling model must order two passages as Hugging Face does at least this often."""
    first_token_seconds: PositiveFloat | None = None
    """The time to the first token may be this long, at every load."""
    between_tokens_seconds: PositiveFloat | None = None
    """The time between two tokens of one request may be this long, at every load."""
    tokens_per_second: PositiveFloat | None = None
    """The throughput must be at least this at the highest load."""
    batch_invariant: bool = False
    """If true, a greedy answer must not change with the other requests, or with a cache hit.

    That also holds if the backend claims it, or if the engine has `VLLM_BATCH_INVARIANT=1`.
    """


class Measurement(Record):
    """This marks a stored test as one round of `qualify`."""

    subject: Subject
    limits: ReleaseLimits = ReleaseLimits()
    kinds: tuple[str, ...] = ()
    """For quality, each request's kind of text. For invariance, what is to change its answer."""
    next_tokens: tuple[int | None, ...] = ()
    """For quality, the token that follows each request's prompt in the text, if one does."""
    group_size: int = 1
    """A pooling model's requests come in groups of this size, whose passages are ranked."""
    costs_the_format: bool = False
    """If true, the same requests also measure what the number format alone would cost."""
    inputs: str = ""
    """Quality is compared only between runs in which this digest of texts and sizes is the same."""
    start_seconds: float | None = None
    machine: str = ""
    """Speeds are compared only between runs in which this is the same."""
    yardstick_seconds: float | None = None
    """A fixed piece of work took this long just before the round, which shows a busy machine."""


class Sample(Record):
    """What one request, or one group of requests, adds to the figures."""

    kind: str = ""
    """This is the kind of text, or for speed the sizes of the requests."""
    position: int = 0
    """This is the length of the prompt, or for speed the number of requests that run at once."""
    values: dict[str, tuple[float, ...]]
    of_the_format: dict[str, tuple[float, ...]] = {}
    """Hugging Face's model gives these values when it rounds as the engine's number format does."""
