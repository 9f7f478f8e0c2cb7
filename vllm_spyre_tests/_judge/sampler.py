"""What a request's settings allow at one step. It is written from vLLM's documented semantics.

Each logprob is known to lie in a range. Those that the engine reported are exact, however coarse
its arithmetic. The others are the reference's, give or take the limit. So every cut-off yields two
sets: tokens that are surely kept, and tokens that possibly are. The engine's token is right if
some logprobs within the ranges would have given it.

In 16 bits the suite therefore asks for up to 300 logprobs, which is all of a tiny model's, and over
HTTP for 20. An engine that changes logprobs before it reports them, as vLLM's V0 does, has them
used only for requests without settings. A model's `generation_config.json` plays no part, and
servers are started with `--generation-config vllm` to match.
"""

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
"""And in a running sum of probabilities."""
_DULL = 0.2
_known: weakref.WeakKeyDictionary[Answer, list["Choice"]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, kw_only=True)
class Draw:
    """Where a drawn token lies in its distribution, with tokens laid on [0, 1], likeliest first."""

    before: float
    mass: float
    after: float
    slack: float
    """The log of the factor by which its true probability may exceed `mass`."""
    sharp: bool
    """The distribution is known closely enough to show more than a gross fault."""


@dataclass(frozen=True, kw_only=True)
class Choice:
    """The sampler's view of one step."""

    pick: int
    """What the settings pick. Where the draw cannot be replayed, the likeliest token."""
    allowed: bool
    """The engine's token could be right."""
    decisive: bool
    """Only one token could be, or for a free draw, some token could not."""
    draw: Draw | None = None


@dataclass(frozen=True, kw_only=True)
class _Scores:
    """One entry for each listed token, and then one for each group of the tail."""

    low: Floats
    middle: Floats
    high: Floats
    sizes: Floats
    blur: Floats
    """How far a member of a group may be from the group's score."""


def choose(answer: Answer, step: TokenStep, eos: Sequence[int], min_p_last: bool) -> Choice:
    request, ids = answer.request, list(step.expected.logprobs)
    scores, own = _scores(answer, step, eos), ids.index(step.token)
    listed = slice(len(ids))
    likeliest = ids[int(_legal_first(scores)[listed].argmax())]
    if not np.isfinite(scores.high).any():  # the settings leave it nothing to say
        return Choice(pick=likeliest, allowed=True, decisive=False)
    if not request.temperature:
        allowed = (scores.high >= scores.low.max()) & np.isfinite(scores.high)
        return Choice(pick=likeliest, allowed=bool(allowed[own]), decisive=_one(allowed, request))

    sure, possible = _cut(scores, request, min_p_last)
    if step.expected.seed_noise:
        seed_noise = np.array(step.expected.seed_noise)
        leader = (scores.low[listed] - seed_noise)[sure[listed]].max(initial=-np.inf)
        allowed = possible[listed] & (scores.high[listed] - seed_noise >= leader)
        pick = ids[
            int(np.where(allowed, _legal_first(scores)[listed] - seed_noise, -np.inf).argmax())
        ]
        return Choice(pick=pick, allowed=bool(allowed[own]), decisive=_one(allowed, request))
    return Choice(
        pick=likeliest,
        allowed=bool(possible[own]),
        decisive=not possible.all(),
        draw=_draw(scores, sure, possible, own) if possible[own] else None,
    )


def _legal_first(scores: _Scores) -> Floats:
    return np.where(np.isfinite(scores.low), scores.middle, -np.inf)


def _one(allowed: Mask, request: Request) -> bool:
    """Under a grammar most tokens are in doubt, so there it is enough that some are ruled out."""
    return not allowed.all() if request.constraint else int(allowed.sum()) == 1


def _scores(answer: Answer, step: TokenStep, eos: Sequence[int]) -> _Scores:
    """After masks, bias, penalties and temperature, and shifted so that none is above 0."""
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
        if request.repetition_penalty == 1:  # nothing else depends on the normaliser
            shifts = [0.0]
        low = np.min([adjusted(low, shift) for shift in shifts], axis=0)
        high = np.max([adjusted(high, shift) for shift in shifts], axis=0)
        middle = adjusted(middle, 0.0)

    temperature, best = request.temperature or 1.0, max(float(high.max()), MASKED)
    blur = np.array([0.0] * len(places) + [TAIL_WIDTH / temperature] * groups)
    return _Scores(
        low=(low - best) / temperature,
        middle=(middle - best) / temperature,
        high=(high - best) / temperature + np.minimum(blur**2 / 8, blur),  # Hoeffding's lemma
        sizes=sizes,
        blur=blur,
    )


def _ranges(
    answer: Answer, step: TokenStep, reference: Floats, places: dict[int, int]
) -> tuple[Floats, Floats, Floats]:
    """The lowest, the likeliest and the highest that each of the engine's raw logprobs can be."""
    reported, bound = step.reported, step.bound
    middle = reference.copy()
    if answer.request.constraint:
        legal = {step.token, *step.expected.legal}
        finite = {token: value for token, value in reported.items() if value > MASKED}
        raised = (
            finite[step.token] - step.expected.logprobs[step.token] if step.token in finite else 0
        )
        if len(finite) < len(reported) or raised > 2 * bound:  # so they came after the mask
            legal |= finite.keys()
        reported = {token: value - raised for token, value in finite.items()}
        bound *= 2 if reported else 1
    low, high = middle - bound, middle + bound

    if answer.top_count and len(reported) >= answer.top_count and not answer.request.constraint:
        least = sorted(reported.values(), reverse=True)[answer.top_count - 1]
        for values in (low, middle, high):  # the engine would have listed anything likelier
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
    """An engine may round its logprobs to 16 bits after it has sampled."""
    logprobs = logprobs[(logprobs > MASKED) & (logprobs < 0)]
    bits = logprobs.astype(np.float32).view(np.uint32)
    for dropped in (16, 13):
        if len(bits) and not (bits % 2**dropped).any():
            return _EXACT - float(logprobs.min()) * 2.0 ** (dropped - 23)
    return _EXACT


