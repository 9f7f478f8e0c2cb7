"""The kit has its own model of vLLM's sampler, written from vLLM's documentation. With it, the
check `pick` knows which tokens a request's settings allow at each step.

A model's `generation_config.json` plays no part, and the kit starts servers with
`--generation-config vllm` to match.
"""

# This model uses the logprobs that the engine itself reported, so coarse arithmetic does not blur
# it. For the other tokens it uses Hugging Face's logprobs, give or take the limit on their error. A
# token is right if some logprobs within those ranges would have given it. The ranges are wide in 16
# bits, so there the suite asks for up to 300 logprobs, or 20 over HTTP.

# Every cut-off (`top_k`, `top_p`, `min_p`) yields two sets: tokens that are surely kept, and tokens
# that possibly are. If an engine changes logprobs before it reports them, as vLLM's V0 does, the
# kit uses them only without sampling settings. 300 logprobs are all of a tiny model's.

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from vllm_spyre_tests._judge.evidence import MASKED, Answer, Evidence, TokenStep
from vllm_spyre_tests._records.expected import TAIL_WIDTH
from vllm_spyre_tests._records.requests import Request

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
_EXACT = 1e-4
"""What float32 leaves uncertain in a reported logprob."""
_SUM_ERROR = 1e-5
"""What float32 leaves uncertain in a running sum of probabilities."""
_MAX_SHARP_SLACK = 0.2
"""A draw is sharp if log(highest total mass / lowest total mass) is below this."""
_choices_cache: weakref.WeakKeyDictionary[Answer, list["Choice"]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, kw_only=True)
class Draw:
    """The place of a drawn token on [0, 1], where all tokens are laid out likeliest first."""

    before: float
    mass: float
    after: float
    slack: float
    """The log of the factor by which the token's true probability may exceed `mass`."""
    sharp: bool
    """True if the distribution is known closely enough to show more than a gross fault."""


@dataclass(frozen=True, kw_only=True)
class Choice:
    """The sampler's view of one step."""

    pick: int
    """The token that the settings pick, or the likeliest one if no seed predicts the draw."""
    allowed: bool
    """True if the engine's token could be right."""
    decisive: bool
    """True if only one token could be right, or, for a draw that no seed predicts, some could not.
    """
    draw: Draw | None = None


@dataclass(frozen=True, kw_only=True)
class _Scores:
    """The range of each score, for each listed token and then for each group of the tail.

    A score is a logprob after the request's settings. The tail is the tokens that the reference
    does not list, in groups of similar logprob. `sizes` counts each entry's tokens.
    """

    low: Floats
    middle: Floats
    high: Floats
    sizes: Floats
    blur: Floats
    """How far a member of a group may be from the group's score."""


def choose(answer: Answer, step: TokenStep, eos: Sequence[int], min_p_last: bool) -> Choice:
    """Work out what the settings allow at this step, and whether the engine's token is allowed."""
    if _wins_clearly(answer, step):
        return Choice(pick=step.token, allowed=True, decisive=True)
    request, ids = answer.request, list(step.expected.logprobs)
    scores, token_index = _scores(answer, step, eos), ids.index(step.token)
    listed = slice(len(ids))
    likeliest = ids[int(_surely_legal_scores(scores)[listed].argmax())]
    if not np.isfinite(scores.high).any():  # The settings mask out every token.
        return Choice(pick=likeliest, allowed=True, decisive=False)
    if not request.temperature:
        allowed = (scores.high >= scores.low.max()) & np.isfinite(scores.high)
        return Choice(
            pick=likeliest,
            allowed=bool(allowed[token_index]),
            decisive=_is_decisive(allowed, request),
        )

    sure, possible = _apply_cutoffs(scores, request, min_p_last)
    if step.expected.seed_noise:
        seed_noise = np.array(step.expected.seed_noise)
        # The Gumbel-max trick: the token with the largest score less its noise is drawn.
        leader = (scores.low[listed] - seed_noise)[sure[listed]].max(initial=-np.inf)
        allowed = possible[listed] & (scores.high[listed] - seed_noise >= leader)
        pick = ids[
            int(
                np.where(
                    allowed, _surely_legal_scores(scores)[listed] - seed_noise, -np.inf
                ).argmax()
            )
        ]
        return Choice(
            pick=pick, allowed=bool(allowed[token_index]), decisive=_is_decisive(allowed, request)
        )
    return Choice(
        pick=likeliest,
        allowed=bool(possible[token_index]),
        decisive=not possible.all(),
        draw=_draw(scores, sure, possible, token_index) if possible[token_index] else None,
    )


