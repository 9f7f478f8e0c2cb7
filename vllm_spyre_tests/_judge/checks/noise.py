"""On its simplest path, the engine is no noisier than its format explains.

Otherwise a fault that is everywhere would set the scale that it is judged on.
"""

from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._judge.limits import most_noise


@check(codes=["logprob.noise", "vector.noise"], area="model arithmetic")
def noise(evidence: Evidence) -> Result | None:
    ratio, most = evidence.limits.noise_ratio, most_noise(evidence.claims)
    if evidence.transcript.role != "calibration" or ratio is None:
        return None
    result = Result(tokens=len(evidence.answers))
    if result.over(None, ratio, most):
        text = (
            f"the engine is too noisy: on single short prompts its error is {ratio:.1f} times the "
            f"noise of {evidence.claims.computes_in}, and the cap is {most:g} times"
        )
        pooled = any(answer.output.vector for answer in evidence.answers)
        result.fail(None, "vector.noise" if pooled else "logprob.noise", text)
    return result
