"""The requests that show how noisy an engine is on its simplest path."""

from vllm_spyre_tests._features.images import Image
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.expected import TOP
from vllm_spyre_tests._records.scenarios import Request
from vllm_spyre_tests._session.prompts import Prompts

_REQUESTS, _WITH_IMAGES = 24, 12
_LONGEST = 64
_DECODER_PROMPT = 8


def requests_for(spec: EngineSpec, prompts: Prompts, images: bool) -> list[Request]:
    """One at a time, one block each, and only the first token: no batch, padding, cache or decode."""
    requests = [_request(spec, prompts, number) for number in range(_REQUESTS)]
    if images:
        requests += [_with_an_image(spec, prompts, number) for number in range(_WITH_IMAGES)]
    return [request.but(phase=number) for number, request in enumerate(requests)]


def _with_an_image(spec: EngineSpec, prompts: Prompts, number: int) -> Request:
    """An encoder has kernels of its own, and may have its own format."""
    images = [Image(seed=number, width=64, height=64)]
    messages = prompts.filled("...<image>", images, spec.setup.shapes.chunk)
    if spec.room(len(prompts.chat(messages, images))) < 1:
        messages = prompts.filled("<image>", images, 1)
    prompt = prompts.chat(messages, images)
    return Request(prompt, messages=messages, images=images, max_tokens=1, logprobs=TOP)


def _request(spec: EngineSpec, prompts: Prompts, number: int) -> Request:
    kind = spec.setup.kind
    if kind in ("embedding", "scoring"):
        words = prompts.corpus.split()[11 * number :]
        text, pair = " ".join(words[:8]), " ".join(words[4:16]) if kind == "scoring" else None
        return Request(prompts.encode(text, pair), text=text, text_pair=pair)
    prompt = prompts.of_length(min(spec.setup.shapes.block, spec.longest_prompt(), _LONGEST))
    request = Request(prompt, max_tokens=1, logprobs=TOP)
    if kind == "encoder_decoder":
        given = prompts.of_length(_DECODER_PROMPT)
        return request.but(
            prompt=prompts.decoder_prompt(given), encoder_prompt=prompt, decoder_prompt=given
        )
    return request
