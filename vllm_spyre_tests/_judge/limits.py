"""The limits say how far an engine may be from the reference, which is Hugging Face's model. They
follow from the engine's number format and its measured noise, unless you [give your
own](configuration.md#change-the-tolerance).

**In float32**, every logprob must be within 1e-3. An embedding or a score may be off by 100 times
the reference's own distance from float64.

Past 1,024 tokens the limit on a logprob can grow. Two right devices may differ in the last bit of a
rotary frequency, and that error grows with the position. The kit measures how far such a bit moves
the logprobs, and allows three times that. For `tiny-long` at 32,768 tokens, the limit is about
6e-3.

**In 16 bits, FP8 and int8**, the kit first measures two things:

- The *format's noise* for a token is how far its logprobs move when the reference rounds at random
  in every layer. No token counts as less noisy than the model's median one.
- The *engine's scale* is how many times noisier than that the engine is, and at least 0.7. It comes
  from the calibration: 24 short requests that are sent one at a time, and 12 more for a test with
  images. An engine whose scale is above 4 fails, unless `tolerance.noise` allows it.

The limits below are in units of the format's noise times the engine's scale. A token's error is the
root mean square of the errors of its top 20 logprobs, about their mean.

| What is limited | Units |
|---|---|
| One token's error | 5, and more with fewer than 20 logprobs |
| One logprob's error | 15 |
| The mean error of an answer's last tokens, or of all requests | 2, and more for few tokens |
| An embedding or a score | 8 |

For example, if the format's noise is 0.01 and the engine's scale is 1.2, a token may be off by 0.06
and the mean by 0.024.

A trained model gathers its rounding errors in a few logits, so its limits are up to 2.5 times
wider, or 1.44 for the mean. A model with experts gets wider limits where rounding could change a
router's choice. That covers routers which use `topk`, and so not PhiMoE's. A quantised model in any
other scheme has no calibration, and gets the largest scale.

The limit on the [slope](#slope) of the logits is a few units in the number format's last place. A
vendor's own limits, such as [those of `sendnn`](backends.md#sendnn), hold in addition. If the kit's
limits come out so wide that they would hide a mean error of 1, logits that are 25% off, or an
embedding that is off by 0.5, no test counts as passed, and the run exits with 5.
"""

# The slope of the logits may be 1 to 4 units in the format's last place, growing with the
# scale, plus 6 to 10 standard errors. Twice as many units are allowed downwards, since kernels that
# truncate shrink the logits. FP8 counts as 5 fraction bits here.

# In float32, only an output that comes near the limit gets the two reference passes with changed
# rotary bits. On `tiny-long` at 32,768 tokens, frequencies that are off by one bit give an error of
# 2.3e-3 and pass, and those that are off by 4 parts in a million give 3.6e-2 and fail.
# In 16 bits, an output that is well within the limits with every token taken as typical gets no
# passes with random rounding. Any other gets 4, and then 12 if it is still near a limit, or 64 for
# a model under 40 MB. Each request of the calibration has a prompt of one KV cache block and an
# answer of one token, and the noisier of text and images counts. The calibration is stored with
# each test. 16-bit runs in version 1 of the stored files have none, and get the largest scale.
# vLLM's truncating kernels for AVX2 shrink SmolLM2's logits by 3% in bfloat16.
# A model with experts gets more passes, in which the routers choose as if their scores' errors were
# six times as large. A token counts as at least as noisy as it is in those. The engine's scale is
# then the median of the calibration requests' ratios, where it is otherwise the ratio of their
# sums.
# A vendor's limit on probability applies to the token that a greedy request picks, unless the
# format alone explains its error. A user's applies to every reported token, and most of those must
# be among the reference's top 20.

import math
from collections.abc import Callable

from vllm_spyre_tests._base.terms import FRACTION_BITS, POOLING_KINDS, Kind, Precision
from vllm_spyre_tests._records.expected import Rounding
from vllm_spyre_tests._records.recordings import Claims
from vllm_spyre_tests._records.verdicts import Limits

