"""However its requests ended, the idle engine has all of their KV cache blocks back."""

from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Evidence, Result


@check(codes=["blocks"], area="scheduler", needs=["scheduler", "pool"])
def blocks(evidence: Evidence) -> Result | None:
    transcript = evidence.transcript
    kept = transcript.blocks_kept  # blocks in use after the requests, less those before
    tokens = sum(step.tokens for step in transcript.steps)
    if kept is None or not tokens:
        return None
    result = Result(tokens=tokens)
    if kept > 0:
        aborted = sorted({out.request for out in transcript.outputs if out.aborted is not None})
        text = f"every request has ended, and {kept} of their blocks are still in use"
        text += f" (requests {aborted} were aborted)" if aborted else ""
        result.fail(None, "blocks", text)
    return result
