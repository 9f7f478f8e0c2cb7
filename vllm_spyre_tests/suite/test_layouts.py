"""The same weights give the same answers, however their publisher has saved them. A layout is one
such way to save a model's folder, such as with sharded weights or in Mistral's format.
`_models/layouts.py` describes each.
"""

import pytest

from vllm_spyre_tests import Request
from vllm_spyre_tests.suite._inputs import NATURAL

pytestmark = [pytest.mark.startup, pytest.mark.vllm_layouts]
_REQUIRED = (
    *("sharded", "bin", "bfloat16", "untied", "stray_params", "original_params"),
    *("vocab_and_merges", "sentencepiece", "hub_cache", "odd_path"),
)
_MISTRAL_ERROR_WORDS = ["mistral", "params.json", "consolidated", "tekken"]
_OPTIONAL = {
    "mistral_alone": [*_MISTRAL_ERROR_WORDS, "config.json"],
    "mistral_beside": _MISTRAL_ERROR_WORDS,
    "mistral3_beside": _MISTRAL_ERROR_WORDS,
    "tekken": _MISTRAL_ERROR_WORDS,
    "own_code": ["remote code", "custom code", "auto_map"],
    "gptq": ["gptq", "quantization", "quantized", "weight bits"],
}
"""A plugin may refuse to load these layouts, if its error has one of the listed words."""
_AMBIGUOUS = ("stray_params", "original_params", "mistral3_beside")
"""These files suggest two formats, and `vllm serve` may pick one as it parses its flags."""
_PLAIN = [name for name in (*_REQUIRED, *_OPTIONAL) if name not in _AMBIGUOUS]


def each_of(names):
    tables = [{"layout": name, "may_refuse": _OPTIONAL.get(name, ())} for name in names]
    return pytest.mark.vllm_engine(each=tables)


@pytest.fixture
def requests(prompts):
    """Make requests that are sent as text, so that the engine's tokenizer is judged too."""
    return [Request(prompts.encode(text), text=text, max_tokens=6) for text in NATURAL[:3]]


@each_of([*_PLAIN, *_AMBIGUOUS[:2]])
def test_layout(engine, requests):
    engine.verify(requests)


@each_of(_AMBIGUOUS)
@pytest.mark.server
def test_layout_through_the_server(engine, requests):
    engine.verify(requests)


@each_of(_AMBIGUOUS[2:])
@pytest.mark.slow
def test_layout_with_a_vision_tower(engine, requests):
    engine.verify(requests)


@each_of(_PLAIN)
@pytest.mark.slow
@pytest.mark.server
def test_layout_of_one_format_through_the_server(engine, requests):
    engine.verify(requests)