def _adjust(
    logits: Floats, answer: Answer, position: int, places: dict[int, int], eos: Sequence[int]
) -> Floats:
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
    if position < request.min_tokens and not (legal and {*legal} <= stops):  # a grammar has ended
        scores[at(list(stops))] = -np.inf
    biased = [token for token in request.logit_bias if token in places]
    scores[at(biased)] += [request.logit_bias[token] for token in biased]
    if request.repetition_penalty != 1:
        seen, penalty = at(list({*request.prompt, *said})), request.repetition_penalty
        scores[seen] *= np.where(scores[seen] > 0, 1 / penalty, penalty)
    if said and (request.frequency_penalty or request.presence_penalty):
        tokens, counts = np.unique(said, return_counts=True)
        scores[at(tokens.tolist())] -= request.frequency_penalty * counts + request.presence_penalty
    return scores


def _cut(scores: _Scores, request: Request, min_p_last: bool) -> tuple[Mask, Mask]:
    """The tokens that surely pass the cut-offs, and those that possibly do."""
    lowest, highest = scores.low - scores.blur, scores.high + scores.blur
    sure, possible = np.isfinite(lowest), np.isfinite(highest)
    surely_common, possibly_common = sure, possible
    if request.min_p:
        floor, (second, best) = math.log(request.min_p), np.sort([-np.inf, *scores.high])[-2:]
        best_rival = np.where(scores.high == best, second, best)
        surely_common, possibly_common = (
            lowest >= best_rival + floor,
            highest >= scores.low.max() + floor,
        )
    if not min_p_last:
        sure, possible = sure & surely_common, possible & possibly_common
    if request.top_k:
        most_ahead, _ = _split(highest, scores.sizes, lowest, ties_above=True)  # itself included
        least_ahead, _ = _split(lowest, scores.sizes, highest, ties_above=False)
        sure, possible = (
            sure & (most_ahead <= request.top_k),
            possible & (least_ahead < request.top_k),
        )
    if request.top_p < 1:
        sure, possible = _nucleus(scores, sure, possible, request.top_p)
    return sure & surely_common, possible & possibly_common


def _nucleus(scores: _Scores, sure: Mask, possible: Mask, top_p: float) -> tuple[Mask, Mask]:
    """A token stays if the likelier ones have less than `top_p` of the mass that is left."""
    lowest, highest = scores.low - scores.blur, scores.high + scores.blur
    least = np.where(sure, np.exp(scores.low) * scores.sizes, 0)
    most = np.where(possible, np.exp(scores.high) * scores.sizes, 0)

    least_above, _ = _split(lowest, least, highest, ties_above=False)
    _, most_rest = _split(lowest, most, highest, ties_above=False)
    most_above, _ = _split(highest, most, lowest, ties_above=True)
    _, least_rest = _split(highest, least, lowest, ties_above=True)
    most_above = np.maximum(most_above - most / scores.sizes, 0)  # no token is above itself
    least_rest += least / scores.sizes
    return (
        sure & (most_above < (top_p - _SUM_ERROR) * (most_above + least_rest)),
        possible & (least_above <= (top_p + _SUM_ERROR) * (least_above + most_rest)),
    )


def _split(levels: Floats, weights: Floats, at: Floats, ties_above: bool) -> tuple[Floats, Floats]:
    """For each of `at`, the weight whose level is above it, and the rest."""
    order = np.argsort(levels)
    ranked = weights[order]
    index = np.searchsorted(levels[order], at, side="left" if ties_above else "right")
    return np.append(np.cumsum(ranked[::-1])[::-1], 0)[index], np.append(0, np.cumsum(ranked))[
        index
    ]


def _draw(scores: _Scores, sure: Mask, possible: Mask, own: int) -> Draw | None:
    def log_total(values: Floats, members: Mask) -> float:
        return float(np.logaddexp.reduce((values + np.log(scores.sizes))[members], initial=-np.inf))

    least, total = log_total(scores.low, sure), log_total(scores.middle, possible)
    if not math.isfinite(least):
        return None
    mass = np.where(possible, np.exp(np.minimum(scores.middle - total, 0)) * scores.sizes, 0)
    index, level = np.arange(len(mass)), scores.middle[own]
    ahead = (scores.middle > level) | ((scores.middle == level) & (index < own))
    return Draw(
        before=float(mass[ahead].sum()),
        mass=float(mass[own]),
        after=float(mass[~ahead & (index != own)].sum()),
        slack=float(scores.high[own] - level) + total - least,
        sharp=log_total(scores.high, possible) - least < _DULL,
    )


def choices(evidence: Evidence, answer: Answer) -> list[Choice]:
    """One for each step, worked out once for all the checks."""
    if answer not in _known:
        _known[answer] = [_choice(evidence, answer, step) for step in answer.steps]
    return _known[answer]


def _choice(evidence: Evidence, answer: Answer, step: TokenStep) -> Choice:
    choice = choose(answer, step, evidence.vocabulary.eos, evidence.claims.min_p_last)
    limits, right = evidence.limits, step.expected.logprobs
    if limits.probability and not (
        limits.logprob or step.reported or answer.request.changes_logits
    ):
        # Only probabilities are promised, so they decide what a tie is.
        lead = math.exp(right[choice.pick]) - math.exp(right[step.token])
        if step.token in step.expected.top(5) and lead <= 2 * limits.probability:
            return replace(choice, allowed=True)
    return choice
