"""A right beam search passes, and each way of keeping the wrong beams is found."""

import pytest

from tests import honest
from vllm_spyre_tests import Output, Request, Transcript
from vllm_spyre_tests._records import Query


def searched(reference, keep):
    """`keep` takes the candidates of a step, the likeliest first."""
    request = Request(reference.encode("The ferry"), beam_search=True, n=3, max_tokens=4)
    beams = [((), (), 0.0)]
    for _ in range(request.max_tokens):
        candidates = []
        for tokens, steps, score in beams:
            (expected,) = reference.expect(
                [Query(request=Request(request.prompt), tokens=[*tokens, 0])]
            )
            step = dict(list(expected.tokens[-1].logprobs.items())[: request.logprobs])
            candidates += [((*tokens, t), (*steps, step), score + v) for t, v in step.items()]
        beams = keep(sorted(candidates, key=lambda beam: -beam[2]))
    outputs = [
        Output(request=0, sample=n, tokens=tokens, logprobs=steps, finish_reason="length")
        for n, (tokens, steps, _) in enumerate(beams)
    ]
    return Transcript(requests=[request], outputs=outputs)


def test_the_likeliest_beams_pass(tiny):
    result = honest.verdict(tiny, searched(tiny, lambda beams: beams[:3]))
    assert (result.outcome, honest.answers(result)["beams"]) == ("passed", "holds")


@pytest.mark.parametrize(
    "keep",
    [
        pytest.param(lambda beams: beams[1:4], id="the best is dropped"),
        pytest.param(lambda beams: beams[2::-1], id="out of order"),
        pytest.param(lambda beams: [beams[0], *beams[:2]], id="one twice"),
    ],
)
def test_other_beams_fail(tiny, keep):
    assert honest.verdict(tiny, searched(tiny, keep)).codes == ("token.beam",)


def test_beam_search_goes_with_nothing_else():
    beams = Request([1], beam_search=True, n=2)
    with pytest.raises(ValueError, match="does not go with top_k"):
        beams.but(top_k=3)
    with pytest.raises(ValueError, match="shares no scenario"):
        Transcript(requests=[beams, Request([1])])
