"""The reference sampler on worked examples, and the tests on unseeded draws."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm_spyre_tests._judge.draws import Draw, check_draws
from vllm_spyre_tests._reference.sampler import Sampler

from vllm_spyre_tests import Request
from vllm_spyre_tests._data.expected import Query

LOGITS = np.log([0.4, 0.3, 0.15, 0.1, 0.05]) + 2
EOS = [0]


def accepted(logits=LOGITS, history=(), noise=0.0, bad_words=(), race=None, last=False, **fields):
    request = Request(fields.pop("prompt", [4]), **fields)

    def accepts(token):
        query = Query(request=request, tokens=(*history, token), noise=noise, min_p_last=last)
        exponentials = None if race is None else lambda _: race
        return Sampler(query, EOS, bad_words, exponentials).choose(logits, len(history)).accepted

    return [token for token in range(len(logits)) if accepts(token)]


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({}, [0]),
        ({"noise": 0.15}, [0, 1]),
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
        ({"temperature": 1, "seed": 1, "race": np.array([1, 1, 1, 0.1, 1])}, [3]),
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
    logits, race = random.normal(size=8), random.exponential(size=8)
    rounded = logits + random.choice([-noise, noise], size=8) * 0.999
    for extra in ({}, {"race": race, "seed": 1}):
        drawn = accepted(rounded, **fields, **extra)
        assert drawn
        assert set(drawn) <= set(accepted(logits, noise=noise, **fields, **extra))


def draws(seed, power=1.0, shared=False, frozen=False):
    random = np.random.default_rng(seed)
    for position in range(80):
        mass = np.sort(np.exp(1.5 * random.normal(size=200)))[::-1]
        mass /= mass.sum()
        noise = random.exponential(size=(4, 200))
        for row in range(4):
            token = 0 if frozen else int((mass**power / noise[0 if shared else row]).argmax())
            yield Draw(row, position, position, token, mass[:token].sum(), mass[token], 0.002, "")


def test_right_draws_raise_no_alarm():
    assert not [finding for seed in range(40) for finding in check_draws(list(draws(seed)))]


@pytest.mark.parametrize(
    "fault", [{"power": 1.6}, {"power": 0.6}, {"shared": True}, {"frozen": True}]
)
def test_wrong_draws_are_caught(fault):
    assert all(list(check_draws(list(draws(seed, **fault)))) for seed in range(5))
