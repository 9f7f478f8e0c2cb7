"""`truncate_prompt_tokens`: the model sees only the last so many of the ids that are sent."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import PositiveInt, model_validator

from vllm_spyre_tests._features.base import (
    Call,
    Drawing,
    EngineSpec,
    Feature,
    HttpCall,
    Listed,
    OfflineCall,
    Reference,
    Tokens,
    Trait,
)


class Truncation(Feature):
    """A longer `prompt` is split, so that it stays what the model must see, and is judged as usual."""

    truncate_prompt_tokens: Annotated[PositiveInt | None, Trait.DELIVERY, Listed("truncation")] = (
        None
    )
    """The engine must keep only so many ids from the end. The others move from `prompt` to `cut_off`."""
    cut_off: Annotated[Tokens, Trait.DELIVERY, Trait.IDS] = ()
    """The ids that are sent before `prompt`, and that the engine must drop."""

    @model_validator(mode="after")
    def _split_the_prompt(self) -> Self:
        keep = self.truncate_prompt_tokens
        sent = (*self.cut_off, *self.prompt) if keep else self.prompt
        edge = max(len(sent) - keep, 0) if keep else 0
        if edge and (self.text or self.messages):
            raise ValueError(
                "versions of vLLM differ in which special tokens of a text they keep, so `prompt` "
                "must be the ids that truncate_prompt_tokens leaves"
            )
        if edge or self.cut_off:
            vars(self).update(prompt=sent[edge:], cut_off=sent[:edge])
            self.model_fields_set.add("cut_off")
        return self

    def offline(self, call: OfflineCall) -> None:
        if not self.truncate_prompt_tokens:
            return
        from vllm import SamplingParams

        self._add_to(call)
        call.preprocessing = call.preprocessing or {}
        if (name := "truncate_prompt_tokens") not in SamplingParams.__struct_fields__:
            call.preprocessing.setdefault("tokenization_kwargs", {})[name] = call.params.pop(name)

    def http(self, call: HttpCall) -> None:
        if self.truncate_prompt_tokens:
            self._add_to(call)

    def _add_to(self, call: Call) -> None:
        call.params["truncate_prompt_tokens"] = self.truncate_prompt_tokens
        call.prompt = self.text or [*self.cut_off, *self.prompt]

    def problem(self, spec: EngineSpec, reference: Reference) -> str | None:
        if self.truncate_prompt_tokens and (self.text or self.messages):
            return "in a scenario file, truncate_prompt_tokens goes with ids alone"
        return None

    def smaller(self) -> Iterator[dict[str, Any]]:
        if len(self.cut_off) > 1:
            yield {"cut_off": self.cut_off[-1:]}

    @classmethod
    def drawn(cls, drawing: Drawing) -> dict[str, Any]:
        if not (drawing.fuzzing and drawing.random.random() < 0.05):
            return {}
        extra = drawing.random.choice([1, drawing.spec.setup.shapes.block])
        cut_off = drawing.random.choices(drawing.prompt, k=extra)
        return {"truncate_prompt_tokens": len(drawing.prompt), "cut_off": cut_off}
