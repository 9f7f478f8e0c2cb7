"""Plain requests after a test, which go wrong if it has left something behind."""

from collections import Counter
from collections.abc import Sequence

from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.scenarios import Request
from vllm_spyre_tests._records.transcripts import Transcript
from vllm_spyre_tests._session.prompts import Prompts

_TOKENS, _LENGTH = 3, 9


def requests_for(
    spec: EngineSpec, transcripts: Sequence[Transcript], prompts: Prompts, every_slot: bool
) -> list[Request]:
    """A leaked setting shows best on the prompt that it was chosen for, so those go first."""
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
        if r.settings or r.constraint or r.features or r.refused or r.aborted_at is not None
    )
    return max((widths[phase] for phase in special), default=1)
