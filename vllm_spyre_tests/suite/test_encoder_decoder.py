"""An encoder-decoder model matches Hugging Face, with a default, empty or custom decoder prompt."""

import pytest

from vllm_spyre_tests import Request
from vllm_spyre_tests.suite._inputs import NATURAL

pytestmark = pytest.mark.encoder_decoder
_DECODER_PROMPTS = {"absent": None, "empty": "", "custom": "In short, the"}


@pytest.fixture
def sources(prompts):
    """Give the encoder's texts: two paragraphs and two short lines."""
    return (*prompts.corpus.split("\n\n")[:2], *NATURAL[::2])


@pytest.fixture
def ask(engine, prompts):
    """Give a function that makes a request, whose `prompt` is the one that vLLM should build."""

    def request(source, decoder_text=None, **fields):
        given = None if decoder_text is None else prompts.encode(decoder_text)
        expected = prompts.decoder_prompt(given)
        return Request(
            expected, encoder_prompt=prompts.encode(source), decoder_prompt=given, **fields
        )

    return request


@pytest.mark.parametrize("decoder_prompt", _DECODER_PROMPTS)
def test_decoder_prompt(engine, ask, sources, decoder_prompt):
    text = _DECODER_PROMPTS[decoder_prompt]
    transcript = engine.verify(ask(source, text, max_tokens=64) for source in sources)
    assert [out.prompt for out in transcript.outputs] == [r.prompt for r in transcript.requests], (
        "the engine should have reported each decoder prompt"
    )


def test_sources_join_and_leave(engine, ask, sources):
    """Requests start and end at staggered steps, and each must keep attending to its own source."""
    texts = list(_DECODER_PROMPTS.values())
    transcript = engine.verify(
        ask(source, texts[n % 3], max_tokens=6 + 5 * n % 14, arrives_at=2 * n, ignore_eos=n % 2)
        for n, source in enumerate(sources * 2)
    )
    engine.inconclusive("no two requests decoded in one step", unless=transcript.largest_batch > 1)


@pytest.mark.multi
def test_sharded_encoder_decoder(engine, ask, sources):
    pairs = zip(sources, _DECODER_PROMPTS.values(), strict=False)
    engine.verify(ask(source, text, max_tokens=64) for source, text in pairs)
