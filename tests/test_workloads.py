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


def test_a_setting_keeps_away_from_only_the_neighbours_that_break_it(recording):
    seen = Counter()
    for workload in draw(recording, 1):
        for request in workload:
            assert not {"allowed_token_ids", "bad_words"} & request.settings.keys()
            others = [r for r in workload if r.phase == request.phase and r is not request]
            if request.min_p and request.max_tokens > 1:
                assert all(other.temperature for other in others)
                seen["min_p", bool(others)] += 1
            if 0 < request.min_tokens < request.max_tokens:
                assert (others, request.n) == ([], 1)
                seen["min_tokens", False] += 1
    assert seen.keys() == {("min_p", True), ("min_p", False), ("min_tokens", False)}
    assert any(
        r.allowed_token_ids for workload in draw(recording, 1, steer=False) for r in workload
    )


def test_a_running_server_is_spared_what_would_stop_any_known_plugin(services, tmp_path):
    options = Options(model=["tiny-llama"], base_url="http://127.0.0.1:1", backend=["eager"])
    host = EngineHost(Settings(options, tmp_path), services, print)
    (target,) = (target for target in plan(host.settings, print) if target.server)
    requests = [r for workload in draw(Recording(host, target, "server"), 1) for r in workload]
    assert not any(request.bad_words for request in requests)
    aborted = [request for request in requests if request.aborted_at is not None]
    assert aborted
    for request in aborted:
        blocks = math.ceil(len(request.prompt) / 64)
        assert len(request.prompt) + request.max_tokens <= 64 * blocks


@pytest.mark.parametrize(("steer", "fits"), [(True, True), (False, False)])
def test_batches_keep_within_a_pool_that_the_plugin_would_overdraw(host, recording, steer, fits):
    tight = host.own_engines.with_options(recording.target, EngineOptions(tight="pool"))
    blocks = Counter()
    for number, workload in enumerate(draw(Recording(host, tight, "pool"), 1, steer=steer)):
        for r in workload:
            blocks[number, r.phase] += r.n * math.ceil((len(r.prompt) + r.max_tokens) / 64)
    assert (max(blocks.values()) < tight.setup.shapes.pool) == fits


@pytest.mark.parametrize(("key", "drawn"), [("settings", True), ("avoid", False)])
def test_an_entry_of_format_1_steers_only_by_what_it_avoids(services, tmp_path, key, drawn):
    entry = 'id = "a", plugin = "vllm", reason = "", tests = ["test_a"], findings = ["token"]'
    (tmp_path / "vllm-spyre-tests.toml").write_text(
        f'known_failures = [{{ {entry}, {key} = ["top_k"] }}]'
    )
    host = EngineHost(Settings(Options(model=["tiny-llama"]), tmp_path), services, print)
    workloads = draw(Recording(host, plan(host.settings, print)[0], "old"), 1)
    assert any(request.top_k for workload in workloads for request in workload) == drawn
