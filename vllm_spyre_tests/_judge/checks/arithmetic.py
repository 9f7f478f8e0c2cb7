"""The logprobs that the engine reports are the model's, both token by token and on average."""

import statistics

from vllm_spyre_tests._judge import errors
from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Answer, Evidence, Result, TokenStep
from vllm_spyre_tests._judge.limits import SINGLE_LOGPROB_FACTOR, TOKEN_FACTOR, mean_limit
from vllm_spyre_tests._records.expected import TOP
from vllm_spyre_tests._records.verdicts import Limits

_WHAT_AN_ERROR_IS = (
    ". A token's error is the root mean square of the errors of its top logprobs, scaled to the "
    "rounding noise of a typical token"
)


@check(codes=["logprob.value", "logprob.mean"], area="model arithmetic", noisy=True)
def arithmetic(evidence: Evidence) -> Result | None:
    limits, result = evidence.limits, Result(of_prompts=evidence.of_prompts)
    # An error is a difference from the reference, which is Hugging Face's model. `relative` limits,
    # as in 16 bits, are multiples of the engine's measured rounding noise, and apply to `spread`:
    # the root mean square error of a token's top logprobs. A step is one token of an answer.
    measure = errors.spread if limits.relative else errors.largest
    all_errors: list[float] = []
    for answer in evidence.answers:
        steps = [step for step in answer.steps if step.reported]
        measured = [measure(answer, step) for step in steps]
        all_errors += measured
        code = "logprob.value"
        wrong = _wrong_token(answer, steps, measured, limits, result)
        if not wrong and limits.relative:
            code = "logprob.mean"
            wrong = _wrong_tail(answer, steps, measured, limits, result)
        if wrong:
            step, text = wrong
            text += evidence.explain(answer, step, step.expected.top(1)[0])
            worst = max(errors.largest(answer, other) for other in steps)
            result.fail(answer.output, code, text, step.position, error=worst)
    if not all_errors:
        return None
    result.tokens = len(all_errors)
    mean, limit = statistics.fmean(all_errors), mean_limit(limits, len(all_errors))
    if not result.findings and result.over(None, mean, limit):
        text = f"the mean logprob error of {len(all_errors)} tokens is {mean:.3g}, over {limit:.3g}"
        text = f"in the prompts' logprobs, {text}" if evidence.of_prompts else text
        result.fail(None, "logprob.mean", text + _WHAT_AN_ERROR_IS if limits.relative else text)
    return result


def _wrong_token(
    answer: Answer, steps: list[TokenStep], measured: list[float], limits: Limits, result: Result
) -> tuple[TokenStep, str] | None:
    """Return the first token that is wrong by itself, with a message.

    `noise_factor` is how much noisier a token is than a typical one. With `by_length`, as in
    float32, it grows along the context. `result.over` says whether an error breaks its limit.
    """
    for step, error in zip(steps, measured, strict=True):
        limit = (limits.logprob or 0.0) * (step.noise_factor if limits.by_length else 1)
        if limits.relative and result.over(answer.output, error, limit):
            return step, _describe_spread(answer, step, error, limit)
        if limits.relative:
            # The root mean square is within its limit, but a single logprob may still be far off.
            error = errors.largest(answer, step)
            limit *= SINGLE_LOGPROB_FACTOR * step.noise_factor
        if result.over(answer.output, error, limit):
            # Under a grammar `largest` is half of the difference that the message shows.
            error, limit = (2 * error, 2 * limit) if answer.request.constraint else (error, limit)
            return step, f"{_describe_worst(answer, step)} (error {error:.3g}, limit {limit:.3g})"
        if limits.probability:
            error = errors.in_probability(answer, step)
            if not error <= limits.probability:
                return step, f"a probability is off by {error:.3g}, over {limits.probability:g}"
        if not result.of_prompts and (text := _over_the_vendors_limit(answer, step, limits)):
            return step, text
    return None


def _over_the_vendors_limit(answer: Answer, step: TokenStep, limits: Limits) -> str | None:
    """Return a message if a greedy token breaks the vendor's limit on probability.

    Among many thousands of tokens, rounding to the number format alone takes a few past that
    limit, so a token is excused if such rounding explains its error.
    """
    request, bound = answer.request, limits.greedy_probability
    if not bound or request.changes_logits or request.temperature:
        return None
    format_noise = limits.noise / limits.noise_ratio if limits.noise and limits.noise_ratio else 0.0
    gap = abs(errors.differences(answer, step).get(step.token, 0.0))
    error = errors.in_probability(answer, step, only=step.token)
    if error > bound and gap > TOKEN_FACTOR * format_noise * step.noise_factor:
        return f"its probability is off by {error:.3g}, over the vendor's {bound:g}"
    return None


def _wrong_tail(
    answer: Answer, steps: list[TokenStep], measured: list[float], limits: Limits, result: Result
) -> tuple[TokenStep, str] | None:
    """Return the token from which the mean error to the end is furthest over its limit, if any.

    A wrong key or position stays in the KV cache, so it affects every later token.
    """
    total, worst = 0.0, (0.0, 0, 0.0, 0.0)  # mean over limit, token count, mean, limit
    for count, error in enumerate(reversed(measured), start=1):
        total += error
        limit = mean_limit(limits, count) or 0.0
        worst = max(worst, (total / count / limit, count, total / count, limit))
    _, count, mean, limit = worst
    if count and result.over(answer.output, mean, limit):
        text = f"from here on, the mean error of {count} tokens is {mean:.3g}, over {limit:.3g}"
        return steps[-count], text + _WHAT_AN_ERROR_IS
    return None


def _describe_spread(answer: Answer, step: TokenStep, error: float, limit: float) -> str:
    """Say what the error is, since it is not the difference of any two logprobs."""
    count = min(len(errors.differences(answer, step)), TOP)
    return (
        f"the root mean square error of the top {count} logprob(s), scaled to the rounding noise of "
        f"a typical token, is {error:.3g} (limit {limit:.3g}). At worst, "
        f"{_describe_worst(answer, step)}"
    )


def _describe_worst(answer: Answer, step: TokenStep) -> str:
    differences = errors.differences(answer, step)
    token = max(differences, key=lambda token: abs(differences[token]))
    got, right = step.reported[token], step.expected.logprobs[token]
    text = f"the logprob of id {token} is {got:.6f}, and the reference's is {right:.6f}"
    if answer.request.constraint:
        text += f", which beside the other legal tokens is off by {differences[token]:.6f}"
    return text
