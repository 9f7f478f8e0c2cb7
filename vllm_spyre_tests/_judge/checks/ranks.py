"""Each data-parallel rank generates the tokens of the requests that name it."""

from collections import Counter

from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._judge.registry import check


@check(codes=["rank"], area="deployment")
def ranks(evidence: Evidence) -> Result | None:
    transcript, sent = evidence.transcript, Counter[int | None]()
    for answer in evidence.answers:
        sent[answer.request.rank] += len(answer.output.tokens)
    if not sent.keys() - {None} or any(out.aborted is not None for out in transcript.outputs):
        return None
    if not (transcript.counts and (served := transcript.counts.by_rank)):
        return Result(
            reason="the server's metrics do not tell its ranks apart", unreadable="metrics"
        )
    result = Result(tokens=sent.total())
    for rank, count in sorted(served.items()):
        if not sent[rank] <= count <= sent[rank] + sent[None]:
            text = f"rank {rank} generated {count} tokens, and its requests have {sent[rank]}"
            result.fail(None, "rank", text, got=count, expected=sent[rank])
    return result
