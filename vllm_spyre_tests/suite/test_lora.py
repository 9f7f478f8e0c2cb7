"""Each request gets its own adapter, or none, whatever the others in its batch have."""

import itertools

import pytest

from vllm_spyre_tests import Capability, Request, requires
from vllm_spyre_tests.suite._inputs import SHORT, prove_together

pytestmark = pytest.mark.lora
requires_lora = requires(Capability.LORA)
default_lora_engine = pytest.mark.vllm_engine(name="lora", engine_args={"enable_lora": True})
two_lora_slots = pytest.mark.vllm_engine(
    name="lora2", engine_args={"enable_lora": True, "max_loras": 2}
)
eight_lora_slots = pytest.mark.vllm_engine(
    name="lora8", engine_args={"enable_lora": True, "max_loras": 8}
)


@pytest.fixture
def adapters(engine):
    """Give exactly four adapters, with repeats if the engine has fewer."""
    if not engine.adapters:
        pytest.skip("no adapter can be generated for this model: name yours in `adapters`")
    return list(itertools.islice(itertools.cycle(engine.adapters), 4))


def churn(prompts, adapters):
    """Make requests that join and leave at different steps, so rows and LoRA slots change hands.

    The arithmetic only varies the lengths.
    """
    order = [*adapters, *adapters[::-1]]
    return [
        Request(
            prompts.of_length(3 + 5 * n % 17),
            adapter=adapter,
            max_tokens=3 + 4 * n % 9,
            arrives_at=n,
            aborted_at=n + 3 if n == 1 else None,
        )
        for n, adapter in enumerate(order)
    ]


@default_lora_engine
def test_lora_is_applied_or_refused(engine, prompts, adapters):
    """A backend that lacks LoRA may refuse, and its other requests must not notice."""
    plain = Request(prompts.of_length(SHORT))
    order = [None, adapters[0], None]
    # A phase starts when the requests of all earlier phases have ended.
    engine.verify(plain.but(adapter=a, phase=n) for n, a in enumerate(order))


@requires_lora
@default_lora_engine
def test_each_lora_in_turn(engine, prompts, adapters):
    plain = Request(prompts.of_length(SHORT))
    order = [*engine.adapters, None, adapters[0]]
    transcript = engine.verify(plain.but(adapter=one, phase=n) for n, one in enumerate(order))
    if transcript[0].logprobs == transcript[-2].logprobs:  # the first adapter, and none
        engine.inconclusive("the adapter changed nothing")


@requires_lora
@default_lora_engine
def test_lora_and_none_with_default_settings(engine, prompts, adapters):
    """There is one LoRA slot (`max_loras`), and no spare one for a request without an adapter."""
    engine.verify(churn(prompts, [adapters[0], None]))


@requires_lora
@eight_lora_slots
def test_loras_in_a_changing_batch(engine, prompts, adapters):
    engine.verify(churn(prompts, [None, *adapters]))


@requires_lora
@eight_lora_slots
def test_different_loras_and_none_in_one_batch(engine, prompts, adapters):
    engine.need_slots(4)
    plain = Request(prompts.of_length(SHORT), max_tokens=12)
    transcript = engine.verify(
        plain.but(adapter=one) for one in (adapters[0], None, *adapters[1:3])
    )
    prove_together(engine, transcript, 0, 1, 2, 3)


@requires_lora
@two_lora_slots
def test_more_loras_than_slots(engine, prompts, adapters):
    engine.verify(churn(prompts, adapters))


@requires_lora
@eight_lora_slots
@requires(Capability.CHUNKED_PREFILL)
def test_lora_across_chunks(engine, prompts, adapters):
    length = engine.shapes.chunk + 9
    engine.need_room(length, 8)
    running = Request(prompts.of_length(SHORT), adapter=adapters[0])
    long = Request(prompts.of_length(length), adapter=adapters[1], arrives_at=2)
    engine.verify([running, long])


@requires_lora
@eight_lora_slots
@requires(Capability.PROMPT_LOGPROBS)
def test_lora_with_prompt_logprobs(engine, prompts, adapters):
    asking = Request(prompts.of_length(SHORT), prompt_logprobs=5)
    engine.verify(asking.but(adapter=one) for one in adapters[:2])


@requires_lora
@eight_lora_slots
@requires(Capability.PREFIX_CACHING)
def test_no_cache_hit_across_loras(engine, prompts, adapters):
    length = 2 * engine.shapes.chunk + 3
    engine.need_room(length, 2)
    plain = Request(prompts.of_length(length), max_tokens=2)
    order = [*engine.adapters[:2], None, adapters[0]]
    transcript = engine.verify(plain.but(adapter=one, phase=n) for n, one in enumerate(order))
    hits = [output.cached_tokens for output in transcript.outputs]
    assert not any(hits[:-1]), f"no adapter should have hit another's blocks: {hits}"
    engine.inconclusive("the same adapter hit nothing either", unless=hits[-1])


@requires_lora
@eight_lora_slots
@pytest.mark.server
def test_lora_over_http(engine, prompts, adapters):
    requests = churn(prompts, [None, *adapters])
    engine.verify(r.but(stream=n % 2) for n, r in enumerate(requests))
