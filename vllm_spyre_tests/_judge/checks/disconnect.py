"""A server stops working on a request once its client has hung up."""

from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Evidence, Result

_GRACE_TOKENS = 8
"""This many tokens may be generated before the server has heard that the client hung up."""


@check(codes=["output.disconnect"], area="request handling")
def disconnect(evidence: Evidence) -> Result | None:
    result, applies = Result(), False
    for answer in evidence.answers:
        if answer.output.abandoned is None:
            continue
        applies = True
        # At the hang-up `left` tokens were still to come, and the server then generated `done`.
        left, done = answer.output.abandoned
        if left > _GRACE_TOKENS and done >= 0:
            result.tokens += left
            if done >= left:
                text = f"its client hung up, and the server still generated the other {done} tokens"
                result.fail(answer.output, "output.disconnect", text)
    return result if applies else None