def _wins_clearly(answer: Answer, step: TokenStep) -> bool:
    """Return whether a greedy token leads by more than any error. Most do, and need no ranges."""
    request, reported = answer.request, step.reported
    if request.temperature or request.changes_logits:
        return False
    if not 1 < (answer.top_count or 0) <= len(reported):
        return False
    error = _EXACT - min(reported.values()) * 2.0**-7  # the most that `_reporting_error` gives
    rivals = [value + error for token, value in reported.items() if token != step.token]
    rivals += [mean + step.bound + TAIL_WIDTH for mean, _ in step.expected.tail]
    return all(reported.get(step.token, MASKED) - error > rival for rival in rivals)


def _surely_legal_scores(scores: _Scores) -> Floats:
    return np.where(np.isfinite(scores.low), scores.middle, -np.inf)


def _is_decisive(allowed: Mask, request: Request) -> bool:
    """Return whether exactly one token is allowed.

    Under a grammar it is enough that some are ruled out, since most may or may not be legal.
    """
    return not allowed.all() if request.constraint else int(allowed.sum()) == 1


def _scores(answer: Answer, step: TokenStep, eos: Sequence[int]) -> _Scores:
    """Return the scores after masks, bias, penalties and temperature, with the best at about 0."""
    request, expected = answer.request, step.expected
    places = {token: index for index, token in enumerate(expected.logprobs)}
    groups = len(expected.tail)
    middle = np.array([*expected.logprobs.values(), *(mean for mean, _ in expected.tail)])
    sizes = np.array([1.0] * len(places) + [size for _, size in expected.tail])
    low, middle, high = _ranges(answer, step, middle, places)

    def adjusted(logprobs: Floats, shift: float) -> Floats:
        normaliser = expected.normaliser + shift
        return _adjust(logprobs + normaliser, answer, step.position, places, eos) - normaliser

    if request.changes_logits:
        shifts = [-step.normaliser_bound, step.normaliser_bound]
        if request.repetition_penalty == 1:  # No other setting depends on the normaliser.
            shifts = [0.0]
        low = np.min([adjusted(low, shift) for shift in shifts], axis=0)
        high = np.max([adjusted(high, shift) for shift in shifts], axis=0)
        middle = adjusted(middle, 0.0)

    temperature, best = request.temperature or 1.0, max(float(high.max()), MASKED)
    blur = np.array([0.0] * len(places) + [TAIL_WIDTH / temperature] * groups)
    # By Hoeffding's lemma, a group's mean of exp(score) is at most exp(mean score + blur**2 / 8).
    return _Scores(
        low=(low - best) / temperature,
        middle=(middle - best) / temperature,
        high=(high - best) / temperature + np.minimum(blur**2 / 8, blur),
        sizes=sizes,
        blur=blur,
    )


def _ranges(
    answer: Answer, step: TokenStep, reference: Floats, places: dict[int, int]
) -> tuple[Floats, Floats, Floats]:
    """Return the lowest, likeliest and highest value of each of the engine's raw logprobs."""
    reported, bound = step.reported, step.bound
    middle = reference.copy()
    if answer.request.constraint:
        legal = {step.token, *step.expected.legal}
        finite = {token: value for token, value in reported.items() if value > MASKED}
        raised = (
            finite[step.token] - step.expected.logprobs[step.token] if step.token in finite else 0
        )
        # Logprobs taken after the grammar's mask are raised alike, and finite only if legal.
        if len(finite) < len(reported) or raised > 2 * bound:
            legal |= finite.keys()
        reported = {token: value - raised for token, value in finite.items()}
        bound *= 2 if reported else 1  # `raised` has an error of its own.
    low, high = middle - bound, middle + bound

    if answer.top_count and len(reported) >= answer.top_count and not answer.request.constraint:
        least = sorted(reported.values(), reverse=True)[answer.top_count - 1]
        for values in (low, middle, high):  # The engine would have listed anything likelier.
            values[: len(places)] = np.minimum(values[: len(places)], least)
    reported = {token: value for token, value in reported.items() if value > MASKED}
    known, values = [places[token] for token in reported], np.array([*reported.values()])
    error = _reporting_error(np.array([*step.reported.values()]))
    low[known], middle[known], high[known] = values - error, values, values + error

    if answer.request.constraint:
        in_doubt = np.ones(len(low), dtype=bool)
        in_doubt[[places[token] for token in legal]] = False
        low[in_doubt] = -np.inf
    return low, middle, high


