"""An embedding or a score matches the one that sentence-transformers computes."""

from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Answer, Evidence, Result
from vllm_spyre_tests._records.expected import distance, vector_differences
from vllm_spyre_tests._records.verdicts import Limits

_WHAT_THE_ERRORS_ARE = (
    ". Both errors are over all {} numbers: the distance between the two unit vectors, and the "
    "relative difference of the norms"
)


@check(codes=["vector.value"], area="model arithmetic", noisy=True)
def vector(evidence: Evidence) -> Result | None:
    limits, result = evidence.limits, Result()
    for answer in evidence.answers:
        if not (answer.expected and answer.expected.vector):
            continue
        result.tokens += len(answer.request.prompt)
        got, right = answer.output.vector or (), answer.expected.vector
        is_over = result.over(answer.output, error(answer), limits.pooling)
        if (limit := limit_on(answer, limits)) and (is_over or distance(got, right) > limit):
            parts = ", ".join(f"{k} by {v:.3g}" for k, v in vector_differences(got, right).items())
            text = (
                f"off in {parts}, limit {limit:.3g}; "
                f"it starts {list(got[:3])}, and the reference {list(right[:3])}"
            )
            if limits.relative and len(got) == len(right) > 1:
                text += _WHAT_THE_ERRORS_ARE.format(len(right))
            result.fail(answer.output, "vector.value", text)
    return result if result.tokens else None


def limit_on(answer: Answer, limits: Limits) -> float | None:
    """Return the limit on this result's distance: the kit's, or the vendor's if that is lower."""
    right = (answer.expected.vector if answer.expected else None) or ()
    # A score is a vector of one, and above 1 the vendor's limit on it is relative.
    size = max(1, abs(right[0])) if len(right) == 1 else 1
    both = (limits.pooling or 0) * answer.noise_factor, (limits.outer_pooling or 0) * size
    return min(filter(None, both), default=None)


def error(answer: Answer) -> float:
    """Return the distance from the right result, over how much noisier than usual its input is."""
    assert answer.expected
    gap = distance(answer.output.vector or (), answer.expected.vector or ())
    return gap / answer.noise_factor
