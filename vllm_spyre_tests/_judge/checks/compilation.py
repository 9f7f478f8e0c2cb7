"""After warm-up the engine compiles nothing. On a card that stalls a server for minutes."""

from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._judge.registry import check
from vllm_spyre_tests._records.findings import Finding


@check(codes=["compilation"])
def compilation(evidence: Evidence) -> Result | None:
    causes = evidence.transcript.compilations
    if not causes:
        return None
    findings = [
        Finding(
            code="compilation", message=f"the engine compiled after warm-up: {cause}", words=cause
        )
        for cause in causes
    ]
    return Result(tokens=sum(len(a.output.tokens) for a in evidence.answers), findings=findings)
