"""Requests, and scenarios of them."""

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import AfterValidator, Field, PositiveInt, create_model, model_validator

from vllm_spyre_tests._base.files import FORMAT
from vllm_spyre_tests._base.options import EngineOptions
from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._base.terms import Capability, Dtype, Mode
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._features.base import MOST_REQUESTS, Listed, Rule, Trait

if TYPE_CHECKING:
    from vllm_spyre_tests._features.beam_search import BeamSearch
    from vllm_spyre_tests._features.cache_salt import CacheSalt
    from vllm_spyre_tests._features.control import Control
    from vllm_spyre_tests._features.encoder_decoder import EncoderDecoder
    from vllm_spyre_tests._features.images import Images
    from vllm_spyre_tests._features.kv_transfer import KvTransfer
    from vllm_spyre_tests._features.lora import Lora
    from vllm_spyre_tests._features.parallelism import Parallelism
    from vllm_spyre_tests._features.prompt_logprobs import PromptLogprobs
    from vllm_spyre_tests._features.resources import Resources
    from vllm_spyre_tests._features.sampling import Sampling
    from vllm_spyre_tests._features.structured_output import StructuredOutput

    class _Features(
        BeamSearch,
        CacheSalt,
        Control,
        EncoderDecoder,
        Images,
        KvTransfer,
        Lora,
        Parallelism,
        PromptLogprobs,
        Resources,
        Sampling,
        StructuredOutput,
    ):
        """For a type checker: those whose fields are read outside their own modules."""

else:
    _Features = create_model("_Features", __base__=FEATURES[::-1])


class Request(_Features):
    """One request. Unlike vLLM's, it is greedy, asks for 5 logprobs and runs past EOS by default.

    It has the fields of `PlainRequest`, and those of every module in `_features`.
    """

    def __init__(self, prompt: Any = None, **fields: Any) -> None:
        super().__init__(**fields, **({} if prompt is None else {"prompt": prompt}))

    # Validation builds nested requests itself, so that an error's location stays whole.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @model_validator(mode="after")
    def _is_valid_for_vllm(self) -> Self:
        if self.aborted_at is not None and self.aborted_at < self.arrives_at:
            raise ValueError("aborted_at must not come before arrives_at")
        if self.prompt_logprobs is not None and (self.images or self.encoder_prompt):
            raise ValueError("prompt_logprobs are judged only for a decoder's prompt of text")
        broken = [f"{name} {r.words}" for name, r in _RULES if not r.holds(getattr(self, name))]
        if broken and not self.refused:
            raise ValueError("; ".join(broken))
        return self

    @property
    def settings(self) -> dict[str, Any]:
        """The sampling settings that are not at their default."""
        return self._given(SETTINGS)

    @property
    def changes_logits(self) -> bool:
        return self.constraint is not None or bool(self._given(LOGIT_SETTINGS))

    @property
    def features(self) -> set[Capability]:
        """What it asks for that a backend may lack, and must then refuse."""
        return {_NEEDS[name] for name in self._given(_NEEDS)}

    @property
    def listed(self) -> set[str]:
        """What it asks for, by the rows of the support matrix."""
        return {LISTED[name] for name in self._given(LISTED)}

    def without(self, *names: str) -> Self:
        """A copy with these fields back at their default. Several samples need a temperature."""
        if "temperature" in names:
            names += ("n",)
        return self.but(**{name: _DEFAULTS[name] for name in names})

    def sent(self) -> dict[str, Any]:
        """The fields of a `Call`, before any feature has added to them."""
        prompt = self.text or list(self.prompt)
        return {"prompt": prompt, "messages": self.messages, "params": self.sampling_params()}

    def sampling_params(self) -> dict[str, Any]:
        """Those of vLLM's `SamplingParams` that the server takes in the same form."""
        params = {name: getattr(self, name) for name in fields_with(Trait.ALWAYS)}
        params |= self._given((*SETTINGS, *fields_with(Trait.PARAMETER)))
        return {name: list(v) if isinstance(v, tuple) else v for name, v in params.items()}

    def _given(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: v for name in names if (v := getattr(self, name)) != _DEFAULTS[name]}


_DEFAULTS = {name: declared.default for name, declared in Request.model_fields.items()}
_NOTES = [(name, note) for name, field in Request.model_fields.items() for note in field.metadata]
_RULES = [(name, note) for name, note in _NOTES if isinstance(note, Rule)]
_NEEDS = {name: note for name, note in _NOTES if isinstance(note, Capability)}


@functools.cache
def fields_with(*traits: Trait) -> tuple[str, ...]:
    """Those of `Request` that have any of these."""
    return tuple({name: None for name, note in _NOTES if note in traits})


LOGIT_SETTINGS = fields_with(Trait.LOGITS)
SETTINGS = fields_with(Trait.LOGITS, Trait.SETTING)
LISTED = {name: str(_NEEDS.get(name, name)) for name in (*_NEEDS, *SETTINGS)} | {
    name: note.name for name, note in _NOTES if isinstance(note, Listed)
}
"""By field, its row in the support matrix."""


def _go_together(requests: tuple[Request, ...]) -> tuple[Request, ...]:
    if (count := sum(request.n for request in requests)) > MOST_REQUESTS:
        raise ValueError(f"there are {count:,} samples, and at most {MOST_REQUESTS:,} may be")
    if len({request.beam_search for request in requests}) > 1:
        raise ValueError("beam search steps the engine itself, so it shares no scenario")
    if len({request.measure for request in requests}) > 1:
        raise ValueError("all requests of a scenario have the same `measure`")
    return requests


Requests = Annotated[
    tuple[Request, ...], Field(max_length=MOST_REQUESTS), AfterValidator(_go_together)
]


class Scenario(Record):
    """A scenario file. The optional fields say where `replay` runs it unless told otherwise."""

    format: int = FORMAT
    requests: Annotated[Requests, Field(min_length=1)]
    """Each has the fields of `Request`."""
    note: str = ""
    model: str | None = None
    backend: str | None = None
    mode: Mode | None = None
    dtype: Dtype | None = None
    engine: EngineOptions = EngineOptions()
    """The options of `vllm_engine`, but for `switches` and `each`."""
    tensor_parallel: PositiveInt = 1
    """It asks for such an engine."""
    server: bool = False
    """The same."""
    fails_with: str = ""
    """The kind of finding that it was saved for. `replay --bisect` tells others from it."""


def one_after_another(scenarios: Iterable[Sequence[Request]]) -> list[Request]:
    """One scenario that runs each of these in turn."""
    joined: list[Request] = []
    for scenario in scenarios:
        first = 1 + max((request.phase for request in joined), default=-1)
        phases = sorted({request.phase for request in scenario})
        joined += [request.but(phase=first + phases.index(request.phase)) for request in scenario]
    return joined
