"""What a request's settings allow, given the reference's logits.

Written from vLLM's documented semantics. Each of the engine's logits may be off by `noise`, so
every cut-off yields two sets: tokens that are surely kept, and tokens that possibly are. The
engine's token is right if some logits within the noise would have given it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vllm_spyre_tests._data.expected import Query

Row = NDArray[np.float64]
Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Choice:
    pick: int
    accepted: bool
    draw: tuple[float, float] | None = None


class Sampler:
    """Call `choose` once for each generated token, in order."""

    def __init__(
        self,
        query: Query,
        eos: Sequence[int],
        bad_words: Sequence[Sequence[int]],
        exponentials: Callable[[int], Row] | None,
    ) -> None:
        """`exponentials` gives the next row of a seeded request's noise, where it is known."""
        self._query = query
        self._request = request = query.request
        self._ends = [*eos, *request.stop_token_ids]
        self._bad_words = bad_words
        self._exponentials = exponentials
        penalty = request.repetition_penalty
        self._gap = 2 * query.noise * max(penalty, 1 / penalty) / (request.temperature or 1)

    def choose(self, logits: Row, position: int) -> Choice:
        token = self._query.tokens[position]
        scores = self._adjust(logits, self._query.tokens[:position])
        best = int(scores.argmax())
        if not self._request.temperature:
            return Choice(best, bool(scores[token] >= scores[best] - self._gap))

        scores = (scores - scores[best]) / self._request.temperature
        sure, possible = self._cut(scores, self._gap)
        if self._exponentials:
            race = scores - np.log(self._exponentials(len(scores)))
            pick = int(np.where(self._cut(scores, 0)[1], race, -np.inf).argmax())
            leader = race[sure].max(initial=-np.inf)
            return Choice(pick, bool(possible[token] and race[token] >= leader - self._gap))
        if self._request.seed is not None or not possible[token] or (sure != possible).any():
            return Choice(best, bool(possible[token]))
        mass = np.where(sure, np.exp(scores), 0)
        mass /= mass.sum()
        before = mass[mass > mass[token]].sum() + mass[:token][mass[:token] == mass[token]].sum()
        return Choice(best, True, (float(before), float(mass[token])))

    def _adjust(self, logits: Row, output: Sequence[int]) -> Row:
        request, scores = self._request, logits.copy()

        def valid(tokens: Sequence[int]) -> list[int]:
            return [token for token in tokens if token < len(scores)]

        if allowed := valid(request.allowed_token_ids):
            scores[:] = -np.inf
            scores[allowed] = logits[allowed]
        for *start, last in self._bad_words:
            if not start or list(output[-len(start) :]) == start:
                scores[last] = -np.inf
        if len(output) < request.min_tokens:
            scores[valid(self._ends)] = -np.inf
        for token in valid(list(request.logit_bias)):
            scores[token] += request.logit_bias[token]
        if (penalty := request.repetition_penalty) != 1:
            seen = list({*request.prompt, *output})
            scores[seen] *= np.where(scores[seen] > 0, 1 / penalty, penalty)
        if output and (request.frequency_penalty or request.presence_penalty):
            tokens, counts = np.unique(output, return_counts=True)
            scores[tokens] -= request.frequency_penalty * counts + request.presence_penalty
        return scores

    def _cut(self, scores: Row, gap: float) -> tuple[Mask, Mask]:
        """The sure and the possible tokens. The best score is 0."""
        request = self._request
        sure = possible = np.isfinite(scores)
        floor = math.log(request.min_p) if request.min_p else -np.inf
        above_floor = (scores - gap >= floor, scores + gap >= floor)
        if not self._query.min_p_last:
            sure, possible = sure & above_floor[0], possible & above_floor[1]
        if 0 < request.top_k < len(scores):
            first_out, last_in = np.sort(scores)[-request.top_k - 1 :][:2]
            sure, possible = sure & (scores - gap > first_out), possible & (scores + gap >= last_in)
        if request.top_p < 1:
            sure, possible = _nucleus(scores, sure, possible, request.top_p, gap)
        return sure & above_floor[0], possible & above_floor[1]


def _nucleus(
    scores: Row, sure: Mask, possible: Mask, top_p: float, gap: float
) -> tuple[Mask, Mask]:
    """A token stays if the mass of the likelier ones is under `top_p`."""
    order = np.argsort(scores)
    weights = np.exp(scores)

    def mass_above(members: Mask, levels: Row) -> Row:
        from_top = np.append(np.cumsum((weights * members)[order][::-1])[::-1], 0.0)
        return from_top[np.searchsorted(scores[order], levels, side="right")]

    # Compared as odds, which noise scales by at most `spread` however near 1 the mass is.
    spread = math.exp(min(gap, 50))
    most = np.maximum(mass_above(possible, scores - gap) - (weights if gap else 0), 0)
    least = mass_above(sure, scores + gap)
    rest_least = np.maximum((weights * sure).sum() - mass_above(sure, scores - gap), 0)
    rest_least = rest_least + (weights if gap else 0)
    rest_most = (weights * possible).sum() - least
    return (
        sure & (most * spread * (1 - top_p) < top_p * rest_least),
        possible & (least * (1 - top_p) < top_p * rest_most * spread),
    )
