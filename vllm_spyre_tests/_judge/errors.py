"""Measures of how far one token's reported logprobs are from the reference's.

The reference is Hugging Face's model. An answer is one output, and a step is one of its tokens.
"""

import math
import statistics

from vllm_spyre_tests._judge.evidence import MASKED, Answer, TokenStep
from vllm_spyre_tests._records.expected import TOP
from vllm_spyre_tests._records.verdicts import Limits


def differences(answer: Answer, step: TokenStep) -> dict[int, float]:
    """Return the engine's logprob minus the reference's for each id, its likeliest id first.

    A grammar's mask raises all legal logprobs by an amount that only the engine knows. So under a
    grammar the masked ids are left out, and the others are measured from the likeliest.
    """
    right = step.expected.logprobs
    by_logprob = sorted(step.reported, key=lambda token: -step.reported[token])
    errors = {t: max(step.reported[t], MASKED) - max(right[t], MASKED) for t in by_logprob}
    if not (answer.request.constraint and by_logprob):
        return errors
    return {t: errors[t] - errors[by_logprob[0]] for t in by_logprob if step.reported[t] > MASKED}


def largest(answer: Answer, step: TokenStep) -> float:
    """Return the largest absolute error among the token's reported logprobs."""
    error = max(map(abs, differences(answer, step).values()), default=0.0)
    # Under a grammar, each error is a difference of two errors, so it counts half.
    return error / 2 if answer.request.constraint else error


def in_probability(answer: Answer, step: TokenStep, only: int | None = None) -> float:
    """Return the largest error in probability of any reported token, or that of the id `only`."""
    right = step.expected.logprobs
    errors = {t: error for t, error in differences(answer, step).items() if only in (None, t)}
    gaps = (abs(math.exp(min(right[t] + errors[t], 1)) - math.exp(right[t])) for t in errors)
    return max(gaps, default=0.0)


def spread(answer: Answer, step: TokenStep) -> float:
    """Return the root mean square error of the top logprobs, scaled to a typical token's noise.

    A fault moves many logits at once, so this shows it better than the largest error does. Errors
    are taken about their mean, since all share the error of the softmax's normaliser. Weighted by
    probability they must cancel, and what is left of that sum counts too.
    """
    errors = dict(list(differences(answer, step).items())[:TOP])
    if not all(map(math.isfinite, errors.values())):
        return math.inf
    if not errors:
        return 0.0
    mean = statistics.fmean(errors.values())
    variance = sum((error - mean) ** 2 for error in errors.values()) / max(len(errors) - 1, 1)
    weights = [math.exp(max(step.expected.logprobs[token], -500)) for token in errors]
    offset = 0.0 if answer.request.constraint else statistics.fmean(errors.values(), weights)
    return math.sqrt(variance + offset**2) / step.noise_factor / scatter(len(errors))


def scatter(count: int) -> float:
    """Return the empirical factor by which a mean over fewer than `TOP` logprobs varies more."""
    return (1 + math.pow(min(count, TOP), -0.75)) / (1 + math.pow(TOP, -0.75))


def headline(answer: Answer, step: TokenStep, limits: Limits) -> float:
    """Return the token's error by the measure that reports show beside the limit.

    In 16 bits the limits are `relative` to the engine's measured noise, which is a root mean
    square, so the error is one too. In float32 the limit is on the largest error.
    """
    if limits.on_probability:
        return in_probability(answer, step)
    return spread(answer, step) if limits.relative else largest(answer, step) / step.noise_factor