def _reporting_error(logprobs: Floats) -> float:
    """Return how uncertain reported logprobs are. An engine may round them after sampling.

    Rounding to bfloat16 or float16 shows as 16 or 13 low bits that are zero in every value. The
    error is then one unit in the last place, out of float32's 23 fraction bits.
    """
    logprobs = logprobs[(logprobs > MASKED) & (logprobs < 0)]
    bits = logprobs.astype(np.float32).view(np.uint32)
    for dropped in (16, 13):
        if len(bits) and not (bits % 2**dropped).any():
            return _EXACT - float(logprobs.min()) * 2.0 ** (dropped - 23)
    return _EXACT


def _adjust(
    logits: Floats, answer: Answer, position: int, places: dict[int, int], eos: Sequence[int]
) -> Floats:
    """Apply the request's masks, bias and penalties to the logits."""
    assert answer.expected
    request, said, scores = answer.request, answer.output.tokens[:position], logits.copy()

    def at(tokens: Sequence[int]) -> list[int]:
        return [places[token] for token in tokens if token in places]

    if request.allowed_token_ids:
        allowed = at(request.allowed_token_ids)
        scores[:] = -np.inf
        scores[allowed] = logits[allowed]
    for *start, last in answer.expected.bad_words:
        if not start or list(said[-len(start) :]) == start:
            scores[at([last])] = -np.inf
    stops = {*eos, *request.stop_token_ids}
    legal = answer.expected.tokens[position].legal if request.constraint else ()
    # A grammar that has ended may stop before `min_tokens`.
    if position < request.min_tokens and not (legal and {*legal} <= stops):
        scores[at(list(stops))] = -np.inf
    biased = [token for token in request.logit_bias if token in places]
    scores[at(biased)] += [request.logit_bias[token] for token in biased]
    if request.repetition_penalty != 1:
        seen, penalty = at(list({*request.prompt, *said})), request.repetition_penalty
        scores[seen] *= np.where(scores[seen] > 0, 1 / penalty, penalty)
    if said and (request.frequency_penalty or request.presence_penalty):
        tokens, counts = np.unique(said, return_counts=True)
        scores[at(tokens.tolist())] -= request.frequency_penalty * counts + request.presence_penalty
    if (forced := _forced_by_the_budget(request, said)) is not None:
        scores[:] = -np.inf
        scores[at([forced])] = logits[at([forced])]
    return scores


def _forced_by_the_budget(request: Request, said: Sequence[int]) -> int | None:
    """Return the next id of the end tag, if the reasoning has used up `thinking_token_budget`.

    Reasoning in the prompt counts too.
    """
    if request.thinking_token_budget is None or not request.thinking_tags:
        return None
    start, end = ("".join(map(chr, tag)) for tag in request.thinking_tags)
    _, has_begun, reasoning = "".join(map(chr, (*request.prompt, *said))).rpartition(start)
    if not has_begun or end in reasoning:
        return None
    done = len(reasoning) - max(request.thinking_token_budget, len(reasoning) - len(said))
    return ord(end[done]) if 0 <= done < len(end) else None


