"""Works out every place where an output could rightly have ended."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vllm_spyre_tests._judge.evidence import Answer
from vllm_spyre_tests._records.expected import Expected


@dataclass(frozen=True, kw_only=True)
class Ending:
    """One possible end of an output: its length, its finish reason, and the texts it may have."""

    length: int
    reason: str
    texts: tuple[str, ...]
    binding: bool = True
    """True if the output must not go on past this length."""


def endings(answer: Answer, eos: Sequence[int]) -> list[Ending]:
    """Return the endings that the request's stops and `max_tokens` give these tokens.

    The text may leave out an unfinished last character. Stop strings are found only if the answer
    has the text that Hugging Face's tokenizer gives.
    """
    request, tokens, expected = answer.request, answer.output.tokens, answer.expected or Expected()
    stops = {*request.stop_token_ids, *(() if request.ignore_eos else eos)}
    pieces = [token.piece for token in expected.tokens] or [""] * len(tokens)
    found, text, keeps_stop = [], "", request.include_stop_str_in_output
    unfinished_before_the_last, unfinished = expected.unfinished
    for length, (token, piece) in enumerate(zip(tokens, pieces, strict=True), start=1):
        before, text = text, text + piece
        # A grammar that has ended allows only stop tokens, whatever `min_tokens` is.
        if (length >= request.min_tokens or request.constraint) and token in stops:
            kept = text if keeps_stop else before
            texts = (kept, kept + (unfinished if keeps_stop else unfinished_before_the_last))
            found.append(Ending(length=length, reason="stop", texts=texts))
        elif length >= request.min_tokens and piece:
            for stop in request.stop:
                at = text.find(stop, max(0, len(before) - len(stop) + 1))
                if at >= 0:
                    # vLLM's engines differ on whether the token that reaches the minimum counts.
                    binding = length > request.min_tokens
                    kept = text[:at] + (stop if keeps_stop else "")
                    found.append(
                        Ending(length=length, reason="stop", texts=(kept,), binding=binding)
                    )
        if length >= request.min_tokens and _repeats(tokens[:length], request.repetition_detection):
            found.append(
                Ending(length=length, reason="repetition", texts=(text, text + unfinished))
            )
        if length == request.max_tokens:
            texts = (text, text + unfinished)
            found.append(Ending(length=length, reason="length", texts=texts))
    return found


def _repeats(tokens: tuple[int, ...], detection: Mapping[Any, int]) -> bool:
    """Say whether the tokens end in `min_count` copies of a pattern of one of the given sizes."""
    count = detection.get("min_count", 0)
    sizes = range(detection.get("min_pattern_size", 1), detection.get("max_pattern_size", 0) + 1)
    return any(tokens[-size * count :] == tokens[-size:] * count for size in sizes[: len(tokens)])


def was_cut_off(answer: Answer) -> bool:
    """Return whether the request was aborted before it had finished by itself."""
    return answer.output.aborted is not None and answer.output.finish_reason in (None, "abort")
