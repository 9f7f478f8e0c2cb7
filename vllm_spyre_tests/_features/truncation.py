"""`truncate_prompt_tokens`: the model sees only the end of the token ids that are sent."""

from collections.abc import Iterator, Sequence
from typing import Any

from vllm_spyre_tests._features.base import Feature, RandomRequest
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._reference.client import Reference
from vllm_spyre_tests._vllm.hooks import Call, HttpCall, OfflineCall


class Truncation(Feature):
    """The kit sends `cut_off` and then `prompt`. Only `prompt` must reach the model, so a truncated
    request is judged like any other.
    """

    def offline(self, request: Request, call: OfflineCall) -> None:
        if not request.truncate_prompt_tokens:
            return
        from vllm import SamplingParams

        _send_the_whole_prompt(request, call)
        # Unless `preprocessing` is None, `LLM.generate` prepares the prompt. In some versions of
        # vLLM the setting is an argument of that call.
        call.preprocessing = call.preprocessing or {}
        if (name := "truncate_prompt_tokens") not in SamplingParams.__struct_fields__:
            call.preprocessing.setdefault("tokenization_kwargs", {})[name] = call.params.pop(name)

    def http(self, request: Request, call: HttpCall) -> None:
        if request.truncate_prompt_tokens:
            _send_the_whole_prompt(request, call)

    def why_invalid(self, request: Request, spec: EngineSpec, reference: Reference) -> str | None:
        if request.truncate_prompt_tokens and (request.text or request.messages):
            return "in a scenario file, truncate_prompt_tokens goes with ids alone"
        return None

    def random_fields(self, request: RandomRequest) -> dict[str, Any]:
        if not (request.fuzzing and request.random.random() < 0.05):
            return {}
        extra = request.random.choice([1, request.spec.setup.shapes.block])
        cut_off = request.random.choices(request.prompt, k=extra)
        return {"truncate_prompt_tokens": len(request.prompt), "cut_off": cut_off}

    def simplifications(self, request: Request) -> Iterator[dict[str, Any]]:
        if len(request.cut_off) > 1:
            yield {"cut_off": request.cut_off[-1:]}

    def fits_in_a_script(self, spec: EngineSpec, requests: Sequence[Request]) -> bool:
        return not any(request.truncate_prompt_tokens for request in requests)


def _send_the_whole_prompt(request: Request, call: Call) -> None:
    call.params["truncate_prompt_tokens"] = request.truncate_prompt_tokens
    call.prompt = request.text or [*request.cut_off, *request.prompt]
