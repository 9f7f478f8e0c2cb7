"""From what an engine is held to, and from its measured noise, to numbers.

**float32.** The limit is 1e-3 on every logprob. For pooling it is 100 times the reference's
distance from float64. Two right devices may differ in the last bit of a rotary frequency, and that
error grows with the position. So past 1,024 tokens, an output that comes near the limit gets two
more passes of the reference, with those bits moved. Its limit is then three times the drift that
they show, if that is more. For `tiny-long` at 32,768 tokens that is about 6e-3: frequencies that
are off by one bit (an error of 2.3e-3) pass, and those that are off by 4 parts in a million
(3.6e-2) fail.

**16 bits and FP8.** The limits are in units that are measured:

- A token's error is the root mean square of its top 20 logprobs' errors, about their mean.
- The format's noise for that token is the spread of reference passes in which every layer rounds at
  random. A token counts as at least as noisy as the model's median one. An output gets no passes if
  it is well within the limits with every token taken as typical, then 4, and 12 only if it is still
  near a limit. A model under 40 MB gets 64 in place of the 12.
- The engine's scale is its error over the format's noise, and at least 0.7. It comes from 24
  requests, one at a time, of one block and one token each, and is stored with each test. A test
  with images adds 12 requests with one each, and the noisier of the two paths counts.

In those units, one token may be off by 5, or by more with fewer than 20 logprobs, and one logprob
by 15. The mean from any token to the end of its request, and over a scenario, may be 2, and more
for few tokens. A pooled result may be off by 8. The scale itself may be 4. The slope of the logits
may be off by 1 to 4 units in the format's last place, growing with the scale, and twice that
downwards, plus 6 to 10 standard errors.

A trained model gathers its rounding errors in a few logits. That widens the limits on a token and a
logprob by up to 2.5 times, and that on the mean by up to 1.44. Kernels that truncate where torch
rounds shrink the logits: vLLM's for AVX2 do so by 3% on SmolLM2 in bfloat16.

A model with experts gets more passes, in which the routers choose as if their scores' errors were
six times as large. A token counts as at least as noisy as it is in those, and the engine's scale is
a median. This covers routers that choose with `topk`, which PhiMoE's does not.

A backend with limits of its own, as `sendnn` has, is not failed for its scale, and its limits are
the outer bound. Quantised weights other than FP8 on a 16-bit backend, and 16-bit transcripts of
format 1, have no calibration. Without a `tolerance` they get the backend's own limits if it has
any, and otherwise the largest scale.

**Limits that you give.** A `tolerance` with `logprob`, `probability` or `pooling` replaces all of
these. `mean_logprob` alone replaces only the limit on the mean. A limit on `probability` applies to
every reported token, and most of those must be among the reference's top 20.
"""

import math
from collections.abc import Callable

from vllm_spyre_tests._base.terms import FRACTION_BITS, POOLING_KINDS, Kind, Precision
from vllm_spyre_tests._records.expected import Rounding
from vllm_spyre_tests._records.recordings import Claims
from vllm_spyre_tests._records.verdicts import Limits

FLOAT32 = 1e-3
LONG, DRIFT = 1024, 3.0
"""Beyond this length, a float32 limit is at least so many times the drift of the rotary angles."""
_FLOAT32_POOLING_FACTOR, _FLOAT32_EPSILON = 100.0, 2.0**-23

# In 16 bits, limits are multiples of the engine's noise. docs/measurements.md has the headroom.
_TOKEN, _MEAN, _POOLING = 5.0, 2.0, 8.0
LONE_VALUE = 3.0
"""The limit on one logprob, over that on the root mean square of a token's."""
_LEAST_RATIO, _MOST_RATIO = 0.7, 4.0
"""The engine's noise is taken to lie between these multiples of its format's."""
_USUAL_RATIO = 1.2
"""That of an engine which rounds every operation to nearest."""
_EVEN_WORST, _ROUGHEST = 4.0, 2.5
_MOST_SLOPE, _TRUNCATION = 4.0, 2.0
_USERS = "set by the user"


