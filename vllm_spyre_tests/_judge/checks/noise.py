"""On single short prompts, the engine is no noisier than its number format explains.

Noise is the error of the logprobs or pooled results on those prompts, which are called the
calibration. The other checks' limits grow with the noise, so without a cap on it, a fault in every
token would widen the limits that it is judged by.
"""

from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._judge.limits import noise_cap


@check(codes=["logprob.noise", "vector.noise"], area="model arithmetic")
def noise(evidence: Evidence) -> Result | None:
    ratio, cap = evidence.limits.noise_ratio, noise_cap(evidence.claims)
    if evidence.transcript.role != "calibration" or ratio is None:
        return None
    result = Result(tokens=len(evidence.answers))
    if result.over(None, ratio, cap):
        text = (
            f"the engine is too noisy: on single short prompts its error is {ratio:.1f} times the "
            f"noise of {evidence.claims.computes_in}, and the cap is {cap:g} times"
        )
        pooled = any(answer.output.vector for answer in evidence.answers)
        result.fail(None, "vector.noise" if pooled else "logprob.noise", text)
    return result
