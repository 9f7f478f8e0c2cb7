"""The engine compiles nothing after warm-up. On a card, compiling stalls a server for minutes."""

from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Evidence, Result


@check(codes=["compilation"], area="compiler")
def compilation(evidence: Evidence) -> Result | None:
    result = Result(tokens=sum(len(answer.output.tokens) for answer in evidence.answers))
    for cause in evidence.transcript.compilations:
        result.fail(None, "compilation", f"the engine compiled after warm-up: {cause}", words=cause)
    return result if result.findings else None
