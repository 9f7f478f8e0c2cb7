"""An output ends where its stops and `max_tokens` say, and gives that reason."""

from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.endings import endings, was_cut_off
from vllm_spyre_tests._judge.evidence import Evidence, Result


@check(codes=["length.long", "length.short", "finish"], area="request handling")
def ending(evidence: Evidence) -> Result | None:
    result = Result()
    for answer in evidence.answers:
        request, output = answer.request, answer.output
        length, reason = len(output.tokens), output.finish_reason
        if not length:
            continue
        result.tokens += length
        possible = endings(answer, evidence.vocabulary.eos)
        # A binding ending is one that the output must not go past.
        missed = [ending for ending in possible if ending.binding and ending.length < length]
        reasons = [ending.reason for ending in possible if ending.length == length]
        # A grammar may stop the output once it is complete, which `grammar` checks. A stop string
        # cannot be looked for without the text that Hugging Face decodes (`expected`).
        may_stop = request.constraint or (request.stop and not answer.expected)
        if may_stop and length >= request.min_tokens:
            reasons.append("stop")

        if missed:
            text = f"it has {length} tokens, and should end after {missed[0].length} ({missed[0].reason})"
            result.fail(output, "length.long", text)
        elif was_cut_off(answer) or reason in reasons:
            continue
        elif any(ending.length == length for ending in possible):
            text = f"the finish reason is {reason!r}, and should be {reasons[0]!r}"
            result.fail(output, "finish", text)
        else:
            text = (
                f"it ends after {length} of {request.max_tokens} tokens, with the reason "
                f"{reason!r}, and nothing stops it there"
            )
            result.fail(output, "length.short", text)
    return result if result.tokens else None
