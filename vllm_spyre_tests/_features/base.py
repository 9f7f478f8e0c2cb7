"""A plain request, and all that a feature can add to one."""

import contextlib
import enum
import importlib.metadata
import random
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from packaging.version import Version
from pydantic import Field, NonNegativeInt, PositiveInt

from vllm_spyre_tests._base.options import EngineOptions
from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._base.terms import Capability

if TYPE_CHECKING:
    from vllm_spyre_tests._plan.spec import EngineSpec as EngineSpec
    from vllm_spyre_tests._reference.client import Reference as Reference
else:  # they import this module, and the features only pass them on
    EngineSpec = Reference = Any

Tokens = tuple[NonNegativeInt, ...]
MOST_REQUESTS = 20_000
"""In one scenario, where each of a request's `n` samples counts."""
SCRATCH = "{scratch}"
"""In an engine's arguments and variables, it stands for an empty folder that ends with the engine."""


def vllm_is_before(minor: int) -> bool:
    """Than the release 0.`minor`. A clone without tags calls itself 0.1, and is taken to be new."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return (0, 2) <= Version(importlib.metadata.version("vllm")).release < (0, minor)
    return False


class Trait(enum.Enum):
    """What the kit must know of a field. It goes in the field's `Annotated`.

    So may a `Rule`, `Listed`, and the `Capability` without which a backend must refuse the field.
    """

    PARAMETER = enum.auto()
    """vLLM takes it by this name, in `SamplingParams` and over HTTP."""
    SETTING = enum.auto()
    """A parameter that decides which tokens or which text come back."""
    LOGITS = enum.auto()
    """A setting that changes the logits before a token is picked."""
    ALWAYS = enum.auto()
    """It is sent even at its default, which is not vLLM's, or which a model's files may change."""
    DELIVERY = enum.auto()
    """It says when or how the request is sent. The reference never sees it."""
    INPUT = enum.auto()
    """The model's forward pass depends on it."""
    WEIGHTS = enum.auto()
    """It changes the model itself, so requests that differ in it share no pass."""
    IDS = enum.auto()
    """It holds token ids, which must be in the vocabulary."""


@dataclass(frozen=True)
class Rule:
    """What vLLM requires of a value. Only a request that must be refused may break it."""

    words: str
    holds: Callable[[Any], bool]


@dataclass(frozen=True)
class Listed:
    """The field's row in the support matrix. A setting or a capability has one without this."""

    name: str


@dataclass(kw_only=True)
class Call:
    """A request on its way to vLLM, as each feature in turn adds to it."""

    folder: Path | None
    """The model's. None for a server that someone else started."""
    prompt: Any
    """Text or ids. Offline, it may be any prompt that `LLM.generate` takes."""
    messages: Sequence[Mapping[str, Any]]
    """If there are any, they are sent in place of the prompt."""
    params: dict[str, Any]
    """For `SamplingParams`, or for the body of the HTTP request."""


@dataclass(kw_only=True)
class OfflineCall(Call):
    """To `vllm.LLM`."""

    prompt_keys: dict[str, Any] = field(default_factory=dict)
    arguments: dict[str, Any] = field(default_factory=dict)
    """For `LLMEngine.add_request`."""
    preprocessing: dict[str, Any] | None = None
    """For `LLM.generate` or `LLM.chat`, if that is what has to prepare the prompt."""


@dataclass(kw_only=True)
class HttpCall(Call):
    """To the OpenAI server."""

    model: str
    headers: dict[str, str] = field(default_factory=dict)
    first: dict[str, Any] = field(default_factory=dict)
    """By path, what the server must have been sent once, before the scenario."""


@dataclass(frozen=True, kw_only=True)
class Drawing:
    """What a feature draws its part of a random request from."""

    spec: EngineSpec
    random: random.Random
    fuzzing: bool
    """Otherwise it is for the suite, whose workloads stay as they are when a feature is added."""
    prompt: tuple[int, ...]


