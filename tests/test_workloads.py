"""Random workloads are valid, repeat from their seed, and steer round known failures."""

import math
from collections import Counter

import pytest

from vllm_spyre_tests._base import EngineOptions
from vllm_spyre_tests._config import Options, Settings
from vllm_spyre_tests._fuzz import Workloads
from vllm_spyre_tests._plan import with_options
from vllm_spyre_tests._session import Session


@pytest.fixture
def session(services, tmp_path):
    options = Options(model=["tiny-llama"], mode=["chunked"], backend=["eager"])
    return Session(Settings(options, tmp_path), services)


def draw(session, seed, spec=None, steer=True):
    spec = spec or session.specs[0]
    avoided = spec.failures_to_avoid if steer else ()
    workloads = Workloads(spec, session.references.of_spec(spec), seed, avoided)
    return [workloads.next() for _ in range(200)]


@pytest.mark.long
def test_workloads_fit_the_engine_and_repeat_from_their_seed(session):
    drawn = draw(session, 1)
    assert drawn == draw(session, 1) != draw(session, 2)
    requests = [request for workload in drawn for request in workload]
    assert all(
        request.max_tokens <= session.specs[0].room(len(request.prompt)) for request in requests
    )
    assert any(0 in request.prompt for request in requests)


def test_a_setting_keeps_away_from_only_the_neighbours_that_break_it(session):
    seen = Counter()
    for workload in draw(session, 1):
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
    assert any(r.allowed_token_ids for workload in draw(session, 1, steer=False) for r in workload)


def test_a_running_server_is_spared_what_would_stop_any_known_plugin(services, tmp_path):
    options = Options(model=["tiny-llama"], base_url="http://127.0.0.1:1", backend=["eager"])
    session = Session(Settings(options, tmp_path), services)
    (spec,) = (spec for spec in session.specs if spec.server)
    requests = [r for workload in draw(session, 1, spec) for r in workload]
    assert not any(request.bad_words for request in requests)
    aborted = [request for request in requests if request.aborted_at is not None]
    assert aborted
    for request in aborted:
        blocks = math.ceil(len(request.prompt) / 64)
        assert len(request.prompt) + request.max_tokens <= 64 * blocks


@pytest.mark.parametrize(("steer", "fits"), [(True, True), (False, False)])
def test_batches_keep_within_a_pool_that_the_plugin_would_overdraw(session, steer, fits):
    tight = with_options(session.specs[0], EngineOptions(tight="pool"))
    blocks = Counter()
    for number, workload in enumerate(draw(session, 1, tight, steer=steer)):
        for r in workload:
            blocks[number, r.phase] += r.n * math.ceil((len(r.prompt) + r.max_tokens) / 64)
    assert (max(blocks.values()) < tight.setup.shapes.pool) == fits


@pytest.mark.parametrize(("key", "drawn"), [("settings", True), ("avoid", False)])
def test_an_entry_of_format_1_steers_only_by_what_it_avoids(services, tmp_path, key, drawn):
    entry = 'id = "a", plugin = "vllm", reason = "", tests = ["test_a"], findings = ["token"]'
    (tmp_path / "vllm-spyre-tests.toml").write_text(
        f'known_failures = [{{ {entry}, {key} = ["top_k"] }}]'
    )
    session = Session(Settings(Options(model=["tiny-llama"]), tmp_path), services)
    workloads = draw(session, 1)
    assert any(request.top_k for workload in workloads for request in workload) == drawn


@pytest.mark.parametrize(("engines", "drawn"), [("*-as_hub*", True), ("*", False)])
def test_an_entry_steers_only_on_its_engines(services, tmp_path, engines, drawn):
    (tmp_path / "vllm-spyre-tests.toml").write_text(f"""
[[known_failures]]
id = "a"
reason = ""
where = {{ plugin = "vllm", engines = ["{engines}"] }}
when = "request.top_k"
shows.findings = ["token.pick"]
tests = ["test_a"]
""")
    session = Session(Settings(Options(model=["tiny-llama"]), tmp_path), services)
    assert any(request.top_k for workload in draw(session, 1) for request in workload) == drawn
