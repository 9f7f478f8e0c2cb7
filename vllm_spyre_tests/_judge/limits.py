"""From what an engine is held to, and from its measured noise, to numbers."""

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
