"""Beam search, in which vLLM asks the engine for one token at a time. The check `beams` judges it."""

from typing import Annotated, Any, Self

from pydantic import model_validator

from vllm_spyre_tests._features.base import Feature, HttpCall, Listed

_GO_WITH_IT = {"prompt", "max_tokens", "logprobs", "phase", "n", "beam_search"}


class BeamSearch(Feature):
    """As over HTTP, `n` is the number of beams, and each comes back as a sample."""

    beam_search: Annotated[bool, Listed("beam_search")] = False
    """Search with `n` beams, which come back as its samples. It takes no other setting, and shares
    a scenario only with its like.
    """

    @model_validator(mode="after")
    def _has_only_a_width(self) -> Self:
        if self.beam_search:
            if others := sorted(self.compact().keys() - _GO_WITH_IT):
                raise ValueError(f"beam_search does not go with {others[0]}")
            vars(self).update(logprobs=2 * vars(self)["n"])  # vLLM asks for so many
            self.model_fields_set.add("logprobs")
        return self

    def http(self, call: HttpCall) -> None:
        if self.beam_search:
            call.params["use_beam_search"] = True


def search(llm: Any, requests: list[Any]) -> list[list[dict[str, Any]]]:
    """Offline, for requests of one width and length: the fields of each one's outputs."""
    from vllm.sampling_params import BeamSearchParams

    first = requests[0]
    params = BeamSearchParams(beam_width=first.n, max_tokens=first.max_tokens, ignore_eos=True)
    results = llm.beam_search([{"prompt_token_ids": list(r.prompt)} for r in requests], params)
    return [
        [_fields(beam, len(request.prompt)) for beam in result.sequences]
        for request, result in zip(requests, results, strict=True)
    ]


def _fields(beam: Any, length: int) -> dict[str, Any]:
    return {
        "prompt": beam.tokens[:length],
        "tokens": beam.tokens[length:],
        "logprobs": [{t: entry.logprob for t, entry in step.items()} for step in beam.logprobs],
        "finish_reason": beam.finish_reason or "length",
    }
