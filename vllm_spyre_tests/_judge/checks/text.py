"""The text is what the tokenizer makes of the ids.

An unfinished last character may be left out. With a byte-fallback tokenizer, invalid bytes make
vLLM start its text stream again and drop some replacement characters (U+FFFD). For such an output,
those and spaces are left out of the comparison.
"""

import re

from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.endings import endings, was_cut_off
from vllm_spyre_tests._judge.evidence import Evidence, Result
from vllm_spyre_tests._records.expected import Expected
from vllm_spyre_tests._records.transcripts import Output

_MARKERS = re.compile(r"(?:\s|<[^<>]*>|\[[^\[\]]*\])*+")
"""Matches white space and tags such as `<think>`, which a reasoning parser drops."""


@check(codes=["text"], area="detokeniser")
def text(evidence: Evidence) -> Result | None:
    result = Result()
    for answer in evidence.answers:
        output, expected = answer.output, answer.expected
        if not (expected and expected.tokens) or answer.request.beam_search:
            continue  # Each version and entry point of vLLM decodes a beam's text in its own way.
        if answer.request.tools:  # The check `parse` judges that text.
            continue
        whole = "".join(token.piece for token in expected.tokens)
        ended = (len(output.tokens), output.finish_reason)
        possible = endings(answer, evidence.vocabulary.eos)
        texts = [text for e in possible if (e.length, e.reason) == ended for text in e.texts]
        if was_cut_off(answer):
            texts = [whole]  # The text of an aborted request may be any start of this.
            # With a ragged start, the prompt ends inside a character, so the first piece of text is
            # not defined.
            is_right = expected.ragged_start or _comparable(whole, expected).startswith(
                _comparable(output.text, expected)
            )
        elif texts or answer.request.constraint:
            texts = (texts or [whole]) if answer.request.detokenize else [""]
            is_right = any(_same(output.text, text, expected) for text in texts)
        else:
            continue  # The length or the finish reason is wrong, which the check `ending` reports.
        if output.reasoning is not None and not is_right:
            gaps = [
                g
                for text in texts
                if (g := _left_out(output, text, was_cut_off(answer))) is not None
            ]
            is_right = bool(gaps)
            if gaps and not any(_MARKERS.fullmatch(gap) for gap in gaps):
                result.reason = "the server's reasoning parser leaves out more than tags"
                continue
        result.tokens += len(output.tokens)
        if not is_right:
            text = f"the text is {output.text!r}, and its ids decode to {texts[0]!r}"
            result.fail(output, "text", text, got=output.text, expected=texts[0])
    if result.reason and not result.findings:
        return Result(reason=result.reason)
    return result if result.tokens else None


def _left_out(output: Output, whole: str, cut_off: bool) -> str | None:
    """Return what `whole` has besides the reasoning and the text, or None if it lacks either."""
    thought, said = (output.reasoning or "").strip(), output.text.strip()
    start = whole.find(thought)
    rest = whole[start + len(thought) :]
    if start < 0 or (at := rest.rfind(said)) < 0:
        return None
    return whole[:start] + rest[:at] + ("" if cut_off else rest[at + len(said) :])


def _same(got: str, right: str, expected: Expected) -> bool:
    if expected.ragged_start:
        first = next((token.piece for token in expected.tokens if token.piece), right)
        return _comparable(got, expected).endswith(_comparable(right[len(first) :], expected))
    return _comparable(got, expected) == _comparable(right, expected)


def _comparable(text: str, expected: Expected) -> str:
    """Remove replacement characters and spaces if the output has invalid bytes.

    After such bytes vLLM starts its stream again, and loses some of both.
    """
    return text.replace("\ufffd", "").replace(" ", "") if expected.rewritten else text
