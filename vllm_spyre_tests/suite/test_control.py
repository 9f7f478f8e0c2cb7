"""A control call works and leaves the answers right, or is refused clearly. Such a call puts the
engine to sleep, reloads its weights, profiles it or resets its prefix cache.
"""

import pytest

from vllm_spyre_tests import Capability, Request, requires
from vllm_spyre_tests.suite._inputs import SHORT

pytestmark = [pytest.mark.control, pytest.mark.vllm_engine(managed=True)]
"""A managed engine has the profiler, sleep mode and the server's development routes turned on."""
_CALLS_BY_PHASE = {
    "sleep": (["sleep"], ["deep_sleep"]),
    "reload": (["reload_weights"],),
    "profile": (["start_profile"], ["stop_profile"]),
}
"""Each list is the calls before one request, in a phase that starts when the last one has ended."""
each_call = pytest.mark.parametrize("calls", _CALLS_BY_PHASE)


def cacheable(engine, prompts):
    """Make a request of almost three chunks (`max_num_batched_tokens`), so a repeat is a hit."""
    return Request(
        prompts.of_length(min(3 * engine.shapes.chunk - 3, engine.longest_prompt(4))), max_tokens=4
    )


def verify_around_calls(engine, prompts, calls):
    """Send one prompt before and after each call. Its answer goes wrong if the prefix cache still
    lists blocks whose contents the call has discarded.
    """
    request = cacheable(engine, prompts)
    engine.verify(
        request.but(calls=phase_calls, phase=n)
        for n, phase_calls in enumerate([[], *_CALLS_BY_PHASE[calls]])
    )


@each_call
def test_control_call(engine, prompts, calls):
    verify_around_calls(engine, prompts, calls)


@each_call
@pytest.mark.multi
def test_control_call_reaches_every_rank(engine, prompts, calls):
    verify_around_calls(engine, prompts, calls)


@each_call
@pytest.mark.server
def test_control_call_over_http(engine, prompts, calls):
    verify_around_calls(engine, prompts, calls)


@requires(Capability.PREFIX_CACHING)
def test_reset_empties_the_prefix_cache(engine, prompts):
    request = cacheable(engine, prompts)
    calls = [[], [], ["reset_prefix_cache"], []]
    transcript = engine.verify(
        request.but(calls=phase_calls, phase=n) for n, phase_calls in enumerate(calls)
    )
    hit_before_the_reset = transcript[1].cached_tokens
    engine.inconclusive("nothing came from the cache", unless=hit_before_the_reset)


@requires(Capability.PREFIX_CACHING)
@pytest.mark.server
def test_reset_over_http(engine, prompts):
    request = cacheable(engine, prompts)
    counts = engine.verify([request, request.but(phase=1)]).counts
    engine.verify([request.but(calls=["reset_prefix_cache"])])
    engine.inconclusive("nothing came from the cache", unless=counts and counts.cache_hits)


def test_reset_while_requests_run(engine, prompts):
    """The reset may fail while requests run, but it must not free their KV cache blocks."""
    engine.need_slots(2)
    running = cacheable(engine, prompts).but(max_tokens=4)
    neighbour = Request(prompts.of_length(SHORT), max_tokens=16)
    resets = [running.but(arrives_at=step, calls=["reset_prefix_cache"]) for step in (2, 7)]
    engine.verify([neighbour, running, *resets])


def shut_down(engine, prompts):
    """Run two requests, and inspect the shutdown. The whole log must also have no traceback."""
    engine.verify(
        [Request(prompts.of_length(SHORT)), Request(prompts.of_length(SHORT), temperature=1)]
    )
    engine.inspect("shutdown")


@pytest.mark.resources
@pytest.mark.vllm_order("last")
def test_clean_shutdown(engine, prompts):
    shut_down(engine, prompts)


@pytest.mark.resources
@pytest.mark.multi
@pytest.mark.vllm_order("last")
def test_clean_shutdown_of_every_rank(engine, prompts):
    shut_down(engine, prompts)


@pytest.mark.resources
@pytest.mark.server
@pytest.mark.vllm_order("last")
def test_clean_shutdown_of_the_server(engine, prompts):
    shut_down(engine, prompts)
