"""The numbers that the reference (Hugging Face's model) gives for an output, with no verdict."""

import math
from collections.abc import Sequence

from vllm_spyre_tests._base.options import Drafter
from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._records.requests import Request, fields_with
from vllm_spyre_tests._records.traits import Trait

TOP = 20
"""Rounding error is measured on this many top logprobs, which is vLLM's default `max_logprobs`."""
TAIL_WIDTH = 1 / 16
"""The range of logprobs that one group of `ExpectedToken.tail` covers."""
CERTAIN = 1e6
"""A lead in logits that is too large for any rounding to overturn."""


class Query(Record):
    """A question to the reference: the parts of one engine output that its numbers depend on."""

    request: Request
    sample: int = 0
    tokens: tuple[int, ...] = ()
    reported: tuple[tuple[int, ...], ...] = ()
    """For each token, the ids whose logprobs the engine gave."""
    replay_seed: bool = False
    """If true, the reference reproduces the sampler's random numbers from the request's seed."""
    drafter: Drafter | None = None
    drafts: tuple[int, ...] = ()
    """The positions at which the drafter could have proposed a draft."""

    def model_inputs_only(self) -> "Query":
        """Return only what the model reads, so with no settings, and 0 for the last token."""
        inputs = {name: getattr(self.request, name) for name in fields_with(Trait.INPUT)}
        return Query(request=Request(**inputs), tokens=self.tokens and (*self.tokens[:-1], 0))


class ExpectedToken(Record):
    """The model's distribution at one step, in as much detail as any limit can need."""

    logprobs: dict[int, float]
    """The raw logprobs, likeliest first. The table lists the top ids, those that the engine gave or
    that a setting touches, and any other id that could be picked.
    """
    normaliser: float = 0.0
    """A logit is its logprob plus this."""
    tail: tuple[tuple[float, int], ...] = ()
    """For a sampled token, the unlisted ids in groups, with each group's mean logprob and size."""
    seed_noise: tuple[float, ...] = ()
    """For a seeded token, the log of the exponential noise that the sampler draws for each listed
    id.
    """
    legal: tuple[int, ...] = ()
    """The listed ids that every implementation of the request's grammar allows."""
    piece: str = ""
    """The text that this token completes."""

    def top(self, count: int) -> list[int]:
        return list(self.logprobs)[:count]


class Expected(Record):
    """The reference's answer to one query."""

    tokens: tuple[ExpectedToken, ...] = ()
    bad_words: tuple[tuple[int, ...], ...] = ()
    """The token ids of the request's bad words, in each spelling."""
    unfinished: tuple[str, str] = ("", "")
    """The incomplete character that ends the text, first without the last token and then with it.
    """
    ragged_start: bool = False
    """The prompt ends inside a character, so the first piece of text is not defined."""
    rewritten: bool = False
    """Invalid bytes made the tokenizer change earlier text. A stream cannot, so it loses some."""
    vector: tuple[float, ...] | None = None
    leads: dict[int, tuple[float, ...]] = {}
    """For each of the query's drafts, the margins by which the drafter prefers the output's tokens
    to any other token.
    """


class Rounding(Record):
    """How far one token, or one pooled result, moves when the reference rounds to a format."""

    spread: float
    """The root mean square error of the top logprobs about their mean error, or the root mean
    square distance of a pooled result.
    """
    shift: float = 0.0
    """The root mean square error of the normaliser."""
    worst: float = 0.0
    """The largest error of a logprob. In a summary of many tokens, it is their 98th percentile."""
    across_ties: "Rounding | None" = None
    """For a model with experts, the same measures from passes in which routers flip near ties.
    """

    @property
    def worst_case(self) -> "Rounding":
        """Whichever of this rounding and `across_ties` has the larger spread."""
        return max(self, self.across_ties or self, key=lambda rounding: rounding.spread)


class Vocabulary(Record):
    """What the judge needs to know about a model's tokenizer."""

    size: int
    eos: tuple[int, ...]
    has_chat_template: bool = False
    decoder_start: tuple[int, ...] = ()
    """An encoder-decoder model's default decoder prompt."""

    def decoder_prompt(self, given: tuple[int, ...] | None) -> tuple[int, ...]:
        """Return the decoder prompt that vLLM builds. That is the default if none is given, and
        otherwise the given one, led by the start token.
        """
        if given is None:
            return self.decoder_start
        start = self.decoder_start[:1]
        return given if given[:1] == start else start + given


def vector_differences(got: Sequence[float], right: Sequence[float]) -> dict[str, float]:
    """Measure how two pooled results differ. `direction` is the distance between the unit vectors,
    and `norm` is a relative error.
    """
    if len(got) != len(right):
        return {"size": math.inf}
    if len(right) == 1:
        return {"score": abs(got[0] - right[0])}
    norm, right_norm = math.hypot(*got) or 1e-30, math.hypot(*right) or 1e-30
    return {
        "direction": math.dist([x / norm for x in got], [x / right_norm for x in right]),
        "norm": abs(norm / right_norm - 1),
    }


def distance(got: Sequence[float], right: Sequence[float]) -> float:
    """Return the largest of the `vector_differences`. NaN counts as infinite."""
    return max(math.inf if math.isnan(d) else d for d in vector_differences(got, right).values())
