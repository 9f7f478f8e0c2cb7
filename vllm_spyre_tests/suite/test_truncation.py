"""With `truncate_prompt_tokens`, the engine answers as if it had only the prompt's end."""

import pytest

from vllm_spyre_tests import Request
from vllm_spyre_tests.suite._inputs import SHORT


@pytest.fixture
def requests(engine, prompts):
    """Make prompts that lose one id, keep one id, start above `max_model_len`, or stay whole."""
    sizes = [(SHORT + 1, SHORT), (SHORT, 1), (engine.shapes.context + 9, SHORT), (SHORT, SHORT + 1)]
    return [Request(prompts.of_length(sent), truncate_prompt_tokens=kept) for sent, kept in sizes]


def test_truncated_prompts(engine, requests):
    engine.verify(requests)


@pytest.mark.server
def test_truncated_prompts_over_http(engine, requests):
    engine.verify(request.but(stream=n % 2) for n, request in enumerate(requests))
