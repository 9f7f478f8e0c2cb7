"""Random workloads are valid, repeat from their seed, and steer round known failures."""

import math
from collections import Counter

import pytest

from vllm_spyre_tests._config.settings import Options, Settings
from vllm_spyre_tests._data.options import EngineOptions
from vllm_spyre_tests._runs.host import EngineHost
from vllm_spyre_tests._runs.planning import plan
from vllm_spyre_tests._runs.recording import Recording
from vllm_spyre_tests._runs.workloads import Workloads


@pytest.fixture
def host(services, tmp_path):
    settings = Settings(
        Options(model=["tiny-llama"], mode=["chunked"], backend=["eager"]), tmp_path
    )
    return EngineHost(settings, services, print)


@pytest.fixture
def recording(host):
    return Recording(host, plan(host.settings, print)[0], "workloads")


def draw(recording, seed, **options):
    workloads = Workloads(recording, seed, **options)
    return [workloads.next() for _ in range(200)]


def test_workloads_fit_the_engine_and_repeat_from_their_seed(recording):
    drawn = draw(recording, 1)
    assert drawn == draw(recording, 1) != draw(recording, 2)
    requests = [request for workload in drawn for request in workload]
    assert all(
        request.max_tokens <= recording.target.room(len(request.prompt)) for request in requests
    )
    assert any(0 in request.prompt for request in requests)


def test_a_setting_that_breaks_beside_a_neighbour_runs_alone(recording):
    lone = Counter()
    for workload in draw(recording, 1):
        for request in workload:
            assert not request.allowed_token_ids
            for name in {"min_p", "min_tokens"} & request.settings.keys():
                assert sum(other.n for other in workload if other.phase == request.phase) == 1
                lone[name] += 1
    assert lone.keys() == {"min_p", "min_tokens"}
    assert any(
        r.allowed_token_ids for workload in draw(recording, 1, steer=False) for r in workload
    )


@pytest.mark.parametrize(("steer", "fits"), [(True, True), (False, False)])
def test_batches_keep_within_a_pool_that_the_plugin_would_overdraw(host, recording, steer, fits):
    tight = host.own_engines.with_options(recording.target, EngineOptions(tight="pool"))
    blocks = Counter()
    for number, workload in enumerate(draw(Recording(host, tight, "pool"), 1, steer=steer)):
        for r in workload:
            blocks[number, r.phase] += r.n * math.ceil((len(r.prompt) + r.max_tokens) / 64)
    assert (max(blocks.values()) < tight.setup.shapes.pool) == fits
