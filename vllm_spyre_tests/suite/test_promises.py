"""An engine must get more right than its tokens: none of its Python lists, dicts or sets grows with
the requests, cache salts keep prompts apart, metrics are right, and only whole blocks are reused.
"""

import pytest

from vllm_spyre_tests import Capability, Request, assert_matches_reference, requires


def prove_no_growth(engine, transcript):
    """Check the transcript, which is the record of a run, for wrong tokens and for growth.

    `held` has the sizes of the engine's containers (lists, dicts and sets) after each phase.
    Without it the test is inconclusive, so it neither passes nor fails. `unreadable` names what the
    kit could not read, which keeps the whole run from passing unless the user has accepted that.
    """
    assert_matches_reference(transcript)
    engine.inconclusive(
        "the engine's containers cannot be read", unless=transcript.held, unreadable="containers"
    )


@pytest.mark.vllm_order("early")
def test_nothing_grows_with_the_requests(engine, prompts):
    """Each phase has requests with various settings, which finish, stop early or are aborted.

    A phase starts when the requests of all earlier phases have ended. `aborted_at` is a step.
    """
    aborted_after_a_step = {"aborted_at": 1, "max_tokens": 9}
    kinds = [
        {},
        {"logprobs": None},
        {"temperature": 1.0, "seed": 1, "top_k": 5, "min_p": 1e-9},
        {"temperature": 1.0, "seed": 2, "n": 2},
        {"presence_penalty": 1.0, "repetition_penalty": 1.2, "logit_bias": {0: 1e-9}},
        {"stop_token_ids": range(120)},
        aborted_after_a_step,
        {"aborted_at": 0},
    ]
    transcript = engine.run(
        Request(prompts.of_length(5), **{"max_tokens": 2, "phase": phase, **kind})
        for phase in range(4)
        for kind in (aborted_after_a_step, *kinds)
    )
    prove_no_growth(engine, transcript)


def test_nothing_grows_with_prompts_of_two_blocks(engine, prompts):
    """The prompts share their first block, and each request ends with its prefill."""
    block = engine.shapes.block
    engine.need_room(block + 3, max_tokens=1)
    start = prompts.of_length(block)
    transcript = engine.run(
        Request(prompts.of_length(block + 3, start), max_tokens=1, phase=n // 8) for n in range(32)
    )
    prove_no_growth(engine, transcript)


@pytest.fixture
def cacheable(engine, prompts):
    """Give a request of three chunks (`max_num_batched_tokens`), long enough to hit the cache."""
    length = 3 * engine.shapes.chunk - 3
    engine.need_room(length, max_tokens=2)
    return Request(prompts.of_length(length), max_tokens=2)


@requires(Capability.PREFIX_CACHING)
def test_another_cache_salt_hits_nothing(engine, cacheable):
    salts = ("first", "second", None, "first", "third")
    transcript = engine.verify(cacheable.but(cache_salt=s, phase=n) for n, s in enumerate(salts))
    unsalted, first_again = transcript[2], transcript[3]
    assert not unsalted.cached_tokens, (
        "a request with no salt should not have hit the blocks of a salted one"
    )
    engine.inconclusive("the same salt hit nothing either", unless=first_again.cached_tokens)


@pytest.mark.vllm_engine(name="metrics", engine_args={"disable_log_stats": False})
@pytest.mark.parametrize("prompt", ["short", "long"])
def test_metrics_offline(engine, prompts, prompt):
    length = 5 if prompt == "short" else min(3 * engine.shapes.chunk, engine.longest_prompt(8)) - 3
    request = Request(prompts.of_length(length), max_tokens=4)
    stopped = request.but(stop_token_ids=engine.run([request])[0].tokens[:1])
    transcript = engine.verify([request, stopped, Request(prompts.of_length(length))])
    engine.run([Request(prompts.of_length(5), max_tokens=3, temperature=1.0, seed=1, n=2)])
    # `counts` says how much vLLM's counters rose during the run.
    engine.inconclusive(
        "this engine keeps no metrics", unless=transcript.counts, unreadable="metrics"
    )


@pytest.mark.server
@requires(Capability.PREFIX_CACHING)
@pytest.mark.vllm_order("early")
def test_metrics_count_cache_hits(engine, cacheable):
    first, again = (engine.run([cacheable]) for _ in range(2))
    assert_matches_reference(again)
    if not (first.counts and again.counts):
        engine.inconclusive("the server gave no metrics", unreadable="metrics")
    assert first.counts.cache_hits == 0, (
        "the metrics should have counted no cache hit for a new prompt"
    )
    assert engine.shapes.chunk <= again.counts.cache_hits < len(cacheable.prompt), (
        "the metrics should have counted a chunk or more of the repeated prompt as hits"
    )


@pytest.mark.server
@requires(Capability.PREFIX_CACHING)
def test_metrics_count_only_the_shared_start(engine, prompts, cacheable):
    shared = cacheable.prompt[: 2 * engine.shapes.chunk + 3]
    engine.run([cacheable])
    other = engine.verify([cacheable.but(prompt=prompts.of_length(len(cacheable.prompt), shared))])
    if not other.counts:
        engine.inconclusive("the server gave no metrics", unreadable="metrics")
    assert engine.shapes.chunk <= other.counts.cache_hits <= len(shared), (
        "the metrics should have counted a chunk or more as hits, and no more than was shared"
    )


@requires(Capability.PREFIX_CACHING)
@pytest.mark.parametrize("past_the_edge", [-1, 0, 1], ids=["before", "on", "after"])
def test_next_turn_at_a_block_edge(engine, prompts, past_the_edge):
    """An answer's last token never enters the KV cache, so a block that it ends is not whole."""
    edge, answer = 2 * engine.shapes.chunk, 5
    engine.need_room(edge + engine.shapes.chunk, max_tokens=4)
    first = Request(prompts.of_length(edge + past_the_edge - answer), max_tokens=answer)
    turn = (*first.prompt, *engine.run([first])[0].tokens)
    transcript = engine.verify(
        [Request(prompts.of_length(len(turn) + 3, start=turn), max_tokens=4)]
    )
    engine.inconclusive("the next turn hit nothing", unless=transcript[0].cached_tokens)
