"""Outputs made from Hugging Face's numbers, right or wrong on purpose, for the judge's tests."""

import numpy as np

from vllm_spyre_tests import Capability, Output, Request, Shapes, Transcript
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge import Judge, verdict_of
from vllm_spyre_tests._records import Claims, Query, Recording

FLOAT32 = Claims(dtype="float32", capabilities=(Capability.RAW_LOGPROBS,))


def transcript(reference, text="The ferry left", **fields):
    request = Request(reference.encode(text), **fields)
    output = reference.greedy(request).but(prompt=request.prompt, finish_reason="length")
    assert len(output.tokens) == request.max_tokens
    return Transcript(requests=[request], outputs=[output])


def written(reference, requests, pick, distort=lambda row: row):
    """`pick` takes a tiny model's logprobs, after `distort`, and the tokens so far."""
    outputs = []
    for index, request in enumerate(requests):
        tokens, steps = [], []
        while len(tokens) < request.max_tokens:
            query = Query(request=Request(request.prompt, temperature=1), tokens=[*tokens, 0])
            listed = reference.expect([query])[0].tokens[-1].logprobs
            row = distort(np.array([listed[token] for token in range(len(listed))]))
            row -= np.logaddexp.reduce(row)
            tokens.append(int(pick(row, tokens)))
            top = np.argsort(-row)[: request.logprobs or 0].tolist()
            steps.append({token: row[token] for token in (tokens[-1], *top)})
        text = reference.decode(tokens, skip_special=True).rstrip("\ufffd")
        logprobs = None if request.logprobs is None else steps
        outputs.append(
            Output(
                request=index, tokens=tokens, logprobs=logprobs, text=text, finish_reason="length"
            )
        )
    return Transcript(requests=requests, outputs=outputs)


def greedily(row, _):
    return row.argmax()


def at_temperature(temperature, seed=0):
    random = np.random.default_rng(seed)
    return lambda row, _: (row / temperature + random.gumbel(size=len(row))).argmax()


def spoiled(original, **changes):
    return original.but(outputs=[original[0].but(**changes), *original.outputs[1:]])


def asking(original, **changes):
    """The same output, as the answer to another request."""
    return original.but(requests=[original.requests[0].but(**changes), *original.requests[1:]])


def with_a_refusal(original, **changes):
    """The same transcript, and a second request with these changes, which the engine refused."""
    refusal = Output(request=1, refusal="ValueError: not here")
    asked = original.requests[0].but(**changes)
    return original.but(requests=[*original.requests, asked], outputs=[*original.outputs, refusal])


def shifted(original, amount, position=None):
    steps = [
        {
            token: value + amount if position in (None, at) else value
            for token, value in step.items()
        }
        for at, step in enumerate(original[0].logprobs)
    ]
    return spoiled(original, logprobs=steps)


def case(reference, *transcripts, claims=FLOAT32, **fields):
    names = {"id": "test_it[x]", "backend": "eager", "mode": "static", "model": "tiny-llama"}
    given = {"claims": claims, "weights": reference.weights, "transcripts": transcripts}
    return Recording(**names | fields, shapes=Shapes(), **given)


def verdict(reference, *transcripts, claims=FLOAT32, **fields):
    recorded = case(reference, *transcripts, claims=claims, **fields)
    return verdict_of(recorded, Judge(claims, reference, FEATURES), FEATURES)


def answers(result):
    return {check.name: check.answer for check in result.checks}
