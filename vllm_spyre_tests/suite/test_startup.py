"""An engine that is started as users start it can serve the context and the batch that it offers.
In such a bare start, the kit sets no size but the one flag that a test names.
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
    {},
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


@every_flag
def test_bare_start(engine, prompts):
    verify_up_to_the_limits(engine, prompts)


@every_flag
@pytest.mark.server
def test_bare_server(engine, prompts):
    verify_up_to_the_limits(engine, prompts)


@pytest.mark.multi
@pytest.mark.vllm_engine(bare=True)
def test_bare_sharded_start(engine, prompts):
    verify_up_to_the_limits(engine, prompts)


@size_flags
def test_less_than_was_asked_is_told(engine):
    """If the engine makes a size smaller than was asked for, its log must say so."""
    engine.inspect("sizes")


@size_flags
@pytest.mark.server
def test_less_than_was_asked_is_told_by_the_server(engine):
    engine.inspect("sizes")
