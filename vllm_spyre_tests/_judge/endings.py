"""Where an output ends, the reason it gives, and its text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vllm_spyre_tests._data.expected import Expected
from vllm_spyre_tests._data.scenarios import Request
from vllm_spyre_tests._data.transcripts import Output
from vllm_spyre_tests._judge.constraints import breach
from vllm_spyre_tests._judge.shape import Problem


@dataclass(frozen=True)
class _Ending:
    length: int
    reason: str
    texts: tuple[str, ...]
    binding: bool = True


def _endings(
    request: Request, tokens: Sequence[int], eos: Sequence[int], expected: Expected
) -> Iterator[_Ending]:
    """Every place where these tokens could end. An unfinished last character may be left out."""
    stops = {*request.stop_token_ids, *(() if request.ignore_eos else eos)}
    pieces = [token.piece for token in expected.tokens] or [""] * len(tokens)
    text = ""
    for length, (token, piece) in enumerate(zip(tokens, pieces, strict=True), start=1):
        before, text = text, text + piece
        if token in stops and length >= request.min_tokens:
            yield _Ending(length, "stop", (before, before + expected.tails[0]))
        elif length >= request.min_tokens:
            for stop in request.stop:
                if piece and (at := text.find(stop, max(0, len(before) - len(stop) + 1))) >= 0:
                    # vLLM's engines differ on whether the token that reaches the minimum counts.
                    yield _Ending(length, "stop", (text[:at],), length > request.min_tokens)
        if length == request.max_tokens:
            yield _Ending(length, "length", (text, text + expected.tails[1]))


def problem_with_ending(
    request: Request, output: Output, eos: Sequence[int], expected: Expected | None
) -> Problem | None:
    """Without `expected`, the text is not looked at."""
    length, reason = len(output.tokens), output.finish_reason
    endings = list(_endings(request, output.tokens, eos, expected or Expected()))
    if missed := next((e for e in endings if e.binding and e.length < length), None):
        return (
            "length",
            f"it has {length} tokens, and should end after {missed.length} ({missed.reason})",
        )
    if output.aborted is not None and reason in (None, "abort"):
        whole = "".join(token.piece for token in expected.tokens) if expected else output.text
        fits = whole.startswith(output.text) or (expected and expected.ragged_start)
        return None if fits else ("text", f"the text is {output.text!r}, and should be {whole!r}")

    here = [ending for ending in endings if ending.length == length]
    unseen_stop = reason == "stop" and (request.constraint or (request.stop and not expected))
    if not here and not unseen_stop:
        return "length", (
            f"it ends after {length} of {request.max_tokens} tokens, with the reason {reason!r}, "
            "and nothing stops it there"
        )
    texts = [text for ending in here if ending.reason == reason for text in ending.texts]
    if not texts and not unseen_stop:
        return "finish", f"the finish reason is {reason!r}, and should be {here[0].reason!r}"
    if expected and texts and not any(_same(output.text, text, expected) for text in texts):
        return "text", f"the text is {output.text!r}, and its ids decode to {texts[0]!r}"
    if (
        expected
        and request.constraint
        and (broken := breach(request.constraint, output.text, whole=reason == "stop"))
    ):
        return "constraint", f"{output.text!r} {broken}"
    return None


def _same(got: str, right: str, expected: Expected) -> bool:
    if expected.ragged_start:
        first = next((token.piece for token in expected.tokens if token.piece), right)
        return got.endswith(right[len(first) :])
    return got == right