def _apply_cutoffs(scores: _Scores, request: Request, min_p_last: bool) -> tuple[Mask, Mask]:
    """Return the tokens that surely pass min-p, top-k and top-p, and those that possibly do."""
    lowest, highest = scores.low - scores.blur, scores.high + scores.blur
    sure, possible = np.isfinite(lowest), np.isfinite(highest)
    surely_min_p, possibly_min_p = sure, possible
    if request.min_p:
        floor, (second, best) = math.log(request.min_p), np.sort([-np.inf, *scores.high])[-2:]
        best_rival = np.where(scores.high == best, second, best)
        surely_min_p, possibly_min_p = (
            lowest >= best_rival + floor,
            highest >= scores.low.max() + floor,
        )
    if not min_p_last:
        sure, possible = sure & surely_min_p, possible & possibly_min_p
    if request.top_k:
        # `most_ahead` includes the token itself, and `least_ahead` does not.
        most_ahead, _ = _split_weight(highest, scores.sizes, lowest, ties_above=True)
        least_ahead, _ = _split_weight(lowest, scores.sizes, highest, ties_above=False)
        sure, possible = (
            sure & (most_ahead <= request.top_k),
            possible & (least_ahead < request.top_k),
        )
    if request.top_p < 1:
        sure, possible = _nucleus(scores, sure, possible, request.top_p)
    return sure & surely_min_p, possible & possibly_min_p


def _nucleus(scores: _Scores, sure: Mask, possible: Mask, top_p: float) -> tuple[Mask, Mask]:
    """Apply top-p. A token stays if the likelier ones have under `top_p` of the remaining mass."""
    lowest, highest = scores.low - scores.blur, scores.high + scores.blur
    least = np.where(sure, np.exp(scores.low) * scores.sizes, 0)
    most = np.where(possible, np.exp(scores.high) * scores.sizes, 0)

    least_above, _ = _split_weight(lowest, least, highest, ties_above=False)
    _, most_rest = _split_weight(lowest, most, highest, ties_above=False)
    most_above, _ = _split_weight(highest, most, lowest, ties_above=True)
    _, least_rest = _split_weight(highest, least, lowest, ties_above=True)
    most_above = np.maximum(most_above - most / scores.sizes, 0)  # No token is above itself.
    least_rest += least / scores.sizes
    return (
        sure & (most_above < (top_p - _SUM_ERROR) * (most_above + least_rest)),
        possible & (least_above <= (top_p + _SUM_ERROR) * (least_above + most_rest)),
    )


def _split_weight(
    levels: Floats, weights: Floats, at: Floats, ties_above: bool
) -> tuple[Floats, Floats]:
    """For each value in `at`, return the total weight of the levels above it, and of the rest."""
    order = np.argsort(levels)
    ranked = weights[order]
    index = np.searchsorted(levels[order], at, side="left" if ties_above else "right")
    return np.append(np.cumsum(ranked[::-1])[::-1], 0)[index], np.append(0, np.cumsum(ranked))[
        index
    ]


def _draw(scores: _Scores, sure: Mask, possible: Mask, token_index: int) -> Draw | None:
    def log_total(values: Floats, members: Mask) -> float:
        return float(np.logaddexp.reduce((values + np.log(scores.sizes))[members], initial=-np.inf))

    least, total = log_total(scores.low, sure), log_total(scores.middle, possible)
    if not math.isfinite(least):
        return None
    mass = np.where(possible, np.exp(np.minimum(scores.middle - total, 0)) * scores.sizes, 0)
    index, level = np.arange(len(mass)), scores.middle[token_index]
    ahead = (scores.middle > level) | ((scores.middle == level) & (index < token_index))
    return Draw(
        before=float(mass[ahead].sum()),
        mass=float(mass[token_index]),
        after=float(mass[~ahead & (index != token_index)].sum()),
        slack=float(scores.high[token_index] - level) + total - least,
        sharp=log_total(scores.high, possible) - least < _MAX_SHARP_SLACK,
    )


def choices(evidence: Evidence, answer: Answer) -> list[Choice]:
    """Return a `Choice` for each of the answer's steps. They are computed once for all checks."""
    if answer not in _choices_cache:
        _choices_cache[answer] = [_choice(evidence, answer, step) for step in answer.steps]
    return _choices_cache[answer]


def _choice(evidence: Evidence, answer: Answer, step: TokenStep) -> Choice:
    choice = choose(answer, step, evidence.vocabulary.eos, evidence.claims.min_p_last)
    limits, reference = evidence.limits, step.expected.logprobs
    if limits.probability and not (
        limits.logprob or step.reported or answer.request.changes_logits
    ):
        # Only probabilities have a limit, so two tokens tie if errors within it could swap them.
        lead = math.exp(reference[choice.pick]) - math.exp(reference[step.token])
        if step.token in step.expected.top(5) and lead <= 2 * limits.probability:
            return replace(choice, allowed=True)
    return choice
