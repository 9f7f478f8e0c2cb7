"""The rule of vLLM's own model tests, applied to a recorded case.

It compares plain greedy requests until the engine first parts from Hugging Face. There, each side's
token must be in the other's top 5. Up to that point both have the same history, so the one
forward pass has all that the rule needs. A crash or a hang fails under any rule.
"""

from vllm_spyre_tests._judge.transcript import Judge
from vllm_spyre_tests._records.recordings import Recording


def catches(recording: Recording, judge: Judge) -> bool:
    for transcript in recording.transcripts:
        if transcript.crash:
            return True
        for output in transcript.outputs:
            request = transcript.requests[output.request]
            if request.changes_logits or request.logprobs != 5 or not output.logprobs:
                continue
            expected = judge.expected(request, output).tokens
            for token, reported, right in zip(
                output.tokens, output.logprobs, expected, strict=False
            ):
                if token != right.top(1)[0]:
                    if token not in right.top(5) or right.top(1)[0] not in reported:
                        return True
                    break
    return False
