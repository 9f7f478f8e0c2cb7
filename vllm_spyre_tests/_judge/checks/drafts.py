"""A draft is accepted exactly as far as the reference's drafter gets the tokens right.

A broken drafter spoils no token and only costs time, so no other check sees it. This one looks at
the greedy requests of an offline engine.
"""

import math
from collections.abc import Sequence

from vllm_spyre_tests._judge.evidence import Answer, Evidence, Result
from vllm_spyre_tests._judge.registry import check
from vllm_spyre_tests._models.drafters import LENGTH
from vllm_spyre_tests._records.transcripts import Transcript

_FEWEST_CHANCES = 32
"""An engine may cut a draft short at a limit, so only a large share of these says anything."""


@check(codes=["draft.rejected", "draft.accepted", "draft.missing"], area="drafter", noisy=True)
def drafts(evidence: Evidence) -> Result | None:
    result, chances, taken = Result(), 0, 0
    excused = _near_the_limit(evidence.transcript)
    for answer in evidence.answers:
        for start, leads in (answer.expected.leads if answer.expected else {}).items():
            if answer.output.step_of(start) in excused:
                continue
            drafted = leads[: answer.output.drafts.get(start, 0)]
            chances, taken = chances + len(leads), taken + len(drafted)
            _judge(answer, start, drafted, result)
    if chances >= _FEWEST_CHANCES and 2 * taken < chances:
        text = f"the engine drafted {taken} of the {chances} tokens that the reference drafts"
        result.fail(None, "draft.missing", text)
    return result if result.tokens or result.findings else None


def _near_the_limit(transcript: Transcript) -> set[int]:
    """If one request has no room for a draft, vLLM gives the whole batch drafts of zeros."""
    last = (transcript.bounds.context if transcript.bounds else math.inf) - 2 * LENGTH
    return {
        step + later
        for output in transcript.outputs
        for at, step in enumerate(output.token_steps)
        if len(transcript.requests[output.request].prompt) + at >= last
        for later in (0, 1)
    }


def _judge(answer: Answer, start: int, leads: Sequence[float], result: Result) -> None:
    """The last token of a step is the model's own, unless the output ends on it."""
    output = answer.output
    for at, lead in enumerate(leads[: len(output.tokens) - 1 - start], start):
        accepted = output.step_of(at + 1) == output.step_of(at)
        if abs(lead) > 2 * answer.steps[at].lone_bound:
            result.tokens += 1
            where = f"token {at - start + 1} of a draft"
            if accepted and lead < 0:
                text = f"{where} was accepted, and the reference's drafter proposes another"
                result.fail(output, "draft.accepted", text, at)
            elif lead > 0 and not accepted:
                text = f"{where} was rejected, and the reference's drafter proposes the right one"
                result.fail(output, "draft.rejected", text, at)
        if not accepted:
            return
