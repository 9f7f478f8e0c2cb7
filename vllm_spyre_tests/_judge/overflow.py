"""Say that a failure is an overflow of float16, with the evidence and what to do about it.

The evidence is from the reference, which is Hugging Face's model in float32.
"""

import math

from vllm_spyre_tests._records.expected import Query
from vllm_spyre_tests._records.locations import FLOAT16_MAX, Overflow
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import Output

_ADVICE = "Keep that value in float32, or run this model in bfloat16 or float32"


def describe_overflow(overflow: Overflow) -> str:
    """Describe an overflow that the engine's own hidden states have confirmed."""
    if overflow.in_a_norm:
        seen = "The engine's norm gives what dividing by inf gives"
        advice = "Convert the norm's input to float32 before it is squared"
    else:
        seen, advice = "The engine gives NaN, inf or the largest float16 there", _ADVICE
    return f"this is an overflow of float16: {_evidence(overflow)}. {seen}. {advice}"


def describe_likely_overflow(overflow: Overflow) -> str:
    """Describe an overflow that only the reference shows, beside a result that is not finite."""
    return f"this is likely an overflow of float16: {_evidence(overflow)}. {_ADVICE}"


def _evidence(overflow: Overflow) -> str:
    where = "" if overflow.position is None else f" at position {overflow.position}"
    return (
        f"in the reference, {overflow.what} reaches {overflow.size:,.0f}{where}, and float16 ends "
        f"at {FLOAT16_MAX:,.0f}"
    )


def up_to_the_first_nan(request: Request, output: Output) -> Query | None:
    """Return what the model had read when it first gave NaN or inf, or None if it never did."""
    if output.vector:
        return None if all(map(math.isfinite, output.vector)) else Query(request=request)
    if any(math.isnan(value) for step in output.prompt_logprobs or () for value in step.values()):
        return Query(request=request, tokens=output.tokens[:1])
    for position, step in enumerate(output.logprobs or ()):
        if any(map(math.isnan, step.values())):
            return Query(request=request, tokens=output.tokens[: position + 1])
    return None
