"""Embeddings and scores are those of sentence-transformers, whatever shares their batch."""

import functools

import pytest

from vllm_spyre_tests import Capability, Request, requires
from vllm_spyre_tests.suite._inputs import NATURAL, pooling_request

pytestmark = pytest.mark.vllm_pooling


@pytest.fixture
def ask(engine, prompts):
    """Give a function that makes a request from a text, or from a number of tokens.

    The latter takes its words from the kit's corpus, beginning at word `start`.
    """
    return functools.partial(pooling_request, engine, prompts)


@pytest.mark.vllm_order("early")
def test_natural_texts(engine, ask):
    engine.verify(map(ask, (*NATURAL[:2], "Café “東京”", "The ferry leaves at six.")))


def test_one_text(engine, ask):
    engine.verify([ask("Apples")])


def test_part_filled_and_overfull_batches(engine, ask):
    # `slots` is `max_num_seqs`. Each size is a phase, and phases run one after another.
    sizes = (max(1, engine.slots - 1), 2 * engine.slots + 1)
    engine.verify(
        ask(14 + 5 * row % 30, start=9 * row, phase=phase)
        for phase, size in enumerate(sizes)
        for row in range(size)
    )


def test_mixed_lengths(engine, ask):
    longest = min(engine.longest_prompt(), 256)
    lengths = (longest, 12, longest // 2 + 1, 20, longest - 1)
    engine.verify(ask(length, start=length) for length in lengths)


@requires(Capability.WARMUP_SHAPES)
def test_every_pooling_shape_in_full(engine, ask):
    """Each (prompt length, new tokens, batch size) that warm-up compiles gets a full batch."""
    shapes = engine.shapes.warmup
    transcript = engine.verify(
        ask(length - row % 2, start=row, phase=phase)
        for phase, (length, _, batch) in enumerate(shapes)
        for row in range(batch)
    )
    engine.inconclusive(
        "no input filled one of the warm-up shapes",
        unless={length for length, _, _ in shapes} <= {len(r.prompt) for r in transcript.requests},
    )


long_inputs = pytest.mark.vllm_engine(
    name="2k", shapes={"slots": 2, "context": 2176, "warmup": [(64, 1, 2), (2176, 1, 2)]}
)
"""A warm-up shape is (prompt length, new tokens, batch size). The small one is for the calibration,
the kit's own short requests that measure the engine's rounding error. They would otherwise be
padded to the large shape.
"""


@pytest.mark.pressure
@long_inputs
def test_inputs_of_hundreds_of_tokens(engine, ask):
    """Both inputs are mostly padding, and their lengths lie just past a power of two."""
    engine.verify(ask(length, start=length % 50) for length in (530, 1040))


@pytest.mark.pressure
@long_inputs
def test_inputs_of_thousands_of_tokens(engine, ask):
    transcript = engine.verify(ask(length, start=length % 50) for length in (2170, 12))
    engine.inconclusive(
        "no input had over 2,048 tokens", unless=len(transcript.requests[0].prompt) > 2048
    )


@pytest.mark.server
def test_pooling_over_http(engine, ask):
    lengths = (12, 60, 33, 20, 47)
    engine.verify([*(ask(n, start=n) for n in lengths), ask("Café “東京”")])


@requires(Capability.WARMUP_SHAPES)
def test_a_batch_skips_what_does_not_fit(engine, ask):
    """The long text would need a shape with a smaller batch, so the texts after it go first."""
    shapes = engine.shapes.warmup
    (short, _, wide), (long, _, narrow) = max(shapes, key=lambda shape: shape[2]), max(shapes)
    if long == short or wide <= narrow:
        pytest.skip("the longest warm-up shape also has the largest batch")
    lengths = [*[14] * narrow, short + 5, 20, short + 1, *[17] * wide]
    transcript = engine.verify(ask(length, start=row) for row, length in enumerate(lengths))
    engine.inconclusive("the kit saw no batch", unless=transcript.steps, unreadable="scheduler")


def with_and_without_activation(engine, ask, interface):
    """The rows of one batch differ in their parameters."""
    engine.need_field(f"{interface}.use_activation")
    engine.verify(ask(14 + row, start=row, use_activation=row != 1) for row in range(3))


def test_use_activation(engine, ask):
    with_and_without_activation(engine, ask, "PoolingParams")


@pytest.mark.server
def test_use_activation_over_http(engine, ask):
    is_scoring = engine.kind == "scoring"
    with_and_without_activation(
        engine, ask, "ScoreTextRequest" if is_scoring else "EmbeddingCompletionRequest"
    )


@pytest.mark.scoring
@pytest.mark.parametrize("call", ["encode", "classify"])
def test_single_texts_are_classified(engine, prompts, call):
    """No token types come with these, so the engine must work them out."""
    engine.need_field("PoolingParams.use_activation")
    fields = {"extra_fields": {"task": "classify"}} if call == "encode" else {}
    engine.verify(
        Request(prompts.encode(text), text=text, use_activation=False, **fields)
        for text in ("Apples", NATURAL[0])
    )


@pytest.mark.embedding
@pytest.mark.vllm_engine(name="matryoshka", engine_args={"hf_overrides": {"is_matryoshka": True}})
def test_dimensions(engine, ask):
    rows = [{"dimensions": 24}, {}, {"dimensions": 7}]
    engine.verify(ask(14 + row, start=row, **fields) for row, fields in enumerate(rows))
