"""The text is what the tokenizer makes of the ids."""

from vllm_spyre_tests._data.expected import Expected
from vllm_spyre_tests._judge.endings import endings, was_cut_off
from vllm_spyre_tests._judge.evidence import Evidence, Result


def check(evidence: Evidence) -> Result | None:
    result = Result()
    for answer in evidence.answers:
        output, expected = answer.output, answer.expected
        if not (expected and expected.tokens):
            continue
        whole = "".join(token.piece for token in expected.tokens)
        ended = (len(output.tokens), output.finish_reason)
        possible = endings(answer, evidence.vocabulary.eos)
        texts = [text for e in possible if (e.length, e.reason) == ended for text in e.texts]
        if was_cut_off(answer):
            texts = [whole]
            right = expected.ragged_start or _plain(whole, expected).startswith(
                _plain(output.text, expected)
            )
        elif texts or answer.request.constraint:
            texts = texts or [whole]
            right = any(_same(output.text, text, expected) for text in texts)
        else:
            continue  # it should not have ended there, which `ending` reports
        result.tokens += len(output.tokens)
        if not right:
            result.fail(
                output, "text", f"the text is {output.text!r}, and its ids decode to {texts[0]!r}"
            )
    return result if result.tokens else None


def _same(got: str, right: str, expected: Expected) -> bool:
    if expected.ragged_start:
        first = next((token.piece for token in expected.tokens if token.piece), right)
        return _plain(got, expected).endswith(_plain(right[len(first) :], expected))
    return _plain(got, expected) == _plain(right, expected)


def _plain(text: str, expected: Expected) -> str:
    """After invalid bytes vLLM starts its stream again, and loses their marks and a space."""
    return text.replace("\ufffd", "").replace(" ", "") if expected.rewritten else text