def is_calibrated(claims: Claims, kind: Kind) -> bool:
    """Whether the limits follow from a measurement of the engine."""
    if claims.liveness_only or not claims.own_weights:
        return False
    if claims.quantized and claims.computes_in != "float8":  # the scheme is not emulated
        return False
    return claims.computes_in != "float32" and _given(claims, kind) is None


def most_noise(claims: Claims) -> float | None:
    """A device with limits of its own may be as noisy as it is."""
    return None if claims.backend_probability or claims.backend_pooling else _MOST_RATIO


def limits_for(
    claims: Claims, kind: Kind, typical: Callable[[Precision], Rounding], ratio: float | None
) -> Limits:
    """`ratio` is the engine's noise over its format's, if it was measured."""
    if claims.liveness_only:
        return Limits(origin="liveness only")
    limits = _given(claims, kind)
    if limits:
        return limits
    limits = _derived(claims, kind in POOLING_KINDS, typical, ratio)
    if claims.precision_by_user:
        limits = limits.but(origin=f"{limits.origin}; precision {_USERS}")
    if claims.tolerance.mean_logprob and kind not in POOLING_KINDS:
        return limits.but(mean_logprob=claims.tolerance.mean_logprob, origin=f"mean {_USERS}")
    return limits


def mean_limit(limits: Limits, tokens: int) -> float | None:
    """The limit on the mean of so many tokens. One token may take the whole of the largest error."""
    if limits.mean_logprob is None:
        return None
    spare = max(0.0, (limits.logprob or 0) - limits.mean_logprob)
    return limits.mean_logprob + spare / math.pow(tokens, 0.75)


def _given(claims: Claims, kind: Kind) -> Limits | None:
    """The user's or the job's, which replace all others."""
    given = claims.tolerance
    if kind in POOLING_KINDS:
        return Limits(pooling=given.pooling, origin=_USERS) if given.pooling else None
    numbers = given.but(pooling=None).compact()
    exact = claims.computes_in == "float32" and claims.own_weights
    if claims.job_probability and not exact:
        numbers["probability"] = claims.job_probability
        return Limits(**numbers, origin="set by the job's environment")
    return Limits(**numbers, origin=_USERS) if given.logprob or given.probability else None


def _derived(
    claims: Claims, pooling: bool, typical: Callable[[Precision], Rounding], ratio: float | None
) -> Limits:
    precision, most = claims.computes_in, most_noise(claims)
    outer = Limits(probability=claims.backend_probability, origin="the plugin suite's limit")
    if pooling:
        outer = Limits(outer_pooling=claims.backend_pooling, origin=outer.origin)
    if precision == "float32" and not outer.headline:
        if pooling:
            error = max(typical(precision).spread, _FLOAT32_EPSILON)
            origin = "from the reference's noise in float32"
            return Limits(pooling=_FLOAT32_POOLING_FACTOR * error, origin=origin)
        return Limits(logprob=FLOAT32, by_length=True, origin="float32")
    if ratio is None and outer.headline:
        return outer

    rounding = typical(precision)
    of_format = max(rounding.spread, _FLOAT32_EPSILON)
    scale = _MOST_RATIO if ratio is None else min(max(ratio, _LEAST_RATIO), most or math.inf)
    noise = scale * of_format
    limits = outer.but(relative=True, origin=f"from the noise of {precision}")
    if ratio is not None:
        limits = limits.but(noise=ratio * of_format, noise_ratio=ratio)
    if pooling:
        return limits.but(pooling=_POOLING * noise)

    # Random weights spread rounding errors evenly. Trained ones gather them in a few logits.
    roughness = min(max(rounding.worst / of_format / _EVEN_WORST, 1.0), _ROUGHEST)
    # A kernel that truncates shrinks the logits, and is noisy by the same token.
    last_places = min(max(scale / _USUAL_RATIO, 1.0) ** 2, _MOST_SLOPE)
    slope = last_places * 2.0 ** -FRACTION_BITS[precision]
    return limits.but(
        logprob=_TOKEN * roughness * noise,
        mean_logprob=_MEAN * roughness**0.4 * noise,
        slope=slope,
        downward_slope=_TRUNCATION * slope,
    )
