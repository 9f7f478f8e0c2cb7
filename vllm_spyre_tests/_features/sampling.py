"""vLLM's sampling settings, each with the name and the meaning that it has in `SamplingParams`."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, model_validator

from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._features.base import (
    MOST_REQUESTS,
    Drawing,
    EngineSpec,
    Feature,
    Rule,
    Tokens,
    Trait,
)


@dataclass(frozen=True)
class Fuzzed:
    """A value that the fuzzer now and then gives a setting."""

    value: Any


_Logits = Annotated[float, Trait.LOGITS, Trait.ALWAYS]
_Penalty = Annotated[float, Trait.LOGITS, Rule("must be from -2 to 2", lambda p: abs(p) <= 2)]


class Sampling(Feature):
    """A field here is sent, stored, validated and shrunk. `_judge/` models what it does."""

    temperature: Annotated[
        _Logits, Rule("must be 0, or at least 0.01", lambda t: t == 0 or t >= 0.01)
    ] = 0.0
    top_k: Annotated[NonNegativeInt, Trait.LOGITS, Trait.ALWAYS] = 0
    top_p: Annotated[_Logits, Rule("must be above 0 and at most 1", lambda p: 0 < p <= 1)] = 1.0
    min_p: Annotated[_Logits, Rule("must be from 0 to 1", lambda p: 0 <= p <= 1)] = 0.0
    seed: Annotated[int | None, Trait.SETTING, Capability.SEEDS] = None
    repetition_penalty: Annotated[_Logits, Rule("must be above 0", lambda p: p > 0)] = 1.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: Annotated[
        dict[NonNegativeInt, float],
        Trait.LOGITS,
        Trait.IDS,
        Rule(
            "must be from -100 to 100", lambda biases: all(abs(b) <= 100 for b in biases.values())
        ),
    ] = {}
    min_tokens: Annotated[NonNegativeInt, Trait.LOGITS] = 0
    stop: Annotated[tuple[str, ...], Trait.SETTING, Rule("must not be empty strings", all)] = ()
    include_stop_str_in_output: Annotated[bool, Trait.SETTING, Fuzzed(True)] = False
    stop_token_ids: Annotated[Tokens, Trait.SETTING, Trait.IDS] = ()
    allowed_token_ids: Annotated[Tokens, Trait.LOGITS, Trait.IDS] = ()
    bad_words: Annotated[
        tuple[str, ...],
        Trait.LOGITS,
        Rule("must not be empty strings", lambda words: all(map(str.strip, words))),
    ] = ()
    n: Annotated[int, Field(gt=0, le=MOST_REQUESTS), Trait.SETTING] = 1

    @model_validator(mode="after")
    def _settings_fit_together(self) -> Self:
        if self.min_tokens > self.max_tokens and not self.refused:
            raise ValueError("min_tokens must not exceed max_tokens")
        drawn = self.temperature > 0 or getattr(self, "beam_search", False)
        if self.n > 1 and not (drawn or self.refused):
            raise ValueError("n above 1 needs a temperature")
        return self

    def seed_of(self, sample: int) -> int | None:
        """What seeds this sample's draws. To vLLM, -1 means no seed."""
        return None if self.seed is None or self.seed == -1 else self.seed + sample

    def smaller(self) -> Iterator[dict[str, Any]]:
        """Each half of a setting that is a list or a table."""
        for name in sorted(Sampling.model_fields.keys() - Feature.model_fields.keys()):
            if isinstance(value := getattr(self, name), tuple | dict) and len(value) > 1:
                items = list(value.items() if isinstance(value, dict) else value)
                for half in (items[: len(items) // 2], items[len(items) // 2 :]):
                    yield {name: type(value)(half)}

    @classmethod
    def drawn(cls, drawing: Drawing) -> dict[str, Any]:
        """The settings that are drawn in groups, to meet in one batch, are in `_fuzz/workloads.py`."""
        return {
            name: note.value
            for name, declared in cls.model_fields.items()
            for note in declared.metadata
            if isinstance(note, Fuzzed) and drawing.fuzzing and drawing.random.random() < 0.2
        }

    @classmethod
    def refused_by(cls, spec: EngineSpec) -> Collection[str]:
        return () if Capability.SEEDS in spec.capabilities else ("seed",)
