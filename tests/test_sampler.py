"""The reference sampler on worked examples, and the tests on unseeded draws."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests import honest
from vllm_spyre_tests import Capability, Output, Request
from vllm_spyre_tests._judge import Answer, Draw, Drawn, TokenStep, choose, distribution_findings
from vllm_spyre_tests._records import Expected, ExpectedToken
from vllm_spyre_tests._reference import grouped_tail

LOGITS = np.log([0.4, 0.3, 0.15, 0.1, 0.05]) + 2
EOS = [0]


def accepted(
    logits=LOGITS,
    history=(),
    noise=0.0,
    bad_words=(),
    seed_noise=None,
    last=False,
    reported=None,
    tail=(),
    **fields,
):
    request = Request(fields.pop("prompt", [4]), bad_words=["a"] * len(bad_words), **fields)
    normaliser = np.logaddexp.reduce([*logits, *tail])
    expected = ExpectedToken(
        logprobs=dict(enumerate(logits - normaliser)),
        normaliser=normaliser,
        tail=grouped_tail(np.array(tail) - normaliser),
        seed_noise=() if seed_noise is None else tuple(np.log(seed_noise)),
    )
    bounds = dict.fromkeys(["bound", "worst_logprob_bound", "normaliser_bound"], noise)

    def accepts(token):
        output = Output(request=0, tokens=(*history, token))
        answer = Answer(request=request, output=output, expected=Expected(bad_words=bad_words))
        step = TokenStep(
            position=len(history),
            token=token,
            reported=reported or {},
            expected=expected,
            noise_factor=1,
            **bounds,
        )
        return choose(answer, step, EOS, last).allowed

    return [token for token in range(len(logits)) if accepts(token)]


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({}, [0]),
        ({"noise": 0.15}, [0, 1]),
        ({"noise": 1, "reported": {0: -1.11, 1: -1.101}, "logprobs": 2}, [1]),
        ({"noise": 1, "reported": {0: -1.11, 1: -1.11}, "logprobs": 2}, [0, 1, 2]),
        ({"noise": 1, "reported": {0: -1.4, 1: -0.9}, "logprobs": 2}, [1]),
        ({"reported": {0: -1.0078125, 1: -1.0}, "logprobs": 2}, [0, 1]),  # a tie in bfloat16
        ({"temperature": 1}, [0, 1, 2, 3, 4]),
        ({"temperature": 1, "top_k": 2}, [0, 1]),
        ({"temperature": 1, "top_p": 0.69}, [0, 1]),
        ({"temperature": 1, "top_p": 0.71}, [0, 1, 2]),
        ({"temperature": 1, "top_p": 0.6999, "noise": 1e-3}, [0, 1, 2]),
        ({"temperature": 1, "top_p": 0.01}, [0]),
        ({"temperature": 1, "top_k": 2, "top_p": 0.55}, [0]),
        ({"temperature": 1, "min_p": 0.3}, [0, 1, 2]),
        ({"temperature": 0.5, "min_p": 0.3}, [0, 1]),
        ({"temperature": 1, "min_p": 0.5, "top_p": 0.55}, [0]),
        ({"temperature": 1, "min_p": 0.5, "top_p": 0.55, "last": True}, [0, 1]),
        ({"logit_bias": {2: 1.1}}, [2]),
        ({"allowed_token_ids": [3, 4]}, [3]),
        ({"min_tokens": 1}, [1]),
        ({"min_tokens": 1, "history": [3]}, [0]),
        ({"min_tokens": 1, "stop_token_ids": [1]}, [2]),
        ({"bad_words": [[0]]}, [1]),
        ({"bad_words": [[3, 0]], "history": [2]}, [0]),
        ({"bad_words": [[3, 0]], "history": [3]}, [1]),
        ({"repetition_penalty": 1.5, "prompt": [0]}, [1]),
        ({"presence_penalty": 2, "prompt": [0]}, [0]),
        ({"presence_penalty": 0.2, "history": [0, 0]}, [0]),
        ({"frequency_penalty": 0.2, "history": [0, 0]}, [1]),
        ({"temperature": 1, "seed": 1, "seed_noise": np.array([1, 1, 1, 0.1, 1])}, [3]),
    ],
)
def test_worked_examples(fields, tokens):
    assert accepted(**fields) == tokens


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    seed=st.integers(0, 10**6),
    noise=st.sampled_from([1e-3, 0.05, 0.5]),
    temperature=st.sampled_from([0.3, 1.0, 2.0]),
    top_k=st.sampled_from([0, 1, 3]),
    top_p=st.sampled_from([1.0, 0.9, 0.5, 0.1]),
    min_p=st.sampled_from([0.0, 0.2]),
)
def test_whatever_noise_could_cause_is_accepted(seed, noise, **fields):
    random = np.random.default_rng(seed)
    logits, seed_noise = random.normal(size=8), random.exponential(size=8)
    rounded = logits + random.choice([-noise, noise], size=8) * 0.999
    for extra in ({}, {"seed_noise": seed_noise, "seed": 1}):
        drawn = accepted(rounded, **fields, **extra)
        assert drawn
        assert set(drawn) <= set(accepted(logits, noise=noise, **fields, **extra))


@settings(derandomize=True, max_examples=5, deadline=None, database=None)
@given(
    seed=st.integers(0, 10**6),
    temperature=st.sampled_from([0.5, 2.0]),
    top_k=st.sampled_from([0, 30]),
    top_p=st.sampled_from([0.9, 0.5]),
)
def test_a_grouped_tail_loses_no_token_and_adds_few(seed, **fields):
    logits = np.sort(np.random.default_rng(seed).normal(size=400))[::-1]
    exact = {token for token in accepted(logits, **fields) if token < 40}
    grouped = set(accepted(logits[:40], tail=logits[40:], **fields))
    assert exact <= grouped
    assert len(grouped - exact) <= 1


def draws(seed, power=1.0, shared=False, frozen=False):
    random = np.random.default_rng(seed)
    for position in range(80):
        mass = np.sort(np.exp(1.5 * random.normal(size=200)))[::-1]
        mass /= mass.sum()
        noise = random.exponential(size=(4, 200))
        for row in range(4):
            token = 0 if frozen else int((mass**power / noise[0 if shared else row]).argmax())
            draw = Draw(
                before=mass[:token].sum(),
                mass=mass[token],
                after=mass[token + 1 :].sum(),
                slack=0.002,
                sharp=True,
            )
            yield Drawn(draw=draw, token=token, row=row, position=position, step=position)


def test_right_draws_raise_no_alarm():
    assert not [
        finding for seed in range(40) for finding in distribution_findings(list(draws(seed)))
    ]


@pytest.mark.parametrize(
    "fault", [{"power": 1.6}, {"power": 0.6}, {"shared": True}, {"frozen": True}]
)
def test_wrong_draws_are_caught(fault):
    assert all(list(distribution_findings(list(draws(seed, **fault)))) for seed in range(5))


def test_a_cold_row_that_is_sampled_hot_fails(tiny):
    cold = [Request([1, 2], temperature=0.05, max_tokens=6)]
    right = honest.written(tiny, cold, honest.at_temperature(0.05))
    assert honest.verdict(tiny, right).outcome == "passed"
    for seed in range(5):
        hot = honest.written(tiny, cold, honest.at_temperature(2.0, seed))
        assert honest.verdict(tiny, hot).findings == ("distribution",)


def test_seeded_draws_are_judged_without_replay(tiny):
    seeded = [Request([1, 2], temperature=1.0, seed=3, max_tokens=12)]
    least_likely = honest.written(tiny, seeded, lambda row, _: row.argmin())
    assert honest.verdict(tiny, least_likely).findings == ("distribution",)

    right = honest.written(tiny, seeded, honest.at_temperature(1.0))
    twins = right.but(requests=seeded * 9, outputs=[right[0].but(request=n) for n in range(9)])
    assert honest.answers(honest.verdict(tiny, twins)).items() >= {
        ("seeds", "holds"),
        ("draws", "holds"),
    }
    apart = honest.written(tiny, seeded * 2, honest.at_temperature(1.0))
    assert honest.answers(honest.verdict(tiny, apart))["seeds"] == "fails"


def test_a_seed_of_minus_one_is_no_seed(tiny):
    requests = [Request([1, 2], temperature=1.0, seed=-1, max_tokens=4)] * 2
    drawn = honest.written(tiny, requests, honest.at_temperature(1.0))
    replayed = honest.FLOAT32.but(capabilities=[Capability.SEEDED_REPLAY])
    assert honest.verdict(tiny, drawn, claims=replayed).outcome == "passed"
