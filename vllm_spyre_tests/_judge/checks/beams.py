"""The beams are distinct and in order, and none was kept while a likelier one was dropped.

Their text is not judged.
"""

import itertools
from collections.abc import Iterator, Sequence

from vllm_spyre_tests._judge.evidence import Answer, Evidence, Result
from vllm_spyre_tests._judge.registry import check
from vllm_spyre_tests._records.transcripts import Output

_SAME = 1e-4
_Scores = dict[tuple[int, ...], float]


@check(codes=["token.beam"], area="sampler")
def beams(evidence: Evidence) -> Result | None:
    """It goes by the engine's own logprobs, which `arithmetic` holds to the model's."""
    result = Result()
    searched = (answer for answer in evidence.answers if answer.request.beam_search)
    for _, group in itertools.groupby(searched, lambda answer: answer.output.request):
        answers = list(group)
        result.tokens += sum(len(answer.output.tokens) for answer in answers)
        for output, text, position in itertools.islice(_flaws(answers, evidence.vocabulary.eos), 1):
            result.fail(output, "token.beam", text, position)
    return result if result.tokens else None


def _flaws(answers: list[Answer], eos: Sequence[int]) -> Iterator[tuple[Output, str, int | None]]:
    """vLLM leaves a last EOS out of a beam's length, so such a beam's rank is not held against it."""
    outputs, width = [answer.output for answer in answers], answers[0].request.n
    scores = _candidates(outputs)
    for ahead, behind in itertools.combinations(outputs, 2):
        if ahead.tokens == behind.tokens:
            yield behind, f"it is the same beam as sample {ahead.sample}", None
        if scores[behind.tokens] > scores[ahead.tokens] + _SAME and behind.tokens[-1] not in eos:
            yield behind, f"it is likelier than sample {ahead.sample}, and comes after it", None
    for output in outputs:
        for length in range(1, len(output.tokens) + 1):
            own = scores[output.tokens[:length]]
            rivals = (ids for ids in scores if len(ids) == length and ids[-1] not in eos)
            if (better := sum(scores[ids] > own + _SAME for ids in rivals)) >= width:
                text = f"it stayed among {width} beams, though {better} others were likelier"
                yield output, text, length - 1


def _candidates(outputs: list[Output]) -> _Scores:
    """The summed logprob of each way in which the start of a returned beam could have gone on."""
    scores: _Scores = {(): 0.0}
    for output in outputs:
        for length, step in enumerate(output.logprobs or ()):
            start = output.tokens[:length]
            scores |= {(*start, token): scores[start] + value for token, value in step.items()}
    return scores