FLOAT32 = 1e-3
"""The limit on every logprob in float32."""
DRIFT_FROM_LENGTH, DRIFT_FACTOR = 1024, 3.0
"""Past this length, a float32 limit is at least this factor times the rotary angles' drift."""
_FLOAT32_POOLING_FACTOR, _FLOAT32_EPSILON = 100.0, 2.0**-23

# In 16 bits, limits are multiples of the engine's noise. docs/measurements.md has the headroom.
TOKEN_FACTOR, _MEAN_FACTOR, _POOLING_FACTOR = 5.0, 2.0, 8.0
SINGLE_LOGPROB_FACTOR = 3.0
"""The limit on a single logprob, as a multiple of the limit on a token's root mean square."""
_MIN_NOISE_RATIO, _MAX_NOISE_RATIO = 0.7, 4.0
"""The engine's scale, or noise ratio, is taken to lie between these numbers."""
_USUAL_NOISE_RATIO = 1.2
"""The noise ratio of an engine that rounds every operation to nearest."""
_WORST_IF_EVEN, _MAX_ROUGHNESS = 4.0, 2.5
"""Roughness is a model's worst rounding error over its typical one, divided by the first number. It
lies between 1 and the second number, and multiplies the limit on a token.
"""
_MAX_SLOPE_ULPS, _TRUNCATION_FACTOR = 4.0, 2.0
_BITS_OF_FP8_SUMS = 6
"""FP8 has 3 fraction bits, but it rounds only a product's inputs, and those errors largely cancel in
the sum. Its effect on the slope is therefore taken as that of a format with this many bits.
`limits_for` doubles that, which gives the 5 bits named above.
"""
_GROSS_MEAN, _GROSS_SLOPE, _GROSS_DISTANCE = 1.0, 0.25, 0.5
"""A derived limit that reaches one of these would hide a gross fault."""
_SET_BY_USER = "set by the user"


def is_calibrated(claims: Claims, kind: Kind) -> bool:
    """Return whether the limits follow from a measurement of the engine's noise."""
    if claims.liveness_only or not claims.own_weights:
        return False
    if claims.quantized and claims.computes_in not in ("float8", "int8"):
        return False  # The scheme is not emulated.
    return claims.computes_in != "float32" and _explicit_limits(claims, kind) is None


def noise_cap(claims: Claims) -> float:
    """Return the cap on the engine's noise, as a multiple of its format's."""
    return claims.tolerance.noise or claims.backend_noise or _MAX_NOISE_RATIO


def hides_a_gross_fault(limits: Limits, kind: Kind) -> bool:
    """Return whether limits that the kit derived are so wide that a pass would say nothing."""
    if kind == "embedding":
        return limits.relative and (limits.pooling or 0) >= _GROSS_DISTANCE
    wide = (limits.mean_logprob or 0) >= _GROSS_MEAN or (limits.downward_slope or 0) >= _GROSS_SLOPE
    return limits.relative and wide


def limits_for(
    claims: Claims, kind: Kind, typical: Callable[[Precision], Rounding], ratio: float | None
) -> Limits:
    """Return the limits for an engine with these claims and this kind of model.

    `typical` gives the reference's rounding error, as the median over the tokens of sample texts.
    `ratio` is the engine's noise over its format's, if it was measured.
    """
    if claims.liveness_only:
        return Limits(origin="liveness only")
    limits = _explicit_limits(claims, kind)
    if limits:
        return limits
    limits = _derived_limits(claims, kind in POOLING_KINDS, typical, ratio)
    if claims.tolerance.noise and limits.relative:
        limits = limits.but(origin=f"{limits.origin}; cap on noise {_SET_BY_USER}")
    if claims.precision_by_user:
        limits = limits.but(origin=f"{limits.origin}; precision {_SET_BY_USER}")
    if claims.tolerance.mean_logprob and kind not in POOLING_KINDS:
        return limits.but(mean_logprob=claims.tolerance.mean_logprob, origin=f"mean {_SET_BY_USER}")
    return limits


