"""The same seed, on the same logits, draws the same token.

The check applies where the kit cannot reproduce the random numbers that the seed gives.
"""

from collections import defaultdict

from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Answer, Evidence, Result
from vllm_spyre_tests._records.requests import fields_with
from vllm_spyre_tests._records.traits import Trait

_SAME = 2e-5
"""Logprobs that are this close change the outcome of about one draw in 100,000."""
_IGNORED_FIELDS = (*fields_with(Trait.DELIVERY), "seed", "n", "logprobs")
"""Requests may differ in these and still be compared. `DELIVERY` is when and how they are sent."""


@check(codes=["token.seed"], area="sampler")
def seeds(evidence: Evidence) -> Result | None:
    outputs, counts = evidence.transcript.outputs, evidence.transcript.counts
    if (counts and counts.drafted_tokens) or any(output.drafts for output in outputs):
        return None  # How many draws a token takes then depends on its draft.
    twins = defaultdict(list)
    for answer in evidence.answers:
        request, seed = answer.request, answer.request.seed_of(answer.output.sample)
        if (
            request.temperature
            and seed is not None
            and answer.steps
            and not answer.steps[0].expected.seed_noise  # the seed's numbers, if reproduced
        ):
            twins[seed, request.without(*_IGNORED_FIELDS).model_dump_json()].append(answer)
    result = Result()
    for first, *others in twins.values():
        for other in others:
            _compare(first, other, evidence.claims.computes_in == "float32", result)
    return result if result.tokens else None


def _compare(first: Answer, other: Answer, is_float32: bool, result: Result) -> None:
    pairs = zip(first.output.tokens, other.output.tokens, strict=False)
    for position, (token, twin) in enumerate(pairs):
        if is_float32 or _same_logprobs(first, other, position):
            result.tokens += 1
            if token != twin:
                text = (
                    f"it drew {twin}, and request {first.output.request} drew {token} with the "
                    "same seed, settings and history"
                )
                result.fail(other.output, "token.seed", text, position)
        if token != twin:
            return


def _same_logprobs(first: Answer, other: Answer, position: int) -> bool:
    if not (first.output.logprobs and other.output.logprobs):
        return False
    ours, theirs = first.output.logprobs[position], other.output.logprobs[position]
    shared = ours.keys() & theirs.keys()
    return len(shared) > 1 and all(
        abs(ours[t] - theirs[t]) <= _SAME or ours[t] == theirs[t]  # == is for -inf
        for t in shared
    )
