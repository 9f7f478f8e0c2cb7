"""The suite's tests that only repeat, in an earlier mode, what the last mode checks.

On the default models these are `slow`. `python -m faultbank --default-tier` shows what is left.
"""

import pytest

from vllm_spyre_tests._config.settings import Settings
from vllm_spyre_tests._data.known_failures import matches
from vllm_spyre_tests._data.terms import Mode
from vllm_spyre_tests._pytest.items import known_failures_of, takes_input, target_of, test_name
from vllm_spyre_tests._pytest.options import SUITE

_IN_EVERY_EARLIER_MODE = (
    "test_setting[*-last]",  # it is `first`, with its rows the other way round
    "test_sharded_server",  # each mode has the server, and sharding, apart
)
_STAY_IN_CHUNKS = (
    "test_setting[*-churn]",
    "test_structured_output[*-churn]",
    "test_unseeded_draws[cut]",
    "test_crossed[temperature]",
    "test_prompts_around_chunk_edges",
    "test_prompts_at_the_ends_of_odd_chunks",
    "test_pool_too_small_for_the_batch",
    "test_volume_limit_binds[first]",
    "test_preempted_again_and_again",
    "test_prompt_logprobs*",
    "test_nothing_grows_with_the_requests",
    "test_random_workload[0]",
    "test_concurrent_clients",
)
"""Prefix mode is chunked mode with a cache. So each kind of promise needs only a sample there."""


def is_repeat(item: pytest.Item, settings: Settings) -> bool:
    target = target_of(item)
    if not (target and target.by_default and item.path.parent == SUITE):
        return False
    if target.last_mode or takes_input(item) or target.backend.hardware != "cpu":
        return False
    name, in_chunks = test_name(item), target.setup.mode is Mode.CHUNKED
    if target.model.tests == "basic":  # it is there for its trained weights, and not for a mode
        return True
    if target.model.tests == "brief":
        return in_chunks or target.setup.tensor_parallel > 1
    if any(known.tests and not known.where.modes for known in known_failures_of(item, settings)):
        return True  # it fails alike in every mode, and each time costs a restart
    if not in_chunks:
        return any(matches(pattern, name) for pattern in _IN_EVERY_EARLIER_MODE)
    stays = item.path.name == "test_chunks.py" or item.get_closest_marker("architecture")
    return not (stays or any(matches(pattern, name) for pattern in _STAY_IN_CHUNKS))
