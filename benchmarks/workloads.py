"""Tests that `benchmarks.precision` runs: many tokens, on inputs that the suite does not have."""

import os
import random

import pytest

from vllm_spyre_tests import Capability, Engine, Prompts, Request

FIRST, COUNT = (int(os.environ.get(f"PRECISION_{name}", "1")) for name in ("FIRST", "COUNT"))
pytestmark = pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))


def _requests(engine: Engine, prompts: Prompts, seed: int) -> list[Request]:
    """Running text and shuffled text, short and long, greedy and sampled, with few and many logprobs."""
    draw, requests = random.Random(seed), []
    text = prompts.encode(prompts.corpus, special=False)
    for row in range(engine.slots):
        tokens = min(draw.choice([8, 60, 60, 120]), engine.room(1))
        longest = min(engine.longest_prompt(tokens), draw.choice([12, 12, 60, 60, 60, 300]))
        prompt = prompts.of_length(draw.randint(2, longest))
        if draw.random() < 0.5:
            start = draw.randrange(len(text) - len(prompt))
            prompt = (prompt[0], *text[start : start + len(prompt) - 1])
        request = Request(
            prompt,
            max_tokens=tokens,
            logprobs=draw.choice([*[20] * 6, 5, 5, 1, None]),
            arrives_at=row,
        )
        if draw.random() < (0.6 if engine.has(Capability.RAW_LOGPROBS) else 0.2):
            request = request.but(
                temperature=draw.choice([0.3, 1.0, 1.5]),
                seed=draw.choice([None, seed * 100 + row]),
                top_k=draw.choice([0, 0, 8, 50]),
                top_p=draw.choice([1.0, 1.0, 0.9]),
                repetition_penalty=draw.choice([1.0, 1.0, 1.3]),
            )
        requests.append(request)
    return requests


def test_decoder(engine: Engine, prompts: Prompts, seed: int) -> None:
    engine.run(_requests(engine, prompts, seed))


@pytest.mark.encoder_decoder
def test_encoder_decoder(engine: Engine, prompts: Prompts, seed: int) -> None:
    start = prompts.decoder_prompt(None)
    engine.run(
        r.but(prompt=start, encoder_prompt=r.prompt) for r in _requests(engine, prompts, seed)
    )
