"""An image's features land where Hugging Face puts them, however the request is batched."""

import random

import pytest

from vllm_spyre_tests import Capability, Image, Request, requires
from vllm_spyre_tests.suite._inputs import SHORT

pytestmark = pytest.mark.multimodal
_SIZES = [(32, 32), (64, 64), (90, 30), (24, 70), (17, 11), (200, 150)]
_ANSWER_TOKENS = 16


@pytest.fixture
def ask(request, engine, prompts):
    """Give a function that makes a request from a text with `<image>` marks and the images' sizes.

    Each test has images of its own. Words are added at `...` until the prompt fills whole chunks
    (`max_num_batched_tokens`), so that it needs no padding, whose faults could hide an image's. If
    that leaves no room for the answer, no words are added.
    """
    seeds = random.Random(request.node.originalname)

    def make_request(text, *sizes, **fields):
        images = [Image(seed=seeds.getrandbits(32), width=w, height=h) for w, h in sizes]
        messages = prompts.filled(text, images, engine.shapes.chunk)
        if engine.room(len(prompts.chat(messages, images))) < _ANSWER_TOKENS:
            messages = prompts.filled(text, images, 1)
        prompt = prompts.chat(messages, images)
        engine.need_room(len(prompt), _ANSWER_TOKENS)
        return Request(prompt, messages=messages, images=images, **fields)

    return make_request


def _words(prompts, tokens):
    """Return a text of about this many tokens."""
    return prompts.decode(prompts.of_length(tokens + 1)[1:], skip_special=True)


def test_image_sizes_and_aspect_ratios(engine, ask):
    engine.verify(
        ask("What is in <image> here? ...", size, phase=n) for n, size in enumerate(_SIZES)
    )


def test_image_first_and_last(engine, ask):
    texts = ["<image>Describe it. ...", "... Describe this:<image>"]
    engine.verify(ask(text, _SIZES[2]) for text in texts)


def test_several_images(engine, ask):
    engine.verify([ask("Is <image> like <image>? ...", _SIZES[0], _SIZES[3])])


@pytest.mark.vllm_spare
@pytest.mark.vllm_engine(saved_as="hub")
def test_the_pinned_revision_encodes_the_image(engine, ask):
    """The model is a Hub id whose `main` has other weights."""
    engine.verify([ask("<image>...", _SIZES[0], max_tokens=2)])


@requires(Capability.CHUNKED_PREFILL)
def test_image_across_a_chunk_edge(engine, prompts, ask):
    text = f"{_words(prompts, engine.shapes.chunk - 12)}<image>..."
    transcript = engine.verify(ask(text, size) for size in _SIZES[1:3])
    if not any(len(output.prefill_steps) > 1 for output in transcript.outputs):
        engine.inconclusive("no prompt took several chunks")


def in_padded_prompts(engine, prompts, ask):
    """Put an image at the prompt's start, and then at every half block near the first chunk's end.

    One of these should straddle a chunk's edge, wherever the engine's padding has moved that edge.
    """
    chunk, block = engine.shapes.chunk, engine.shapes.block
    starts = [0, *range(max(chunk - block - block // 4, 1), chunk, block // 2)]
    engine.verify(
        ask(f"{_words(prompts, start)}<image>{_words(prompts, block)}", _SIZES[1], phase=n)
        for n, start in enumerate(starts)
    )


def test_images_in_padded_prompts(engine, prompts, ask):
    in_padded_prompts(engine, prompts, ask)


@pytest.mark.vllm_engine(zeroed_memory=True)
def test_images_in_padded_prompts_on_zeroed_memory(engine, prompts, ask):
    """`torch.empty` gives zeros in place of NaN, so uninitialised padding hides no other fault."""
    in_padded_prompts(engine, prompts, ask)


@requires(Capability.JOIN_MID_DECODE)
def test_images_and_text_in_one_batch(engine, prompts, ask):
    engine.need_slots(3)
    pictured = [ask("And <image>? ...", size, max_tokens=_ANSWER_TOKENS) for size in _SIZES[:2]]
    text = Request(prompts.of_length(SHORT), max_tokens=min(engine.room(SHORT), 96))
    transcript = engine.verify([*pictured, text])
    text_row = len(pictured)
    if not any(transcript.shared_a_step(row, text_row) for row in range(text_row)):
        engine.inconclusive("the text had ended before an image was encoded")


def test_abort_while_an_image_is_encoded(engine, ask):
    """The remaining requests must get their own image features, and not an aborted request's."""
    aborted = [ask("So <image>? ...", _SIZES[1], aborted_at=step) for step in (0, 1, 2)]
    again = aborted[1].but(aborted_at=None, phase=1)
    transcript = engine.verify([*aborted, ask("So <image>? ...", _SIZES[1], arrives_at=1), again])
    if not all(transcript[row].aborted is not None for row in range(3)):
        engine.inconclusive("a request ended before its abort")


def test_an_aborted_image_is_not_encoded(engine, ask):
    """Each phase aborts a queue of images a step after it arrived. An encoder may be ahead of a few
    aborts, but only one that never cancels encodes them all. The last request waits for the queue.
    """
    if engine.verify([ask("<image>...", _SIZES[0], max_tokens=1)]).encodings is None:
        pytest.skip("the engine is not known to encode images in the background")
    phases = [phase for phase in range(5) for _ in range(engine.slots)]
    aborted = [ask("<image>...", _SIZES[-1], aborted_at=1, phase=phase) for phase in phases]
    transcript = engine.verify([*aborted, ask("<image>...", _SIZES[0], max_tokens=1, phase=5)])
    assert transcript.encodings <= len(aborted), (
        "an abort should have cancelled an image's encoding"
    )


@requires(Capability.PREFIX_CACHING)
def test_same_text_with_another_image(engine, prompts, ask):
    """The ids are the same, so only the image in the cache's key tells the two apart."""
    text = f"<image>{_words(prompts, 2 * engine.shapes.chunk + 5)}..."
    first = ask(text, _SIZES[0])
    other = first.but(images=[first.images[0].but(seed=0)], phase=1)
    transcript = engine.verify([first, other, first.but(phase=2)])
    if not transcript[2].cached_tokens:
        engine.inconclusive("the same image did not hit the cache either")


@pytest.mark.multi
@pytest.mark.vllm_engine(switches="only")
def test_every_worker_gets_the_image(engine, ask):
    """The covering array has the usual way of encoding on several workers, and this has the others."""
    engine.verify(ask("So <image>? ...", size, max_tokens=3) for size in _SIZES[1:3])


@pytest.mark.server
@pytest.mark.vllm_spare  # the covering array has such a server
def test_images_through_the_chat_endpoint(engine, prompts, ask):
    pictured = [
        ask("What is in <image> here? ...", size, stream=n % 2)
        for n, size in enumerate(_SIZES[1:5])
    ]
    engine.verify([*pictured, Request(prompts.of_length(SHORT))])
