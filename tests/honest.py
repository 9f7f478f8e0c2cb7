"""Right outputs made by Hugging Face, for the judge's tests to spoil."""

from vllm_spyre_tests._data.cases import Case, Criteria
from vllm_spyre_tests._data.scenarios import Request
from vllm_spyre_tests._data.terms import Capability, Shapes
from vllm_spyre_tests._data.transcripts import Transcript
from vllm_spyre_tests._judge.transcript import Judge
from vllm_spyre_tests._runs.verdicts import verdict_of

FLOAT32 = Criteria(dtype="float32", capabilities=(Capability.RAW_LOGPROBS,))


def transcript(reference, text="The ferry left", **fields):
    request = Request(reference.encode(text), **fields)
    output = reference.greedy(request).but(prompt=request.prompt, finish_reason="length")
    assert len(output.tokens) == request.max_tokens
    return Transcript(requests=[request], outputs=[output])


def spoiled(original, **changes):
    return original.but(outputs=[original[0].but(**changes)])


def shifted(original, amount, position=None):
    steps = [
        {token: value + amount * (position in (None, at)) for token, value in step.items()}
        for at, step in enumerate(original[0].logprobs)
    ]
    return spoiled(original, logprobs=steps)


def case(reference, *transcripts, criteria=FLOAT32, **fields):
    names = {"id": "test_it[x]", "backend": "eager", "mode": "static", "model": "tiny-llama"}
    given = {"criteria": criteria, "weights": reference.weights, "transcripts": transcripts}
    return Case(**names | fields, shapes=Shapes(), **given)


def verdict(reference, *transcripts, criteria=FLOAT32, **fields):
    recorded = case(reference, *transcripts, criteria=criteria, **fields)
    return verdict_of(recorded, Judge(criteria, reference))
