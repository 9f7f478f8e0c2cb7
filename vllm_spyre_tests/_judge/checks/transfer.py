"""What one engine has prefilled, the other loads. It would be right without, only slower."""

from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._judge.registry import check


@check(codes=["transfer"], area="deployment", needs=["connector"])
def transfer(evidence: Evidence) -> Result | None:
    """A connector may move only whole blocks and miss at an edge, so one load in a scenario is enough."""
    transcript = evidence.transcript
    block = transcript.bounds.block if transcript.bounds else 0
    due = [
        answer.output
        for answer in evidence.answers
        if (request := answer.request).prefilled == len(request.prompt) > block + 1
        and not (request.damaged or request.refused)
    ]
    if not due:
        return None
    if transcript.loaded is None:
        return Result(
            reason="the kit finds no connector in the engine's scheduler", unreadable="connector"
        )
    result = Result(tokens=sum(len(output.tokens) for output in due))
    if not any(transcript.loaded.get(output.request) or output.cached_tokens for output in due):
        result.fail(due[0], "transfer", "another engine had prefilled it, and nothing was loaded")
    return result
