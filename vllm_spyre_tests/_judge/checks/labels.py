"""What comes with the logprobs agrees with them: their ranks, and a server's own columns."""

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
            text = _wrong_label(answer, position) or _wrong_rank(answer, position)
            if text:
                result.fail(output, "output.malformed", text, position)
                break
    return result if result.tokens else None


def _wrong_label(answer: Answer, position: int) -> str | None:
    output = answer.output
    if not (output.labelled and output.logprobs):
        return None
    token, (named, own) = output.tokens[position], output.labelled[position]
    if named != token:
        return f"its id is {token}, and its logprob is that of {named}"
    listed = output.logprobs[position][token]
    if own != listed and not abs(own - listed) <= _SAME:
        return f"its logprob is {own:.6f}, and among the top logprobs it is {listed:.6f}"
    return None


def _wrong_rank(answer: Answer, position: int) -> str | None:
    """A rank counts the likelier tokens. Among equals any place will do."""
    output = answer.output
    if not (output.ranks and output.logprobs):
        return None
    logprobs, ranks = output.logprobs[position], output.ranks[position]
    levels = sorted(-value for value in logprobs.values())
    last_listed = levels[answer.top_count - 1] if answer.top_count else -float("inf")
    for token, value in logprobs.items():
        least = 1 + bisect.bisect_left(levels, -value)
        most: float = bisect.bisect_right(levels, -value)
        if -value >= last_listed:  # tokens that are not listed may be ahead of it
            fewest, most = _rank_in_reference(answer, position, token)
            least = max(least, fewest)
        if not least <= ranks.get(token, 0) <= most:
            right = least if least == most else f"from {least} to {most}"
            return f"the rank of id {token} is {ranks.get(token)}, and should be {right}"
    return None


def _rank_in_reference(answer: Answer, position: int, token: int) -> tuple[int, float]:
    if not answer.steps or not answer.steps[position].reported or answer.request.constraint:
        return 1, float("inf")
    step = answer.steps[position]
    own, margin = step.reported[token], step.lone_bound
    right = step.expected.logprobs
    if any(abs(value - right[listed]) > margin for listed, value in step.reported.items()):
        return 1, float("inf")  # a wrong logprob moves every rank, and is for `arithmetic` to tell
    levels = list(right.values())
    surely = sum(level - margin > own for level in levels)
    if levels[min(TOP, len(levels)) - 1] + margin >= own:  # beyond the top, not all are listed
        return 1 + surely, float("inf")
    return 1 + surely, max(1, sum(level + margin >= own for level in levels))
