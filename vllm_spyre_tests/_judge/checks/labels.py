"""The ranks agree with the logprobs, and so do the id and logprob that a server gives each token."""

import bisect

from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Answer, Evidence, Result
from vllm_spyre_tests._records.expected import TOP

_SAME = 1e-6


@check(codes=["output.malformed"], noisy=True)
def labels(evidence: Evidence) -> Result | None:
    result = Result()
    for answer in evidence.answers:
        output = answer.output
        if not (output.logprobs and (output.ranks or output.labelled)):
            continue
        result.tokens += len(output.tokens)
        if len(output.ranks or output.labelled or ()) != len(output.tokens):
            result.fail(output, "output.malformed", "its logprobs and its ids differ in number")
            continue
        for position in range(len(output.tokens)):
            label = _wrong_label(answer, position)
            if text := label or _wrong_rank(answer, position):
                what = "label" if label else "rank"
                result.fail(output, "output.malformed", text, position, words=what)
                break
    return result if result.tokens else None


def _wrong_label(answer: Answer, position: int) -> str | None:
    """Return a message if the id or logprob that a server gave beside the top list is wrong."""
    output = answer.output
    if not (output.labelled and output.logprobs):
        return None
    token, (named, labelled_logprob) = output.tokens[position], output.labelled[position]
    if named != token:
        return f"its id is {token}, and its logprob is that of {named}"
    listed = output.logprobs[position][token]
    if labelled_logprob != listed and not abs(labelled_logprob - listed) <= _SAME:
        return (
            f"its logprob is {labelled_logprob:.6f}, and among the top logprobs it is {listed:.6f}"
        )
    return None


def _wrong_rank(answer: Answer, position: int) -> str | None:
    """Return a message if a rank does not count the likelier tokens. Ties may be in any order."""
    output = answer.output
    if not (output.ranks and output.logprobs):
        return None
    logprobs, ranks = output.logprobs[position], output.ranks[position]
    negated = sorted(-value for value in logprobs.values())  # likeliest first
    last_listed = negated[answer.top_count - 1] if answer.top_count else -float("inf")
    for token, value in logprobs.items():
        min_rank = 1 + bisect.bisect_left(negated, -value)
        max_rank: float = bisect.bisect_right(negated, -value)
        if -value >= last_listed:  # Tokens that are not listed may be ahead of this one.
            min_in_reference, max_rank = _rank_in_reference(answer, position, token)
            min_rank = max(min_rank, min_in_reference)
        if not min_rank <= ranks.get(token, 0) <= max_rank:
            right = min_rank if min_rank == max_rank else f"from {min_rank} to {max_rank}"
            return f"the rank of id {token} is {ranks.get(token)}, and should be {right}"
    return None


def _rank_in_reference(answer: Answer, position: int, token: int) -> tuple[int, float]:
    """Return the lowest and the highest rank that Hugging Face's logprobs allow the token."""
    if not answer.steps or not answer.steps[position].reported or answer.request.constraint:
        return 1, float("inf")
    step = answer.steps[position]
    reported, margin = step.reported[token], step.worst_logprob_bound
    expected = step.expected.logprobs
    if any(abs(value - expected[listed]) > margin for listed, value in step.reported.items()):
        return 1, float("inf")  # Wrong logprobs move ranks. The check `arithmetic` reports them.
    descending = list(expected.values())
    ahead = sum(other - margin > reported for other in descending)
    # Below its `TOP` likeliest ids the reference's table has gaps, so no highest rank is known.
    if descending[min(TOP, len(descending)) - 1] + margin >= reported:
        return 1 + ahead, float("inf")
    return 1 + ahead, max(1, sum(other + margin >= reported for other in descending))
