"""What the reference says about an output: numbers, and no opinion on them."""

import math
from collections.abc import Sequence

from vllm_spyre_tests._base.options import Drafter
from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._records.requests import Request, fields_with
from vllm_spyre_tests._records.traits import Trait

TOP = 20
"""How many of the likeliest tokens a measure of noise looks at. Every server gives so many."""
TAIL_WIDTH = 1 / 16
"""The range of logprobs that one group of `ExpectedToken.tail` covers."""
CERTAIN = 1e6
"""A lead that no rounding overturns."""


class Query(Record):
    """One output, as far as it affects the reference's answer. It holds no limit."""

    request: Request
    sample: int = 0
    tokens: tuple[int, ...] = ()
    reported: tuple[tuple[int, ...], ...] = ()
    """For each token, the ids whose logprobs the engine gave."""
    replay_seed: bool = False
    drafter: Drafter | None = None
    drafts: tuple[int, ...] = ()
    """The positions at which it could have drafted."""

    def as_read(self) -> "Query":
        """Only what the model reads, which leaves out the settings and the last token."""
        inputs = {name: getattr(self.request, name) for name in fields_with(Trait.INPUT)}
        return Query(request=Request(**inputs), tokens=self.tokens and (*self.tokens[:-1], 0))


class ExpectedToken(Record):
    """The model's distribution at one step, in as much detail as any limit can need."""

    logprobs: dict[int, float]
    """Raw, and likeliest first. Listed are the top ids, those that the engine gave or a setting
    touches, and any other that could be picked."""
    normaliser: float = 0.0
    """A logit is its logprob plus this."""
    tail: tuple[tuple[float, int], ...] = ()
    """For a sampled token, all that are not listed: the mean logprob and size of each group."""
    seed_noise: tuple[float, ...] = ()
    """For a seeded token, the log of each listed id's exponential noise."""
    legal: tuple[int, ...] = ()
    """Listed ids that every implementation of the request's grammar allows."""
    piece: str = ""
    """The text that this token completes."""

    def top(self, count: int) -> list[int]:
        return list(self.logprobs)[:count]


class Expected(Record):
    """The reference's answer to one query."""

    tokens: tuple[ExpectedToken, ...] = ()
    bad_words: tuple[tuple[int, ...], ...] = ()
    """The request's bad words, in each spelling."""
    unfinished: tuple[str, str] = ("", "")
    """The part of a character that is left over without the last token, and with it."""
    ragged_start: bool = False
    """The prompt ends inside a character, so the first piece of text is not defined."""
    rewritten: bool = False
    """Invalid bytes made the tokenizer take back text. A stream cannot, so it drops some."""
    vector: tuple[float, ...] | None = None
    leads: dict[int, tuple[float, ...]] = {}
    """For each of the query's drafts, by how much the drafter prefers each token to any other."""


class Rounding(Record):
    """How far one token, or one pooled result, moves when the reference rounds to a format."""

    spread: float
    """The root mean square of the top logprobs about their mean, or of the result's distance."""
    shift: float = 0.0
    """That of the normaliser."""
    worst: float = 0.0
    """The error of the worst logprob. For a whole model, the worst but for one token in 50."""
    across_ties: "Rounding | None" = None
    """For a model with experts, the same if routes that nearly tie often go the other way."""

    @property
    def at_most(self) -> "Rounding":
        return max(self, self.across_ties or self, key=lambda rounding: rounding.spread)


class Vocabulary(Record):
    """What the judge needs to know about a model's tokenizer."""

    size: int
    eos: tuple[int, ...]
    has_chat_template: bool = False
    decoder_start: tuple[int, ...] = ()
    """An encoder-decoder model's default decoder prompt."""

    def decoder_prompt(self, given: tuple[int, ...] | None) -> tuple[int, ...]:
        """What vLLM makes of a decoder prompt: the default if absent, else led by the start token."""
        if given is None:
            return self.decoder_start
        start = self.decoder_start[:1]
        return given if given[:1] == start else start + given


def vector_differences(got: Sequence[float], right: Sequence[float]) -> dict[str, float]:
    """Direction is the gap between the unit vectors, and the norm's error is relative."""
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
    return max(math.inf if math.isnan(d) else d for d in vector_differences(got, right).values())