class PlainRequest(Record):
    """The fields that every feature can read."""

    prompt: Annotated[Tokens, Field(min_length=1), Trait.INPUT, Trait.IDS]
    """The token ids that the model must see, however the request is sent."""
    max_tokens: Annotated[PositiveInt, Trait.ALWAYS] = 8
    logprobs: Annotated[NonNegativeInt | None, Trait.ALWAYS] = 5
    ignore_eos: Annotated[bool, Trait.ALWAYS] = True
    skip_special_tokens: Annotated[bool, Trait.ALWAYS] = True

    phase: Annotated[NonNegativeInt, Trait.DELIVERY] = 0
    """A phase starts when every request of the earlier ones has ended."""
    arrives_at: Annotated[NonNegativeInt, Trait.DELIVERY] = 0
    """Added before this engine step, counted from the start of its phase."""
    aborted_at: Annotated[NonNegativeInt | None, Trait.DELIVERY] = None
    """The step at which it is aborted. Over HTTP, arriving is a delay, and this is a client that
    hangs up.
    """
    refused: bool = False
    """The engine must turn this request down."""

    text: Annotated[str | None, Trait.INPUT] = None
    """Sent in place of the ids. Pooling needs it."""
    text_pair: Annotated[str | None, Trait.INPUT] = None
    """The document that a cross-encoder scores against `text`."""
    messages: Annotated[tuple[dict[str, str], ...], Trait.INPUT] = ()
    """Sent in place of the ids: to the chat endpoint, or offline to `LLM.chat`."""
    stream: Annotated[bool, Trait.DELIVERY] = False
    """For the server."""
    omit_max_tokens: Annotated[bool, Trait.DELIVERY] = False
    """Leave `max_tokens` out of an HTTP request. It is then the default that is expected."""


class Feature(PlainRequest):
    """A subclass declares its fields, and overrides the hooks that it needs.

    The kit calls each feature's own hook, as `Lora.offline(request, call)`.
    """

    def offline(self, call: OfflineCall) -> None:
        """Add the fields that are not parameters. This runs in the engine's process."""

    def http(self, call: HttpCall) -> None:
        """The same, for a server."""

    def in_reference(self, model: Any, folder: Path) -> contextlib.AbstractContextManager[None]:
        """Change Hugging Face's model for this request's passes, by its `Trait.WEIGHTS` fields."""
        return contextlib.nullcontext()

    def problem(self, spec: EngineSpec, reference: Reference) -> str | None:
        """Why this request, from a scenario file, is not valid for that engine."""
        return None

    def smaller(self) -> Iterable[dict[str, Any]]:
        """Changes for the shrinker to try. It tries each field's default by itself."""
        return ()

    @classmethod
    def drawn(cls, drawing: Drawing) -> dict[str, Any]:
        """Its fields in a random request."""
        return {}

    @classmethod
    def engines_to_fuzz(cls, spec: EngineSpec, draw: random.Random) -> Iterable[EngineOptions]:
        """Variations of this engine that the fuzzer should search too."""
        return ()

    @classmethod
    def started_with(cls, spec: EngineSpec) -> Capability | None:
        """What this engine is asked to have, and its backend may lack."""
        return None

    @classmethod
    def engine_arguments(cls, spec: EngineSpec) -> dict[str, Any]:
        """For `vllm.LLM`. The user's own `engine_args` override these."""
        return {}

    @classmethod
    def engine_variables(cls, spec: EngineSpec) -> dict[str, str]:
        """For the engine's process."""
        return {}

    @classmethod
    def refused_by(cls, spec: EngineSpec) -> Collection[str]:
        """The fields that such an engine does not take. Random requests go without them."""
        return ()

    @classmethod
    def why_unjudged(cls, spec: EngineSpec) -> str | None:
        """What the reference lacks here to judge such an engine. Its tests then skip."""
        return None
