"""The logprobs of a prompt's own tokens. The check of this name judges them."""

from typing import Annotated, Any

from pydantic import NonNegativeInt

from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._features.base import Drawing, Feature, Trait


class PromptLogprobs(Feature):
    """A request may ask for so many at each token of its prompt."""

    prompt_logprobs: Annotated[
        NonNegativeInt | None, Trait.PARAMETER, Capability.PROMPT_LOGPROBS
    ] = None

    @classmethod
    def drawn(cls, drawing: Drawing) -> dict[str, Any]:
        spec, draw = drawing.spec, drawing.random
        if Capability.PROMPT_LOGPROBS in spec.capabilities and draw.random() < 0.1:
            return {"prompt_logprobs": draw.choice([0, spec.logprobs])}
        return {}
