"""A request that loses its KV cache blocks is computed again, and gives the same answer."""

import pytest

from vllm_spyre_tests import Capability, Request, assert_matches_reference, requires
from vllm_spyre_tests.suite._inputs import SHORT, batch_that_outgrows_pool

pytestmark = [
    requires(Capability.PREEMPTION),
    pytest.mark.pressure,
    pytest.mark.vllm_engine(tight="pool"),  # a KV cache that is too small for a full batch
]


def preempted(transcript):
    return {index for step in transcript.steps for index in step.preempted}


def prove_preemption(engine, transcript):
    """Check the run against Hugging Face, and end as inconclusive if no request was preempted."""
    assert_matches_reference(transcript)
    if not (preempted(transcript) or (transcript.counts and transcript.counts.preemptions)):
        engine.inconclusive("no request was preempted")


def test_preempted_again_and_again(engine, prompts):
    """The answers take several blocks each, so the KV cache runs out at each new block."""
    requests = batch_that_outgrows_pool(engine, prompts, max_tokens=2 * engine.shapes.block + 9)
    prove_preemption(engine, engine.run(requests))


@pytest.mark.sampling
def test_preempted_requests_keep_their_counts(engine, prompts):
    """Penalties and `min_tokens` count the tokens that are recomputed after a preemption."""
    rows = [{"frequency_penalty": -1.0}, {"min_tokens": 16, "stop_token_ids": range(30, 130)}]
    requests = batch_that_outgrows_pool(engine, prompts, max_tokens=20)
    transcript = engine.run(
        request.but(phase=phase, prompt=prompts.of_length(len(request.prompt)), **row)
        for phase, row in enumerate(rows)
        for request in requests
    )
    prove_preemption(engine, transcript)


@requires(Capability.PROMPT_LOGPROBS)
def test_prompt_logprobs_of_a_preempted_request(engine, prompts):
    prove_preemption(
        engine, engine.run(batch_that_outgrows_pool(engine, prompts, prompt_logprobs=2))
    )


def test_abort_while_preempted(engine, prompts):
    # A first run of the same lengths, with other tokens, tells in which step a request is
    # preempted.
    baseline = engine.baseline(batch_that_outgrows_pool(engine, prompts.reseeded("pilot")))
    step = next((step for step in baseline.steps if step.preempted), None)
    engine.inconclusive("no request was preempted", unless=step)
    requests = [
        request.but(aborted_at=step.number + 1) if index in step.preempted else request
        for index, request in enumerate(batch_that_outgrows_pool(engine, prompts))
    ]
    late = Request(prompts.of_length(SHORT), arrives_at=step.number + 1)
    transcript = engine.run([*requests, late])
    prove_preemption(engine, transcript)
    if not any(transcript[index].aborted for index in preempted(transcript)):
        engine.inconclusive("no request was both preempted and aborted")


@pytest.mark.server
def test_preemption_over_http(engine, prompts):
    requests = batch_that_outgrows_pool(engine, prompts, max_tokens=3 * engine.shapes.block)
    prove_preemption(engine, engine.run(r.but(stream=n % 2) for n, r in enumerate(requests)))