def mean_limit(limits: Limits, tokens: int) -> float | None:
    """Return the limit on the mean error of this many tokens.

    For one token it is `limits.logprob`, and it falls towards `limits.mean_logprob` as the number
    of tokens to the power -0.75.
    """
    if limits.mean_logprob is None:
        return None
    spare = max(0.0, (limits.logprob or 0) - limits.mean_logprob)
    return limits.mean_logprob + spare / math.pow(tokens, 0.75)


def ulp_error(precision: Precision, noise_ratio: float, max_ulps: float) -> float:
    """Return the relative error of 1 to `max_ulps` units in the format's last place (ULPs).

    A kernel that truncates shrinks its results, and is noisier too, so the count is the square
    of `noise_ratio` over the usual ratio.
    """
    bits = _BITS_OF_FP8_SUMS if precision == "float8" else FRACTION_BITS[precision]
    return min(max(noise_ratio / _USUAL_NOISE_RATIO, 1.0) ** 2, max_ulps) * 2.0**-bits


def _explicit_limits(claims: Claims, kind: Kind) -> Limits | None:
    """Return the limits that the user or an environment variable has set, which replace all others.

    The variable's limit, `job_probability`, does so only if the engine runs other weights than the
    reference, which is when `own_weights` is false.
    """
    given = claims.tolerance
    if kind in POOLING_KINDS:
        return Limits(pooling=given.pooling, origin=_SET_BY_USER) if given.pooling else None
    numbers = given.but(pooling=None, noise=None).compact()
    if claims.job_probability and not claims.own_weights:
        numbers["probability"] = claims.job_probability
        return Limits(**numbers, origin="set by the job's environment")
    return Limits(**numbers, origin=_SET_BY_USER) if given.logprob or given.probability else None


def _derived_limits(
    claims: Claims, pooling: bool, typical: Callable[[Precision], Rounding], ratio: float | None
) -> Limits:
    """Return the limits that follow from the precision and the noise, with the vendor's added."""
    precision, cap = claims.computes_in, noise_cap(claims)
    vendor = Limits(outer_pooling=claims.backend_pooling)
    if not pooling:
        vendor = Limits(greedy_probability=claims.job_probability or claims.backend_probability)
    if precision == "float32":
        if pooling:
            error = max(typical(precision).spread, _FLOAT32_EPSILON)
            origin = "from the reference's noise in float32"
            return vendor.but(pooling=_FLOAT32_POOLING_FACTOR * error, origin=origin)
        return Limits(logprob=FLOAT32, by_length=True, origin="float32")

    rounding = typical(precision)
    format_noise = max(rounding.spread, _FLOAT32_EPSILON)
    scale = cap if ratio is None else min(max(ratio, _MIN_NOISE_RATIO), cap)
    noise = scale * format_noise
    limits = vendor.but(relative=True, origin=f"from the noise of {precision}")
    if ratio is not None:
        limits = limits.but(noise=ratio * format_noise, noise_ratio=ratio)
    if pooling:
        return limits.but(pooling=_POOLING_FACTOR * noise)

    # Random weights spread rounding errors evenly. Trained ones gather them in a few logits.
    roughness = min(max(rounding.worst / format_noise / _WORST_IF_EVEN, 1.0), _MAX_ROUGHNESS)
    slope = ulp_error(precision, scale, _MAX_SLOPE_ULPS)
    if precision == "float8":  # A request's tokens share one coarse KV cache, so they err alike.
        slope *= 2
    return limits.but(
        logprob=TOKEN_FACTOR * roughness * noise,
        mean_logprob=_MEAN_FACTOR * roughness**0.4 * noise,
        slope=slope,
        downward_slope=_TRUNCATION_FACTOR * slope,
    )
