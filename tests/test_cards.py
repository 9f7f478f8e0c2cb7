"""Card detection and locking, on plain files that stand for the device nodes."""

import contextlib
import subprocess
import sys
import threading

import pytest

from vllm_spyre_tests import DevicesBusy, EngineSetup, Mode, Request, Shapes
from vllm_spyre_tests._backends import cards, registry
from vllm_spyre_tests._config.settings import Options, Settings
from vllm_spyre_tests._runs.host import EngineHost
from vllm_spyre_tests._runs.planning import plan

_HOLD = "import sys; f = open(sys.argv[1]); print(flush=True); sys.stdin.read()"
_CLAIM = """
import sys, pathlib
from vllm_spyre_tests._backends import cards
cards._VFIO = pathlib.Path(sys.argv[1])
with cards.claim(2, 5, str):
    print(flush=True); sys.stdin.read()
"""


@pytest.fixture
def vfio(tmp_path, monkeypatch):
    (folder := tmp_path / "vfio").mkdir()
    for name in ("vfio", "9", "10"):
        (folder / name).touch()
    monkeypatch.setattr(cards, "_VFIO", folder)
    monkeypatch.setenv("AIU_WORLD_SIZE", "2")
    monkeypatch.setenv(cards.LOCKS_VARIABLE, str(tmp_path))
    monkeypatch.delenv("SPYRE_DEVICES", raising=False)
    return folder


@contextlib.contextmanager
def running(program, path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, path], **pipes) as process:
        assert process.stdout.readline()
        yield process


def test_detection(vfio, monkeypatch):
    assert [card.device.name for card in cards.present()] == ["9", "10"]
    assert [backend.name for backend in registry.defaults()] == ["eager", "sendnn"]
    monkeypatch.setenv("SPYRE_DEVICES", " 1 ,")
    assert [card.index for card in cards.present()] == [1]
    monkeypatch.setenv("AIU_WORLD_SIZE", "0")
    assert "AIU_WORLD_SIZE" in registry.load("sendnn").unavailable()


def test_cards_are_divided(vfio):
    with cards.claim(1, 1, print) as first, cards.claim(1, 1, print) as second:
        assert (first, second) == ({"SPYRE_DEVICES": "0"}, {"SPYRE_DEVICES": "1"})
    with cards.claim(2, 1, print) as both:
        assert both == {"SPYRE_DEVICES": "0,1"}


def test_the_lock_holds_between_runs_and_dies_with_its_run(vfio):
    with running(_CLAIM, vfio) as other:
        with (
            pytest.raises(DevicesBusy, match="locked by another run"),
            cards.claim(1, 0.3, print),
        ):
            pass
        other.kill()
        with cards.claim(2, 30, print) as claimed:
            assert claimed


def test_a_worker_of_the_same_run_is_waited_for_past_the_limit(vfio, monkeypatch):
    monkeypatch.setenv("PYTEST_XDIST_TESTRUNUID", "ours")
    said = []
    with running(_CLAIM, vfio) as sibling:
        threading.Timer(1, sibling.stdin.close).start()
        with cards.claim(2, 0, said.append) as claimed:
            assert claimed
    assert "another worker of this run" in said[0]


def test_busy_cards_fail_a_start_without_ruling_out_the_next(vfio, services, tmp_path):
    (tmp_path / "vllm-spyre-tests.toml").write_text("timeouts.cards = 0.3")
    settings, said = Settings(Options(model=["tiny-llama"], backend=["sendnn"]), tmp_path), []
    host, target = EngineHost(settings, services, said.append), plan(settings, print)[0]
    for _ in range(2):
        with running(_HOLD, vfio / "9"), running(_HOLD, vfio / "10") as stranger:
            assert f"pid {stranger.pid}" in host.run(target, [Request([1])]).breakdown.cause
    assert sum("waiting for" in line for line in said) == 1


def test_a_foreign_holder_is_named_and_left_alone(vfio):
    with running(_HOLD, vfio / "9") as stranger:
        with (
            pytest.raises(DevicesBusy, match=f"pid {stranger.pid}"),
            cards.claim(2, 0.3, print),
        ):
            pass
        assert stranger.poll() is None


def test_the_simulator_gets_a_loud_notice(monkeypatch):
    monkeypatch.delenv("FLEX_COMPUTE", raising=False)
    assert "SIMULATOR" in registry.load("sendnn").notices()[0]
    monkeypatch.setenv("FLEX_COMPUTE", "SENTIENT")
    monkeypatch.setenv("FLEX_DEVICE", "PF")
    assert not registry.load("sendnn").notices()


def test_a_card_gets_a_fresh_process_and_shapes_that_compile():
    card = registry.load("sendnn")
    setup = EngineSetup(mode=Mode.CONTINUOUS, shapes=card.shapes, dtype="float16")
    assert not card.forks_engines
    assert card.shape_problem(setup) is None
    assert not [name for name in card.environment(setup) if name.startswith("TORCH_SENDNN")]
    assert "512" in card.shape_problem(
        EngineSetup(mode=setup.mode, shapes=Shapes(context=256), dtype="float16")
    )
