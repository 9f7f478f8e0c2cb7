"""An engine that is started as users start it can serve the context and the batch that it offers.

Such a bare engine gets its model and nothing else: no sizes, no dtype, and only the variables that
choose the backend and its mode. The kit reads back what it chose, and sends a request that fills
the whole context. `-m startup` repeats the start with one flag at a time. The mode and dtype in such
a test's id are those that the kit would otherwise have set, and the report has the ones that ran. A
model whose own sizes are too large for a test gets the arguments in its setting `bare_args`.

An engine may choose a smaller size than the model declares or a flag asks for, but it must log the
size's name and the new value, in a line that is a warning or has a word such as "capped". The
engine may also refuse a chunk size (`max_num_batched_tokens`), a block size or a dtype, with an
error that names it.

These tests use the `tiny-narrow` models: a decoder with a context of 2,048 tokens, an embedding
model and a cross-encoder with 512, and as `slow` a multimodal model and a decoder with 40,960. On CPU
they skip if memory could not hold a whole context for each of 256 slots (`max_num_seqs`), or the
attention scores of a prefill that has no chunks.
"""

import pytest

from vllm_spyre_tests import Image, Request
from vllm_spyre_tests.suite._inputs import SHORT, pooling_request

# `vllm_bare` only tells the plan which engines get these tests. `bare=True` changes how they start.
pytestmark = [pytest.mark.startup, pytest.mark.vllm_bare]
_MAX_SLOTS_FILLED = 4
"""A test fills the batch only if the slots (`max_num_seqs`) are this few, since a plugin may pad
each prompt to a chunk (`max_num_batched_tokens`) of thousands of tokens.
"""


def flag(name, value, may_refuse=()):
    """Describe an engine with one flag. It may refuse to start if its error has one of the words in
    `may_refuse`.
    """
    return {"name": name, "engine_args": {name: value}, "may_refuse": may_refuse}


_SIZES = [
    flag("max_model_len", 384),
    flag("max_num_seqs", 3),
    flag("max_num_batched_tokens", 192, may_refuse=["max_num_batched_tokens"]),
]
_OTHERS = [
    flag("block_size", 32, may_refuse=["block_size"]),
    flag("dtype", "float16", may_refuse=["float16"]),
    flag("enable_prefix_caching", False),
]
every_flag = pytest.mark.vllm_engine(bare=True, each=[*_SIZES, *_OTHERS])
size_flags = pytest.mark.vllm_engine(bare=True, each=_SIZES)
no_flag = pytest.mark.vllm_engine(bare=True)


def verify_up_to_the_limits(engine, prompts):
    """Verify the longest input that fits, several short ones, and an image if supported."""
    count = engine.slots + 1 if engine.slots <= _MAX_SLOTS_FILLED else 2
    if engine.kind in ("embedding", "scoring"):
        lengths = [engine.shapes.context, *range(14, 14 + count)]
        engine.verify(  # Each text begins at another place in the corpus.
            pooling_request(engine, prompts, length, start=n) for n, length in enumerate(lengths)
        )
        return
    longest = engine.longest_prompt()
    requests = [Request(prompts.of_length(longest), max_tokens=engine.room(longest))]
    tokens = min(engine.room(SHORT), 4)
    requests += [
        Request(prompts.of_length(SHORT), max_tokens=tokens, phase=1) for _ in range(count)
    ]
    if engine.facts.multimodal:
        images = [Image(seed=1, width=32, height=32)]
        # If there is room, words in place of the dots make the prompt a whole number of chunks.
        multiple = engine.shapes.chunk if engine.room(engine.shapes.chunk) >= tokens else 1
        messages = prompts.filled("...<image>", images, multiple)
        if engine.room(len(prompt := prompts.chat(messages, images))) >= tokens:
            requests.append(
                Request(prompt, messages=messages, images=images, max_tokens=tokens, phase=2)
            )
    engine.verify(requests)


@no_flag
def test_bare_start(engine, prompts):
    verify_up_to_the_limits(engine, prompts)


@no_flag
@pytest.mark.server
def test_bare_server(engine, prompts):
    verify_up_to_the_limits(engine, prompts)


@no_flag
@pytest.mark.multi
def test_bare_sharded_start(engine, prompts):
    verify_up_to_the_limits(engine, prompts)


@no_flag
def test_less_than_was_asked_is_told(engine):
    """If the engine makes a size smaller than was asked for, its log must say so."""
    engine.inspect("sizes")


@no_flag
@pytest.mark.server
def test_less_than_was_asked_is_told_by_the_server(engine):
    engine.inspect("sizes")


@pytest.mark.embedding
@pytest.mark.scoring
@pytest.mark.vllm_engine(saved_as="hub")
def test_a_pooler_loads_the_pinned_revision(engine, prompts):
    """The model is a Hub id whose `main` has other weights."""
    engine.verify([pooling_request(engine, prompts, SHORT + 2)])


@pytest.mark.slow
class TestOneFlag:
    """The same tests, on engines that are given one flag each."""

    @every_flag
    def test_bare_start(self, engine, prompts):
        verify_up_to_the_limits(engine, prompts)

    @every_flag
    @pytest.mark.server
    def test_bare_server(self, engine, prompts):
        verify_up_to_the_limits(engine, prompts)

    @size_flags
    def test_less_than_was_asked_is_told(self, engine):
        engine.inspect("sizes")

    @size_flags
    @pytest.mark.server
    def test_less_than_was_asked_is_told_by_the_server(self, engine):
        engine.inspect("sizes")
