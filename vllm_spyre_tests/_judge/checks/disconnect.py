"""A server stops working on a request once its client has hung up."""

from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Evidence, Result

_IN_FLIGHT = 8
"""So many tokens may come before the server has heard of it."""


@check(codes=["output.disconnect"], area="request handling")
def disconnect(evidence: Evidence) -> Result | None:
    result, applies = Result(), False
    for answer in evidence.answers:
        if answer.output.abandoned is None:
            continue
        applies = True
        left, done = answer.output.abandoned
        if left > _IN_FLIGHT and done >= 0:
            result.tokens += left
            if done >= left:
                text = f"its client hung up, and the server still generated the other {done} tokens"
                result.fail(answer.output, "output.disconnect", text)
    return result if applies else None
