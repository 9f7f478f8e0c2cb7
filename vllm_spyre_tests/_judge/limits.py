"""From what an engine is held to, and the reference's own noise, to numbers."""

import math
from collections.abc import Callable

from vllm_spyre_tests._data.cases import Criteria
from vllm_spyre_tests._data.expected import Noise
from vllm_spyre_tests._data.terms import POOLING_KINDS, Kind
from vllm_spyre_tests._data.verdicts import Limits

FLOAT32 = 1e-3
# A right engine can be noisier than Hugging Face. vLLM's AVX2 kernels, which truncate where torch
# rounds, reach 5.3 times its largest error on SmolLM2, and in one scenario 5.7 times its mean.
_LARGEST_FACTOR, _MEAN_FACTOR = 10.0, 6.0
_POOLING_FACTOR, _FLOAT32_POOLING_FACTOR = 4.0, 100.0
_FLOAT32_EPSILON = 2.0**-23
_USERS = "set by the user"


def limits_for(criteria: Criteria, kind: Kind, measure: Callable[[str], Noise]) -> Limits:
    """`measure` gives the reference's noise in a dtype. It is called only if that is needed."""
    given, dtype = criteria.tolerance, criteria.dtype
    derived = f"from the reference's noise in {dtype}"
    if kind in POOLING_KINDS:
        if given.pooling:
            return Limits(pooling=given.pooling, origin=_USERS)
        factor = _FLOAT32_POOLING_FACTOR if dtype == "float32" else _POOLING_FACTOR
        return Limits(
            pooling=factor * max(measure(dtype).largest, _FLOAT32_EPSILON), origin=derived
        )

    given = given.but(pooling=None)
    exact = dtype == "float32" and criteria.own_weights
    if criteria.job_probability and not exact:
        origin = "set by the job's environment"
        return Limits(**given.compact() | {"probability": criteria.job_probability}, origin=origin)
    if given.logprob or given.probability:
        return Limits(**given.compact(), origin=_USERS)
    if criteria.backend_probability:
        limits = Limits(probability=criteria.backend_probability, origin="the plugin suite's limit")
    elif dtype == "float32":
        limits = Limits(logprob=FLOAT32, origin="float32")
    else:
        noise = measure(dtype)
        limits = Limits(
            logprob=max(FLOAT32, _LARGEST_FACTOR * noise.largest),
            mean_logprob=max(FLOAT32, _MEAN_FACTOR * noise.mean),
            relative=True,
            origin=derived,
        )
    if given.mean_logprob:
        return limits.but(mean_logprob=given.mean_logprob, origin=f"mean {_USERS}")
    return limits


def mean_limit(limits: Limits, tokens: int) -> float | None:
    """The limit on the mean of so many tokens. One token may take the whole of the largest error."""
    if limits.mean_logprob is None:
        return None
    return limits.mean_logprob + max(0.0, (limits.logprob or 0) - limits.mean_logprob) / math.pow(
        tokens, 0.75
    )
