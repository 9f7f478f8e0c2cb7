"""The scheduler keeps its limits, fills its batches, and runs no ended request and starves none.

The check applies offline. No step exceeds the slots (`max_num_seqs`), the token budget
(`max_num_batched_tokens`) or the volume limit (batch size times sequence length), padding included.
A static batch takes every waiting request that fits, and a free slot is filled within 3 steps if no
limit is near. No request goes without work while two whole batches of later arrivals begin. A scheduler
that pauses requests to keep the volume limit pauses none that would fit, and has them take turns.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.traits import Trait
from vllm_spyre_tests._records.transcripts import Bounds, EngineStep, Transcript

_GRACE_STEPS = 3
"""A scheduler may take this many steps to fill a free slot, or to hear that a request ended."""
_PADDING_BLOCKS = 2
"""`_has_room` allows each sequence this many more blocks for padding."""
_RULES = ("limit", "volume", "padding", "ended", "unfilled", "starved", "paused")


@check(codes=[f"schedule.{rule}" for rule in _RULES], area="scheduler", needs=["scheduler"])
def schedule(evidence: Evidence) -> Result | None:
    transcript, bounds = evidence.transcript, evidence.transcript.bounds
    if not (bounds and any(step.ran for step in transcript.steps)):
        return None
    rules = {
        "schedule.limit": _over_slots_or_budget(transcript, bounds),
        "schedule.volume": _over_the_volume(transcript, bounds, by=min),
        "schedule.padding": _over_the_volume(transcript, bounds, by=max),
        "schedule.ended": _ran_after_ending(transcript, bounds),
        "schedule.unfilled": (_unfilled_shape if bounds.warmup else _unfilled_slot)(
            transcript, bounds
        ),
        "schedule.starved": _starved(transcript, bounds),
        "schedule.paused": _wrongly_paused(transcript, bounds),
    }
    if any(_over_the_volume(transcript, bounds, by=min)):
        del rules["schedule.padding"]
    result = Result(tokens=sum(step.tokens for step in transcript.steps))
    for code, complaints in rules.items():
        if first := next(complaints, None):
            is_about_volume = code in ("schedule.volume", "schedule.padding")
            result.fail(
                None, code, first, error=_worst_excess(transcript, bounds) * is_about_volume
            )
    return result


def _over_slots_or_budget(transcript: Transcript, bounds: Bounds) -> Iterator[str]:
    for step in transcript.steps:
        at = f"step {step.number}"
        if len(step.ran) > bounds.slots:
            yield f"{at} ran {len(step.ran)} sequences, and there are {bounds.slots} slots"
        # vLLM's own scheduler may hear late that a request has ended, and so hold one more.
        elif bounds.pads_by_blocks and (begun := len({*step.ran, *step.paused})) > bounds.slots:
            yield f"in {at}, {begun} requests had begun, and there are {bounds.slots} slots"
        if step.tokens > bounds.tokens:
            yield f"{at} computed {step.tokens} tokens, over the budget of {bounds.tokens}"


def _over_the_volume(
    transcript: Transcript, bounds: Bounds, by: Callable[..., int]
) -> Iterator[str]:
    """Yield a message for each step whose batch size times length is over the volume limit.

    The padded sequences differ in length. `by` is `min` or `max`, and picks the length to use.
    """
    for step in transcript.steps:
        lengths, batch = _padded_lengths(step, bounds), len(step.decoded)
        if bounds.volume and batch * by(lengths) > bounds.volume:
            padding = " with their padding" if max(lengths) > step.longest else ""
            yield (
                f"step {step.number} decoded {batch} sequences of up to {max(lengths)} tokens"
                f"{padding}, over the volume limit of {bounds.volume}"
            )


def _padded_lengths(step: EngineStep, bounds: Bounds) -> list[int]:
    """Return the lengths after whole blocks of padding make all sequences end in the same block."""
    if not (bounds.pads_by_blocks and step.lengths):
        return [step.longest]
    start = (step.longest - 1) // bounds.block * bounds.block
    return [start + (length - 1) % bounds.block + 1 for length in step.lengths]


def _worst_excess(transcript: Transcript, bounds: Bounds) -> float:
    """Return the most tokens by which a sequence exceeds its share of the volume limit."""
    shares = ((s, (bounds.volume or 0) / len(s.decoded)) for s in transcript.steps if s.decoded)
    return max((max(_padded_lengths(step, bounds)) - share for step, share in shares), default=0)


def _ran_after_ending(transcript: Transcript, bounds: Bounds) -> Iterator[str]:
    """Yield a message for each step that ran a request which had ended or been aborted.

    vLLM drops the tokens of such a request, so only the steps show the work.
    """
    ends: dict[int, int] = {}
    for output in transcript.outputs:
        if output.aborted is not None:
            ends[output.request] = output.aborted
        elif output.token_steps:  # An asynchronous scheduler hears of the end a little late.
            end = output.token_steps[-1] + 1 + _GRACE_STEPS
            ends[output.request] = max(end, ends.get(output.request, 0))
    for step in transcript.steps:
        for index in step.ran:
            if step.number >= ends.get(index, math.inf):
                yield f"step {step.number} ran request {index}, which had ended or been aborted"


def _ready(transcript: Transcript, indices: Sequence[int]) -> list[int]:
    """Leave out the requests that may wait for something else, as for a grammar to compile."""
    return [index for index in indices if not transcript.requests[index].given(Trait.MAY_WAIT)]


def _unfilled_shape(transcript: Transcript, bounds: Bounds) -> Iterator[str]:
    """Yield a message for each request left out of a static batch that had a shape for it."""
    pools = any(output.vector for output in transcript.outputs)
    for step in (step for step in transcript.steps if step.prefilled):
        for index in _ready(transcript, step.waiting):
            batch = [transcript.requests[member] for member in (*step.prefilled, index)]
            for shape in bounds.warmup:
                if all(_fits(request, len(batch), shape, pools) for request in batch):
                    yield f"step {step.number} left out request {index}, which fits the shape {shape}"


def _fits(request: Request, batch: int, shape: tuple[int, int, int], pools: bool) -> bool:
    needs = len(request.prompt), 1 if pools else request.max_tokens, batch
    return all(need <= size for need, size in zip(needs, shape, strict=True))


def _unfilled_slot(transcript: Transcript, bounds: Bounds) -> Iterator[str]:
    by_room = itertools.groupby(transcript.steps, lambda step: _has_room(step, transcript, bounds))
    for steps in (list(group) for has_room, group in by_room if has_room):
        if len(steps) > _GRACE_STEPS:
            first = steps[0]
            yield (
                f"request {first.waiting[0]} waited through steps {first.number} to "
                f"{steps[-1].number}, with {len(first.decoded)} of {bounds.slots} slots in use "
                "and room to spare"
            )


def _has_room(step: EngineStep, transcript: Transcript, bounds: Bounds) -> bool:
    """Return whether this decode step surely had room for a request that was waiting.

    There must be room even if every sequence were padded to the longest, and then generated the
    largest `max_tokens`. `bounds.pool` is the number of KV cache blocks.
    """
    if step.prefilled or step.paused or not (step.decoded and step.waiting):
        return False
    requests = [transcript.requests[index] for index in (*step.decoded, *step.waiting)]
    if any(request.given(Trait.MAY_WAIT) or request.n > 1 for request in requests):
        return False
    longest = max(step.longest, *(len(request.prompt) for request in requests))
    blocks = math.ceil((longest + max(r.max_tokens for r in requests)) / bounds.block)
    blocks, batch = blocks + _PADDING_BLOCKS, len(step.decoded) + 1
    return (
        batch <= bounds.slots
        and blocks * bounds.block <= bounds.context
        and longest <= bounds.tokens
        and batch * blocks < (bounds.pool or math.inf)
        and batch * blocks * bounds.block <= (bounds.volume or math.inf)
    )


def _wrongly_paused(transcript: Transcript, bounds: Bounds) -> Iterator[str]:
    if not (bounds.pads_by_blocks and bounds.volume) or any(r.n > 1 for r in transcript.requests):
        return
    for step in (step for step in transcript.steps if step.lengths):
        for index in transcript.paused_decodes(step):
            answered = sum(number < step.number for number in transcript[index].token_steps)
            lengths = (*step.lengths, len(transcript.requests[index].prompt) + answered)
            with_it = step.but(lengths=lengths, longest=max(lengths))
            if len(lengths) * max(_padded_lengths(with_it, bounds)) <= bounds.volume:
                yield f"step {step.number} paused request {index}, which fits the volume limit"
    for index in range(len(transcript.requests)):
        if (longest := max(transcript.pauses(index), default=0)) >= bounds.slots:
            yield f"request {index} was paused for {longest} decode steps, and the others had turns"


def _starved(transcript: Transcript, bounds: Bounds) -> Iterator[str]:
    """Yield a message if a request got no work while two whole batches of later arrivals began."""
    begun: set[int] = set()
    overtaken = dict.fromkeys(range(len(transcript.requests)), 0)
    arrived = {output.request: output.arrived or 0 for output in transcript.outputs}
    for step in transcript.steps:
        new = set(step.ran) - begun
        begun |= new
        overtaken |= dict.fromkeys(step.ran, 0)
        for index in _ready(transcript, step.waiting + step.paused):
            overtaken[index] += sum(arrived[other] > arrived[index] for other in new)
            if overtaken[index] > 2 * bounds.slots:
                yield (
                    f"request {index} starves: by step {step.number}, {overtaken[index]} requests "
                    "that arrived later had begun while it got no work"
                )
