"""The logits are not all too large, or too small, by one factor.

A token's slope is that of a line through its top logprobs' errors (the engine's minus Hugging
Face's), plotted against the logprobs. Logits that are 2% too large give a slope of 0.02. Random
rounding errors average out, so over many tokens such a factor shows even if it is far below the
noise of any one token.
"""

import math
import statistics

from vllm_spyre_tests._judge import errors
from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._records.expected import TOP

_MIN_TOKENS, _MIN_LOGPROBS = 16, 5


@check(codes=["logprob.slope"], area="model arithmetic")
def slope(evidence: Evidence) -> Result | None:
    # Biased rounding, as when kernels truncate, explains a slope this far above or below 0.
    # In float32 both limits are None.
    upward, downward = evidence.limits.slope, evidence.limits.downward_slope
    if not (upward and downward):
        return None
    # The slopes are kept by context (all that precedes the token), since a token that is repeated
    # is no new evidence.
    slopes = {}
    for answer in evidence.answers:  # An answer is an output, and has a step for each token.
        request = answer.request
        pictures = tuple(image.model_dump_json() for image in request.images)
        context = hash((request.prompt, request.encoder_prompt, pictures))
        for step in answer.steps:
            differences = errors.differences(answer, step)
            ids = list(differences)[: min(TOP, answer.top_count)]
            # The fit is against the mean of the engine's and Hugging Face's logprob, so that noise
            # in either tilts nothing.
            levels = [step.expected.logprobs[token] + differences[token] / 2 for token in ids]
            # A line through few points, or through points that lie close together, is mostly noise.
            if len(ids) >= _MIN_LOGPROBS and max(levels) - min(levels) > 1:
                fit = statistics.linear_regression(levels, [differences[token] for token in ids])
                slopes[context] = fit.slope
            context = hash((context, step.token))
    if len(slopes) < _MIN_TOKENS:
        return None
    slope = statistics.fmean(slopes.values())
    standard_error = statistics.stdev(slopes.values()) / math.sqrt(len(slopes))
    # The margin is 6 standard errors, rising to 10 at 16 tokens, whose scatter is poorly known.
    standard_errors = 6 + 64 / len(slopes)
    limit = (upward if slope > 0 else downward) + standard_errors * standard_error
    result = Result(tokens=len(slopes))
    if result.over(None, abs(slope), limit):
        text = (
            f"over {len(slopes)} tokens the logits are {abs(slope):.2%} too "
            f"{'large' if slope > 0 else 'small'}, and rounding explains {limit:.2%}"
        )
        result.fail(None, "logprob.slope", text)
    return result
