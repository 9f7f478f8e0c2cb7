"""Beam search, in which vLLM asks the engine for one token at a time."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from vllm_spyre_tests._features.base import Feature
from vllm_spyre_tests._judge.declaring import check
from vllm_spyre_tests._judge.evidence import Answer, Evidence, Result
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import Output
from vllm_spyre_tests._vllm.hooks import HttpCall

_SCORE_TOLERANCE = 1e-4
"""Beams whose summed logprobs differ by no more than this are tied."""
_Scores = dict[tuple[int, ...], float]


@check(codes=["token.beam"], area="sampler")
def beams(evidence: Evidence) -> Result | None:
    """The beams are distinct and in order, and none was kept while a likelier one was dropped.

    Their text is not judged.
    """
    # This check trusts the engine's logprobs. Another check compares those with Hugging Face's.
    result = Result()
    searched = (answer for answer in evidence.answers if answer.request.beam_search)
    for _, group in itertools.groupby(searched, lambda answer: answer.output.request):
        answers = list(group)
        result.tokens += sum(len(answer.output.tokens) for answer in answers)
        for output, text, position in itertools.islice(_flaws(answers, evidence.vocabulary.eos), 1):
            result.fail(output, "token.beam", text, position)
    return result if result.tokens else None


def _flaws(answers: list[Answer], eos: Sequence[int]) -> Iterator[tuple[Output, str, int | None]]:
    """Yield what is wrong with the beams of one request. A beam that ends in EOS may come after a
    less likely one, since vLLM ranks by logprob over length and leaves that EOS out of the length.
    """
    outputs, width = [answer.output for answer in answers], answers[0].request.n
    scores = _candidate_scores(outputs)
    for ahead, behind in itertools.combinations(outputs, 2):
        if ahead.tokens == behind.tokens:
            yield behind, f"it is the same beam as sample {ahead.sample}", None
        if (
            scores[behind.tokens] > scores[ahead.tokens] + _SCORE_TOLERANCE
            and behind.tokens[-1] not in eos
        ):
            yield behind, f"it is likelier than sample {ahead.sample}, and comes after it", None
    for output in outputs:
        for length in range(1, len(output.tokens) + 1):
            score = scores[output.tokens[:length]]
            rivals = (ids for ids in scores if len(ids) == length and ids[-1] not in eos)
            if (better := sum(scores[ids] > score + _SCORE_TOLERANCE for ids in rivals)) >= width:
                text = f"it stayed among {width} beams, though {better} others were likelier"
                yield output, text, length - 1


def _candidate_scores(outputs: list[Output]) -> _Scores:
    """Return the summed logprob of each way in which a prefix of a returned beam could go on."""
    scores: _Scores = {(): 0.0}
    for output in outputs:
        for length, step in enumerate(output.logprobs or ()):
            start = output.tokens[:length]
            scores |= {(*start, token): scores[start] + value for token, value in step.items()}
    return scores


class BeamSearch(Feature):
    """As over HTTP, `n` is the number of beams, and each beam comes back as a sample."""

    checks = (beams,)

    def http(self, request: Request, call: HttpCall) -> None:
        if request.beam_search:
            call.params["use_beam_search"] = True

    def run_offline(
        self, llm: Any, requests: Sequence[Request], heartbeat: Callable[[], None]
    ) -> list[Output] | None:
        """Run beam searches, in one call for each `phase` (request group), width and length."""
        if not requests[0].beam_search:
            return None
        from vllm.sampling_params import BeamSearchParams

        calls: dict[tuple[int, int, int], list[int]] = {}
        for index, request in enumerate(requests):
            calls.setdefault((request.phase, request.n, request.max_tokens), []).append(index)
        outputs = []
        for (_, width, max_tokens), indices in sorted(calls.items()):
            heartbeat()
            prompts = [{"prompt_token_ids": list(requests[index].prompt)} for index in indices]
            params = BeamSearchParams(beam_width=width, max_tokens=max_tokens, ignore_eos=True)
            for index, result in zip(indices, llm.beam_search(prompts, params), strict=True):
                for sample, beam in enumerate(result.sequences):
                    outputs.append(_output_of(beam, index, sample, len(requests[index].prompt)))
        return outputs

    def why_not_locatable(self, spec: EngineSpec, requests: Sequence[Request]) -> str | None:
        if any(request.beam_search for request in requests):
            return "the kit cannot follow beams through a model"
        return None

    def fits_in_a_script(self, spec: EngineSpec, requests: Sequence[Request]) -> bool:
        return not any(request.beam_search for request in requests)


def _output_of(beam: Any, index: int, sample: int, prompt_length: int) -> Output:
    return Output(
        request=index,
        sample=sample,
        prompt=beam.tokens[:prompt_length],
        tokens=beam.tokens[prompt_length:],
        logprobs=tuple({t: entry.logprob for t, entry in step.items()} for step in beam.logprobs),
        finish_reason=beam.finish_reason or "length",
    )
