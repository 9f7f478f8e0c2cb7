"""Requests, and when each one arrives or is aborted."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, model_validator

from vllm_spyre_tests._data.adapters import Adapter
from vllm_spyre_tests._data.base import Record, Table
from vllm_spyre_tests._data.files import FORMAT
from vllm_spyre_tests._data.images import MARK, Image
from vllm_spyre_tests._data.options import EngineOptions
from vllm_spyre_tests._data.terms import Capability, Dtype, Mode

Tokens = tuple[NonNegativeInt, ...]
MOST_REQUESTS = 20_000
"""In one scenario, where each of a request's `n` samples counts."""

LOGIT_SETTINGS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "min_tokens",
    "allowed_token_ids",
    "bad_words",
)
"""The settings that change the logits before a token is picked."""

SETTINGS = (*LOGIT_SETTINGS, "seed", "stop", "stop_token_ids", "n")
"""Every sampling setting. Each has the same name and meaning in vLLM's `SamplingParams`."""


class Constraint(Record):
    """Structured output: exactly one of a list of choices, a regex, a schema, or any object."""

    choice: tuple[str, ...] | None = None
    regex: str | None = None
    json_schema: Table | None = None
    json_object: bool = False

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if len(self.compact()) != 1:
            raise ValueError("give exactly one of choice, regex, json_schema and json_object")
        return self

    def for_vllm(self) -> dict[str, Any]:
        return {key.removesuffix("_schema"): value for key, value in self.compact().items()}


