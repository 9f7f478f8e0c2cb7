"""How far one token's reported logprobs are from the reference's, by each measure."""

import math
import statistics

from vllm_spyre_tests._judge.evidence import MASKED, Answer, TokenStep
from vllm_spyre_tests._records.expected import TOP
from vllm_spyre_tests._records.verdicts import Limits


def differences(answer: Answer, step: TokenStep) -> dict[int, float]:
    """The engine's less the reference's, the engine's likeliest first.

    A grammar's mask raises all legal logprobs by an amount that only the engine knows. So under
    one the masked ids are left out, and the others are measured from the likeliest.
    """
    right = step.expected.logprobs
    order = sorted(step.reported, key=lambda token: -step.reported[token])
    errors = {t: max(step.reported[t], MASKED) - max(right[t], MASKED) for t in order}
    if not (answer.request.constraint and order):
        return errors
    return {t: errors[t] - errors[order[0]] for t in order if step.reported[t] > MASKED}


def largest(answer: Answer, step: TokenStep) -> float:
    error = max(map(abs, differences(answer, step).values()), default=0.0)
    return error / 2 if answer.request.constraint else error  # a difference of two errors


def in_probability(answer: Answer, step: TokenStep, only: int | None = None) -> float:
    """The largest error in the probability of any reported token, or of `only` that one."""
    right = step.expected.logprobs
    errors = {t: error for t, error in differences(answer, step).items() if only in (None, t)}
    gaps = (abs(math.exp(min(right[t] + errors[t], 1)) - math.exp(right[t])) for t in errors)
    return max(gaps, default=0.0)


def spread(answer: Answer, step: TokenStep) -> float:
    """The root mean square over the top logprobs, as it would be on a typical token.

    A fault moves many logits at once, so this shows it better than the largest error does. Errors
    are taken about their mean, since all share that of the normaliser. Weighted by probability
    they must cancel, and what is left of that sum counts too.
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
    luck: float = (1 + len(errors) ** -0.75) / (1 + TOP**-0.75)  # fewer logprobs scatter more
    return math.sqrt(variance + offset**2) / step.noise_factor / luck


def headline(answer: Answer, step: TokenStep, limits: Limits) -> float:
    """By the measure that `Limits.headline` applies to."""
    if limits.on_probability:
        return in_probability(answer, step)
    return spread(answer, step) if limits.relative else largest(answer, step) / step.noise_factor
