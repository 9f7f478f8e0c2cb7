"""What the kit sends around a test's own requests: a calibration before, and a probe after.

After each test of a decoder, a plain request goes to each slot that the test could have left
something in. When an engine has finished its tests, one goes to every slot. A wrong answer there
fails the test with the kind `leak`. In 16 bits, wrong logprobs there stay `logprob`, since the
test's own may only have been too quiet. After any failure the next test gets a new engine.
"""

from collections import Counter
from collections.abc import Sequence

from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.expected import TOP
from vllm_spyre_tests._records.images import Image
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import Transcript
from vllm_spyre_tests._session.prompts import Prompts

_REQUESTS, _WITH_IMAGES = 24, 12
_LONGEST = 64
_DECODER_PROMPT = 8
_TOKENS, _LENGTH = 3, 9


def calibration_requests(spec: EngineSpec, prompts: Prompts, images: bool) -> list[Request]:
    """They show the noise of the engine's simplest path: no batch, padding, cache or decode."""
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
        while len(prompts.encode(text, pair)) > spec.longest_prompt() and len(text) > 1:
            text, pair = text[: len(text) // 2], pair and pair[: len(pair) // 2]
        return Request(prompts.encode(text, pair), text=text, text_pair=pair)
    prompt = prompts.of_length(min(spec.setup.shapes.block, spec.longest_prompt(), _LONGEST))
    request = Request(prompt, max_tokens=1, logprobs=TOP)
    if kind == "encoder_decoder":
        given = prompts.of_length(_DECODER_PROMPT)
        return request.but(
            prompt=prompts.decoder_prompt(given), encoder_prompt=prompt, decoder_prompt=given
        )
    return request


def probe_requests(
    spec: EngineSpec, transcripts: Sequence[Transcript], prompts: Prompts, every_slot: bool
) -> list[Request]:
    """Plain requests that go wrong if a test has left something behind.

    A leaked setting shows best on the prompt that it was chosen for, so those go first.
    """
    count = spec.slots if every_slot else min(spec.slots, max(map(_reach, transcripts), default=1))
    used = [r for t in transcripts if t.role == "scenario" for r in t.requests]
    block = spec.setup.shapes.block
    chosen = dict.fromkeys(r.prompt for r in used if r.changes_logits and len(r.prompt) < block)
    every = [*chosen, *(prompts.of_length(_LENGTH) for _ in range(count))]
    return [
        Request(prompt, max_tokens=min(_TOKENS, spec.room(len(prompt))), logprobs=spec.logprobs)
        for prompt in every[:count]
    ]


def _reach(transcript: Transcript) -> int:
    """How many slots may hold something of this scenario's. Engines fill the lowest free slot.

    Plain requests that ran to their end leave the same in every slot, so one stands for all.
    """
    widths: Counter[int] = Counter()
    for request in transcript.requests:
        widths[request.phase] += request.n
    special = (
        r.phase
        for r in transcript.requests
        if r.settings or r.constraint or r.capabilities or r.refused or r.aborted_at is not None
    )
    return max((widths[phase] for phase in special), default=1)
