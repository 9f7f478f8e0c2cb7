"""What the reference says about an output: the few numbers per token that the judge needs."""

from vllm_spyre_tests._data.base import Record
from vllm_spyre_tests._data.scenarios import Request


class Query(Record):
    """One output, as far as it affects the reference's answer."""

    request: Request
    sample: int = 0
    tokens: tuple[int, ...] = ()
    reported: tuple[tuple[int, ...], ...] = ()
    """For each token, the ids whose logprobs the engine gave."""
    noise: float = 0.0
    """How far each of the engine's logits may be from the reference's."""
    replay_seed: bool = False
    min_p_last: bool = False


class ExpectedToken(Record):
    logprobs: dict[int, float]
    """Raw logprobs of the engine's token, the reference's pick and top ids, and reported ids."""
    top: tuple[int, ...]
    pick: int
    """What the settings pick. Where the draw cannot be replayed, the likeliest token."""
    accepted: bool
    """The engine's token is the pick, ties with it, or is in the support of the draw."""
    draw: tuple[float, float] | None = None
    """For an unseeded draw: the mass of all likelier tokens, and the token's own."""
    names: tuple[str, str] = ("", "")
    """The engine's token and the pick, as text."""
    piece: str = ""
    """The text that this token completes."""


class Expected(Record):
    tokens: tuple[ExpectedToken, ...] = ()
    tails: tuple[str, str] = ("", "")
    """The unfinished character left over without the last token, and with it."""
    ragged_start: bool = False
    """The prompt ends inside a character, so the first piece of text is not defined."""
    vector: tuple[float, ...] | None = None


class Vocabulary(Record):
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


def coarseness(logprob: float) -> float:
    """Rounding is relative, so below -4 a logprob's error counts in proportion to its size."""
    return max(1.0, -logprob / 4)


class Noise(Record):
    """How far the reference moves from itself when only its precision changes."""

    largest: float
    mean: float
