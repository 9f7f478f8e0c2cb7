"""From what an engine is held to, and from its measured noise, to numbers."""

import math
from collections.abc import Callable

from vllm_spyre_tests._data.cases import Criteria
from vllm_spyre_tests._data.expected import Rounding
from vllm_spyre_tests._data.terms import FRACTION_BITS, POOLING_KINDS, Kind, Precision
from vllm_spyre_tests._data.verdicts import Limits

FLOAT32 = 1e-3
_FLOAT32_POOLING_FACTOR, _FLOAT32_EPSILON = 100.0, 2.0**-23

# In 16 bits, limits are multiples of the engine's noise. docs/measurements.md has the headroom.
_TOKEN, _MEAN, _POOLING = 5.0, 2.0, 8.0
LONE_VALUE = 3.0
"""The limit on one logprob, over that on the root mean square of a token's."""
_LEAST_RATIO, _MOST_RATIO = 0.7, 4.0
"""The engine's noise is taken to lie between these multiples of its format's."""
_USUAL_RATIO = 1.2
"""That of an engine which rounds every operation to nearest."""
_EVEN_BURST, _ROUGHEST = 4.0, 2.5
_MOST_SLOPE, _TRUNCATION = 4.0, 2.0
_USERS = "set by the user"


def is_calibrated(criteria: Criteria, kind: Kind) -> bool:
    """Whether the limits follow from a measurement of the engine."""
    if criteria.liveness_only or not criteria.own_weights:
        return False
    if criteria.quantized and criteria.computes_in != "float8":  # the scheme is not emulated
        return False
    return criteria.computes_in != "float32" and _given(criteria, kind) is None


def most_noise(criteria: Criteria) -> float | None:
    """A device with limits of its own may be as noisy as it is."""
    return None if criteria.backend_probability or criteria.backend_pooling else _MOST_RATIO


def limits_for(
    criteria: Criteria, kind: Kind, typical: Callable[[Precision], Rounding], ratio: float | None
) -> Limits:
    """`ratio` is the engine's noise over its format's, if it was measured."""
    if criteria.liveness_only:
        return Limits(origin="liveness only")
    limits = _given(criteria, kind)
    if limits:
        return limits
    limits = _derived(criteria, kind in POOLING_KINDS, typical, ratio)
    if criteria.precision_by_user:
        limits = limits.but(origin=f"{limits.origin}; precision {_USERS}")
    if criteria.tolerance.mean_logprob and kind not in POOLING_KINDS:
        return limits.but(mean_logprob=criteria.tolerance.mean_logprob, origin=f"mean {_USERS}")
    return limits


def mean_limit(limits: Limits, tokens: int) -> float | None:
    """The limit on the mean of so many tokens. One token may take the whole of the largest error."""
    if limits.mean_logprob is None:
        return None
    spare = max(0.0, (limits.logprob or 0) - limits.mean_logprob)
    return limits.mean_logprob + spare / math.pow(tokens, 0.75)


def _given(criteria: Criteria, kind: Kind) -> Limits | None:
    """The user's or the job's, which replace all others."""
    given = criteria.tolerance
    if kind in POOLING_KINDS:
        return Limits(pooling=given.pooling, origin=_USERS) if given.pooling else None
    numbers = given.but(pooling=None).compact()
    exact = criteria.computes_in == "float32" and criteria.own_weights
    if criteria.job_probability and not exact:
        numbers["probability"] = criteria.job_probability
        return Limits(**numbers, origin="set by the job's environment")
    return Limits(**numbers, origin=_USERS) if given.logprob or given.probability else None


def _derived(
    criteria: Criteria, pooling: bool, typical: Callable[[Precision], Rounding], ratio: float | None
) -> Limits:
    precision, most = criteria.computes_in, most_noise(criteria)
    outer = Limits(probability=criteria.backend_probability, origin="the plugin suite's limit")
    if pooling:
        outer = Limits(outer_pooling=criteria.backend_pooling, origin=outer.origin)
    if precision == "float32" and not outer.headline:
        if pooling:
            error = max(typical(precision).spread, _FLOAT32_EPSILON)
            origin = "from the reference's noise in float32"
            return Limits(pooling=_FLOAT32_POOLING_FACTOR * error, origin=origin)
        return Limits(logprob=FLOAT32, origin="float32")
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
    roughness = min(max(rounding.burst / of_format / _EVEN_BURST, 1.0), _ROUGHEST)
    # A kernel that truncates shrinks the logits, and is noisy by the same token.
    last_places = min(max(scale / _USUAL_RATIO, 1.0) ** 2, _MOST_SLOPE)
    slope = last_places * 2.0 ** -FRACTION_BITS[precision]
    return limits.but(
        logprob=_TOKEN * roughness * noise,
        mean_logprob=_MEAN * roughness**0.4 * noise,
        slope=slope,
        downward_slope=_TRUNCATION * slope,
    )
