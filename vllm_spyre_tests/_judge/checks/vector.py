"""An embedding or a score matches the one that sentence-transformers computes."""

from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Answer, Evidence, Result
from vllm_spyre_tests._records.expected import distance, vector_differences


@check(codes=["vector.value"], area="model arithmetic", noisy=True)
def vector(evidence: Evidence) -> Result | None:
    limits, result = evidence.limits, Result()
    for answer in evidence.answers:
        if not (answer.expected and answer.expected.vector):
            continue
        result.tokens += len(answer.request.prompt)
        got, right = answer.output.vector or (), answer.expected.vector
        limit = None
        if result.over(answer.output, error(answer), limits.pooling):
            limit = (limits.pooling or 0) * answer.noise_factor
        elif limits.outer_pooling:  # The vendor's limit holds beside the kit's, `pooling`.
            # A score is a vector of one, and above 1 its limit is relative.
            outer = limits.outer_pooling * (max(1, abs(right[0])) if len(right) == 1 else 1)
            limit = outer if distance(got, right) > outer else None
        if limit:
            parts = ", ".join(f"{k} by {v:.3g}" for k, v in vector_differences(got, right).items())
            starts = f"it starts {list(got[:3])}, and the reference {list(right[:3])}"
            result.fail(
                answer.output, "vector.value", f"off in {parts}, limit {limit:.3g}; {starts}"
            )
    return result if result.tokens else None


def error(answer: Answer) -> float:
    """Return the distance from the right result, over how much noisier than usual its input is."""
    assert answer.expected
    gap = distance(answer.output.vector or (), answer.expected.vector or ())
    return gap / answer.noise_factor
