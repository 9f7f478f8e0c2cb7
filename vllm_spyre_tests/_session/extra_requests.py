"""A fault can outlast its request, as when a slot in the batch keeps an old sampling setting.

So after each test of a decoder, the kit sends a *probe*: one plain request for each of the
`max_num_seqs` slots that the test could have used. After an engine's last test, it probes every
slot. A wrong answer fails that test with the code `leak`. In 16 bits, wrong logprobs in a probe are
reported as `logprob` instead, since the test's own requests may have had the same fault too faintly
to show it. After any failure, the next test gets a new engine.
"""

# Before a test's own requests, this module sends the calibration, which measures the engine's noise
# (its rounding error).

from collections import Counter
from collections.abc import Sequence

from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.expected import TOP
from vllm_spyre_tests._records.images import Image
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import Transcript
from vllm_spyre_tests._session.prompts import Prompts

_CALIBRATION_REQUESTS, _CALIBRATION_IMAGE_REQUESTS = 24, 12
_MAX_CALIBRATION_PROMPT = 64
_DECODER_PROMPT_LENGTH = 8
_PROBE_MAX_TOKENS, _PROBE_PROMPT_LENGTH = 3, 9


def calibration_requests(spec: EngineSpec, prompts: Prompts, images: bool) -> list[Request]:
    """Return requests that show the noise of a lone prefill, with no padding or cache hit.

    Each has its own phase, so it starts after the one before it has ended.
    """
    requests = [_text_request(spec, prompts, number) for number in range(_CALIBRATION_REQUESTS)]
    if images:
        requests += [
            _image_request(spec, prompts, number) for number in range(_CALIBRATION_IMAGE_REQUESTS)
        ]
    return [request.but(phase=number) for number, request in enumerate(requests)]


def _image_request(spec: EngineSpec, prompts: Prompts, number: int) -> Request:
    """Calibrate the image encoder too, which has its own kernels and may have its own format."""
    images = [Image(seed=number, width=64, height=64)]
    messages = prompts.filled("...<image>", images, spec.setup.shapes.chunk)
    if spec.room(len(prompts.chat(messages, images))) < 1:
        messages = prompts.filled("<image>", images, 1)
    prompt = prompts.chat(messages, images)
    return Request(prompt, messages=messages, images=images, max_tokens=1, logprobs=TOP)


def _text_request(spec: EngineSpec, prompts: Prompts, number: int) -> Request:
    kind = spec.setup.kind
    if kind in ("embedding", "scoring"):
        words = prompts.corpus.split()[11 * number :]  # a new start for each
        text, pair = " ".join(words[:8]), " ".join(words[4:16]) if kind == "scoring" else None
        while len(prompts.encode(text, pair)) > spec.longest_prompt() and len(text) > 1:
            text, pair = text[: len(text) // 2], pair and pair[: len(pair) // 2]
        return Request(prompts.encode(text, pair), text=text, text_pair=pair)
    prompt = prompts.of_length(
        min(spec.setup.shapes.block, spec.longest_prompt(), _MAX_CALIBRATION_PROMPT)
    )
    request = Request(prompt, max_tokens=1, logprobs=TOP)
    if kind == "encoder_decoder":
        given = prompts.of_length(_DECODER_PROMPT_LENGTH)
        return request.but(
            prompt=prompts.decoder_prompt(given), encoder_prompt=prompt, decoder_prompt=given
        )
    return request


def probe_requests(
    spec: EngineSpec, transcripts: Sequence[Transcript], prompts: Prompts, every_slot: bool
) -> list[Request]:
    """Return plain requests that go wrong if a test has left something behind.

    A leaked sampling setting shows best on the prompt that the test sent with it. So the test's
    prompts go first, if they are shorter than a block and had a setting that changes the logits.
    """
    count = (
        spec.slots
        if every_slot
        else min(spec.slots, max(map(_slots_to_probe, transcripts), default=1))
    )
    used = [r for t in transcripts if t.role == "scenario" for r in t.requests]
    block = spec.setup.shapes.block
    chosen = dict.fromkeys(r.prompt for r in used if r.changes_logits and len(r.prompt) < block)
    candidates = [*chosen, *(prompts.of_length(_PROBE_PROMPT_LENGTH) for _ in range(count))]
    return [
        Request(
            prompt,
            max_tokens=min(_PROBE_MAX_TOKENS, spec.room(len(prompt))),
            logprobs=spec.logprobs,
        )
        for prompt in candidates[:count]
    ]


def _slots_to_probe(transcript: Transcript) -> int:
    """Return how many slots may hold state from these requests. Engines fill the lowest free slot.

    A request is special if it has sampling settings or a constraint, needs a capability such as
    LoRA, or is refused or aborted. All others leave the same state, so one slot is enough for them.
    """
    samples_by_phase: Counter[int] = Counter()
    for request in transcript.requests:
        samples_by_phase[request.phase] += request.n
    special_phases = (
        r.phase
        for r in transcript.requests
        if r.settings or r.constraint or r.capabilities or r.refused or r.aborted_at is not None
    )
    return max((samples_by_phase[phase] for phase in special_phases), default=1)
