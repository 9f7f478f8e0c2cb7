"""The inputs and the helpers that several files of the suite share."""

from typing import Any

from vllm_spyre_tests import (
    Capability,
    Engine,
    Prompts,
    Request,
    Transcript,
    assert_matches_reference,
)

NATURAL = (
    "The lighthouse keeper opened the door and saw",
    "def fibonacci(n):\n    if n < 2:\n        return",
    "東京の天気は晴れ。 Привет, мир! Γειά",
    "Party time 🎉🎂 “cheers” 👩‍🚀 and",
)
"""Each of these texts fits a block of the KV cache, even at one token per byte."""

_QUERY = "When does the ferry leave?"

SHORT = 12
"""Tests that are not about length use prompts of this many tokens."""


def pooling_request(
    engine: Engine, prompts: Prompts, wanted: str | int, start: int = 0, **fields: Any
) -> Request:
    """Make a pooling request. `wanted` is its text, or the number of tokens that it should have.

    In the second case the text is cut from the corpus, beginning at the word with index `start`.
    """

    def of_text(text: str) -> Request:
        first, second = (_QUERY, text) if engine.kind == "scoring" else (text, None)
        return Request(prompts.encode(first, second), text=first, text_pair=second, **fields)

    def length_of(words: list[str]) -> int:
        return len(of_text(" ".join(words)).prompt)

    if isinstance(wanted, str):
        return of_text(wanted)
    words = ([word for word in prompts.corpus.split() if word.isalpha()] * 9)[
        start : start + wanted
    ]
    while (size := length_of(words)) > wanted and len(words) > 1:
        words = words[: max(1, len(words) * wanted // size)]
    # Pad with " a". That is two tokens for a tokenizer of bytes, so a bare "a" fills an odd gap.
    more, odd = divmod(max(0, wanted - size), length_of([*words, "a"]) - size)
    return of_text(" ".join(words + ["a"] * more) + "a" * odd)


def batch_that_outgrows_pool(engine: Engine, prompts: Prompts, **fields: Any) -> list[Request]:
    """Make a full batch whose prompts fit the pool (the KV cache), and whose answers do not."""
    engine.need_slots(2)
    assert engine.shapes.pool, "the engine's pool should have a size"
    block = engine.shapes.block
    # Each prompt ends 6 or more tokens short of an equal share of all blocks but one.
    length = (engine.shapes.pool - 1) // engine.slots * block - 6
    return [
        Request(prompts.of_length(length - row), **{"max_tokens": 20 - 2 * row, **fields})
        for row in range(engine.slots)
    ]


def held_back(engine: Engine, transcript: Transcript) -> set[int]:
    """Return the requests that waited or paused in a decode step which had room for them.

    The transcript is the record of a run, and `engine.slots` is `max_num_seqs`.
    """
    steps = (s for s in transcript.steps if 0 < len(s.decoded) < engine.slots and not s.prefilled)
    idle = [(step.number, index) for step in steps for index in step.waiting + step.paused]

    def is_held(number: int, index: int) -> bool:
        """Prefill may alternate with decode, so it must miss two steps in a row."""
        decoding = any(step < number for step in transcript[index].token_steps)
        return decoding or (number + 1, index) in idle

    return {index for number, index in idle if is_held(number, index)}


def prove_together(engine: Engine, transcript: Transcript, *rows: int) -> None:
    """End the test as inconclusive unless these requests decoded in one step."""
    reason = "the requests that the test is about never decoded in one step"
    engine.inconclusive(reason, unless=transcript.shared_a_step(*rows))


def prove_pressure(engine: Engine, transcript: Transcript) -> None:
    """Check the run against Hugging Face, and end as inconclusive if no request was held back."""
    assert_matches_reference(transcript)
    if engine.has(Capability.NEVER_PAUSES):
        paused = {index for step in transcript.steps for index in transcript.paused_decodes(step)}
        assert not paused, "a request that would not fit should have waited, and none been paused"
    engine.inconclusive("no request had to wait or pause", unless=(held_back(engine, transcript)))