class Request(Record):
    """One request. Unlike vLLM's, it is greedy, asks for 5 logprobs and runs past EOS by default."""

    prompt: Annotated[Tokens, Field(min_length=1)]
    """The token ids that the model must see, however the request is sent."""
    max_tokens: PositiveInt = 8
    logprobs: NonNegativeInt | None = 5
    prompt_logprobs: NonNegativeInt | None = None
    adapter: Adapter | None = None
    ignore_eos: bool = True
    skip_special_tokens: bool = True

    phase: NonNegativeInt = 0
    """A phase starts when every request of the earlier ones has ended."""
    arrives_at: NonNegativeInt = 0
    """Added before this engine step, counted from the start of its phase."""
    aborted_at: NonNegativeInt | None = None
    refused: bool = False
    """The engine must turn this request down."""

    temperature: float = 0.0
    top_k: NonNegativeInt = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[NonNegativeInt, float] = {}
    min_tokens: NonNegativeInt = 0
    stop: tuple[str, ...] = ()
    stop_token_ids: Tokens = ()
    allowed_token_ids: Tokens = ()
    bad_words: tuple[str, ...] = ()
    n: Annotated[int, Field(gt=0, le=MOST_REQUESTS)] = 1
    constraint: Constraint | None = None
    cache_salt: Annotated[str, Field(min_length=1)] | None = None

    text: str | None = None
    """Sent in place of the ids."""
    text_pair: str | None = None
    """The document that a cross-encoder scores against `text`."""
    messages: tuple[dict[str, str], ...] = ()
    """Sent in place of the ids: to the chat endpoint, or offline through the engine's template."""
    images: tuple[Image, ...] = ()
    """One for each `<image>` in `messages`."""
    stream: bool = False
    omit_max_tokens: bool = False
    """Leave `max_tokens` out of an HTTP request. It is then the default that is expected."""
    encoder_prompt: Tokens | None = None
    decoder_prompt: Tokens | None = None
    """Sent with `encoder_prompt`. The engine must turn it into `prompt`."""

    def __init__(self, prompt: Any = None, **fields: Any) -> None:
        super().__init__(**fields, **({} if prompt is None else {"prompt": prompt}))

    # Validation builds nested requests itself, so that an error's location stays whole.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @model_validator(mode="after")
    def _is_valid_for_vllm(self) -> Self:
        if self.aborted_at is not None and self.aborted_at < self.arrives_at:
            raise ValueError("aborted_at must not come before arrives_at")
        marks = sum(message.get("content", "").count(MARK) for message in self.messages)
        if self.images and marks != len(self.images):
            raise ValueError(f"there are {len(self.images)} images, and {marks} {MARK} in messages")
        if self.prompt_logprobs is not None and (self.images or self.encoder_prompt):
            raise ValueError("prompt_logprobs are judged only for a decoder's prompt of text")
        rules = {
            "temperature must be 0, or at least 0.01": self.temperature == 0
            or self.temperature >= 0.01,
            "top_p must be above 0 and at most 1": 0 < self.top_p <= 1,
            "min_p must be from 0 to 1": 0 <= self.min_p <= 1,
            "repetition_penalty must be above 0": self.repetition_penalty > 0,
            "presence_penalty must be from -2 to 2": abs(self.presence_penalty) <= 2,
            "frequency_penalty must be from -2 to 2": abs(self.frequency_penalty) <= 2,
            "logit_bias must be from -100 to 100": all(
                abs(bias) <= 100 for bias in self.logit_bias.values()
            ),
            "min_tokens must not exceed max_tokens": self.min_tokens <= self.max_tokens,
            "n above 1 needs a temperature": self.n == 1 or self.temperature > 0,
            "stop strings and bad words must not be empty": all(self.stop)
            and all(word.strip() for word in self.bad_words),
        }
        broken = [rule for rule, holds in rules.items() if not holds]
        if broken and not self.refused:
            raise ValueError("; ".join(broken))
        return self

    @property
    def settings(self) -> dict[str, Any]:
        """The sampling settings that are not at their default."""
        fields = type(self).model_fields
        values = {name: getattr(self, name) for name in SETTINGS}
        return {name: value for name, value in values.items() if value != fields[name].default}

    @property
    def changes_logits(self) -> bool:
        return self.constraint is not None or any(name in LOGIT_SETTINGS for name in self.settings)

    @property
    def features(self) -> set[Capability]:
        """What it asks for that a backend may lack, and must then refuse."""
        asked = {Capability.PROMPT_LOGPROBS: self.prompt_logprobs, Capability.LORA: self.adapter}
        return {feature for feature, value in asked.items() if value is not None}

    def seed_of(self, sample: int) -> int | None:
        """What seeds this sample's draws. To vLLM, -1 means no seed."""
        return None if self.seed is None or self.seed == -1 else self.seed + sample

    def without(self, *names: str) -> Self:
        """A copy with these fields back at their default. Several samples need a temperature."""
        if "temperature" in names:
            names += ("n",)
        return self.but(**{name: type(self).model_fields[name].default for name in names})

    def sampling_params(self) -> dict[str, Any]:
        """Keyword arguments for vLLM's `SamplingParams`, the constraint aside."""
        settings = {k: list(v) if isinstance(v, tuple) else v for k, v in self.settings.items()}
        if self.prompt_logprobs is not None:
            settings["prompt_logprobs"] = self.prompt_logprobs
        always = ("max_tokens", "temperature", "logprobs", "ignore_eos", "skip_special_tokens")
        return {name: getattr(self, name) for name in always} | settings


def _are_not_too_many(requests: tuple[Request, ...]) -> tuple[Request, ...]:
    if (count := sum(request.n for request in requests)) > MOST_REQUESTS:
        raise ValueError(f"there are {count:,} samples, and at most {MOST_REQUESTS:,} may be")
    return requests


Requests = Annotated[
    tuple[Request, ...], Field(max_length=MOST_REQUESTS), AfterValidator(_are_not_too_many)
]


class Scenario(Record):
    """A scenario file. The optional fields say where `replay` runs it unless told otherwise."""

    format: int = FORMAT
    requests: Annotated[Requests, Field(min_length=1)]
    note: str = ""
    model: str | None = None
    backend: str | None = None
    mode: Mode | None = None
    dtype: Dtype | None = None
    engine: EngineOptions = EngineOptions()
