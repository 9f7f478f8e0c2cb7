"""What a server leaves out of an answer is not made up for."""

import pytest

from tests import honest
from vllm_spyre_tests._vllm import Reply


def entry(token, logprob):
    return {"token": f"token_id:{token}", "logprob": logprob}


def as_chat(output, left_out):
    listed = [[entry(*item) for item in step.items()][left_out:] for step in output.logprobs]
    steps = zip(output.tokens, output.logprobs, listed, strict=True)
    return {"content": [entry(t, step[t]) | {"top_logprobs": top} for t, step, top in steps]}


def as_completion(output, left_out):
    listed = [[*step.items()][left_out:] for step in output.logprobs]
    return {
        "tokens": [f"token_id:{token}" for token in output.tokens],
        "token_logprobs": [s[t] for t, s in zip(output.tokens, output.logprobs, strict=True)],
        "top_logprobs": [{f"token_id:{t}": value for t, value in top} or None for top in listed],
    }


@pytest.mark.parametrize("form", [as_chat, as_completion])
@pytest.mark.parametrize("asked", [1, 5])
@pytest.mark.parametrize(("left_out", "outcome"), [(0, "passed"), (1, "failed")])
def test_a_missing_top_logprob_fails(tiny, form, asked, left_out, outcome):
    right = honest.transcript(tiny, logprobs=asked)
    request, output = right.requests[0], right[0]
    reply = Reply(0, request)
    part = {"index": 0, "text": output.text, "finish_reason": "length"}
    reply.add({"choices": [part | {"logprobs": form(output, left_out)}]})
    parsed = honest.spoiled(right.but(outputs=reply.outputs()), usage=None)
    assert honest.verdict(tiny, parsed).outcome == outcome


def test_no_token_may_follow_the_finish_reason(tiny):
    reply = Reply(0, honest.transcript(tiny).requests[0])
    reply.add({"choices": [{"index": 0, "token_ids": [1], "finish_reason": "stop"}]})
    with pytest.raises(ValueError, match="after the finish reason 'stop'"):
        reply.add({"choices": [{"index": 0, "token_ids": [2], "finish_reason": "length"}]})
