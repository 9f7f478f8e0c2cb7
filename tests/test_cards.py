"""Card detection and locking, on plain files that stand for the device nodes."""

import contextlib
import os
import platform
import subprocess
import sys
import threading

import pytest

from vllm_spyre_tests import DevicesBusy, EngineFacts, EngineSetup, Mode, Request, Shapes
from vllm_spyre_tests._backends import cards, locks, registry
from vllm_spyre_tests._config import Options, Settings
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._plan import plan
from vllm_spyre_tests._records import Crash
from vllm_spyre_tests._session import Session
from vllm_spyre_tests._vllm import StartFailed

_HOLD = "import sys; files = [*map(open, sys.argv[1:])]; print(flush=True); sys.stdin.read()"
_CLAIM = """
import sys
from vllm_spyre_tests._backends import cards
with cards.claim(2, 5, str):
    print(flush=True); sys.stdin.read()
"""


@pytest.fixture
def vfio(tmp_path, monkeypatch):
    folder = tmp_path / "dev" / "vfio"
    folder.mkdir(parents=True)
    for name in ("vfio", "9", "10"):
        (folder / name).touch()
    monkeypatch.setenv(cards.ROOT_VARIABLE, str(tmp_path))
    monkeypatch.delenv("AIU_WORLD_RANK_0", raising=False)
    monkeypatch.setenv("AIU_WORLD_SIZE", "2")
    monkeypatch.setenv(locks.LOCKS_VARIABLE, str(tmp_path))
    monkeypatch.delenv("SPYRE_DEVICES", raising=False)
    return folder


@contextlib.contextmanager
def running(program, *paths, **env):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | env}
    with subprocess.Popen([sys.executable, "-c", program, *paths], **options) as process:
        assert process.stdout.readline()
        yield process


def test_detection(vfio, monkeypatch):
    assert [card.device.name for card in cards.present()] == ["9", "10"]
    assert [backend.name for backend in registry.defaults()] == ["eager", "sendnn"]
    monkeypatch.setenv("SPYRE_DEVICES", " 1 ,")
    assert [card.index for card in cards.present()] == [1]
    monkeypatch.setenv("AIU_WORLD_SIZE", "0")
    assert "AIU_WORLD_SIZE" in registry.load("sendnn").unavailable()
    assert "ibm-aiu-setup.sh" in registry.load("sendnn").unavailable()


def test_cards_are_mapped_through_their_pci_addresses(vfio, tmp_path, monkeypatch):
    for index, (address, group) in enumerate({"0000:1A:00.0": 10, "0000:2b:00.0": 9}.items()):
        device = tmp_path / "sys/bus/pci/devices" / address.lower()
        device.mkdir(parents=True)
        (device / "iommu_group").symlink_to(f"../../../kernel/iommu_groups/{group}")
        monkeypatch.setenv(f"AIU_WORLD_RANK_{index}", address)
    monkeypatch.delenv("AIU_WORLD_RANK_2", raising=False)
    (vfio / "3").touch()  # some other device
    assert cards.present() == [cards.Card(0, vfio / "10"), cards.Card(1, vfio / "9")]
    (vfio / "10").unlink()
    assert cards.present() == [cards.Card(1, vfio / "9")]
    (vfio / "9").unlink()
    assert "AIU_WORLD_RANK" in cards.why_none()


@pytest.mark.parametrize(
    ("nodes", "env", "held"),
    [
        (["vfio"], {}, [0, 1]),
        (["vfio"], {"SPYRE_DEVICES": "1"}, [1]),
        (["vfio", "9"], {}, [0]),
    ],
)
def test_holders_of_the_container_node(vfio, nodes, env, held):
    with running(_HOLD, *(vfio / node for node in nodes), **env):
        assert [card.index for card in cards.present() if cards.holders(card)] == held


def test_cards_are_divided(vfio):
    with cards.claim(1, 1, print) as first, cards.claim(1, 1, print) as second:
        assert (first, second) == ({"SPYRE_DEVICES": "0"}, {"SPYRE_DEVICES": "1"})
    with cards.claim(2, 1, print) as both:
        assert both == {"SPYRE_DEVICES": "0,1"}


def test_the_lock_holds_between_runs_and_dies_with_its_run(vfio):
    with running(_CLAIM) as other:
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
    with running(_CLAIM) as sibling:
        threading.Timer(1, sibling.stdin.close).start()
        with cards.claim(2, 0, said.append) as claimed:
            assert claimed
    assert "another worker of this run" in said[0]


def test_busy_cards_fail_a_start_without_ruling_out_the_next(vfio, services, tmp_path, said):
    (tmp_path / "vllm-spyre-tests.toml").write_text("timeouts.cards = 0.3")
    settings = Settings(Options(model=["tiny-llama"], backend=["sendnn"]), tmp_path)
    engines, spec = Session(settings, services).engines, plan(settings, FEATURES)[0]
    for _ in range(2):
        with running(_HOLD, vfio / "9"), running(_HOLD, vfio / "10") as stranger:
            assert f"pid {stranger.pid}" in engines.run(spec, [Request([1])]).crash.cause
    assert said.getvalue().count("waiting for") == 1


@pytest.mark.parametrize(
    ("logs", "starts"),
    [
        (["OSError: Device or resource busy", "ValueError: a wrong shape"], 2),
        (["OSError: Device or resource busy"] * 9, 3),
    ],
)
def test_only_a_busy_card_is_tried_again(vfio, services, tmp_path, monkeypatch, logs, starts):
    claimed = []

    def fail(launcher, main, environment, *_):
        claimed.append(environment["SPYRE_DEVICES"])
        cause = logs[len(claimed) - 1]
        raise StartFailed(Crash(kind="start", cause=cause), cause)

    monkeypatch.setattr("vllm_spyre_tests._session.starting.Child", fail)
    monkeypatch.setattr("vllm_spyre_tests._session.starting._BUSY_PAUSES", (0, 0))
    settings = Settings(Options(model=["tiny-llama"], backend=["sendnn"]), tmp_path)
    transcript = Session(settings, services).engines.run(
        plan(settings, FEATURES)[0], [Request([1])]
    )
    assert claimed == ["0"] * starts, "each try should have given its card back"
    assert transcript.crash.cause == logs[starts - 1]


def test_ctrl_c_does_not_wait_for_a_card_to_shut_down(vfio, services, tmp_path, monkeypatch):
    class Stuck:
        def __init__(self, spec, features, spawn, scratch):
            self.facts = EngineFacts(scheduler="StaticBatchingSpyreScheduler", tensor_parallel=1)

        def run(self, requests):
            raise KeyboardInterrupt

        def close(self):
            pytest.fail("this takes up to the backend's stop_timeout")

    monkeypatch.setattr("vllm_spyre_tests._session.starting.OfflineEngine", Stuck)
    settings = Settings(Options(model=["tiny-llama"], backend=["sendnn"]), tmp_path)
    engines = Session(settings, services).engines
    with pytest.raises(KeyboardInterrupt):
        engines.run(plan(settings, FEATURES)[0], [Request([1])])
    engines.stop()


def test_a_foreign_holder_is_named_and_left_alone(vfio):
    with running(_HOLD, vfio / "9") as stranger:
        with (
            pytest.raises(DevicesBusy, match=f"pid {stranger.pid}"),
            cards.claim(2, 0.3, print),
        ):
            pass
        assert stranger.poll() is None


def test_the_simulator_gets_a_loud_notice(monkeypatch, tmp_path):
    monkeypatch.setenv(cards.ROOT_VARIABLE, str(tmp_path))
    monkeypatch.delenv("FLEX_COMPUTE", raising=False)
    assert "SIMULATOR" in registry.load("sendnn").notices()[0]
    monkeypatch.setenv("FLEX_COMPUTE", "SENTIENT")
    for device, real in {"PF": True, "VF": True, "MOCK": False}.items():
        monkeypatch.setenv("FLEX_DEVICE", device)
        assert bool(registry.load("sendnn").notices()) != real


def test_plain_files_do_not_pass_for_cards(vfio, monkeypatch):
    monkeypatch.setenv("FLEX_COMPUTE", "SENTIENT")
    monkeypatch.setenv("FLEX_DEVICE", "PF")
    assert "NO CARD RAN" in registry.load("sendnn").notices()[0]


def test_production_shapes_are_accepted_and_their_chunk_is_kept(monkeypatch):
    monkeypatch.setenv("VLLM_DT_MAX_BATCH_TKV_LIMIT", "131072")
    monkeypatch.setenv("VLLM_DT_CHUNK_LEN", "4096")
    shapes = Shapes(slots=32, context=32768, chunk=512)
    setup = EngineSetup(mode=Mode.PREFIX, shapes=shapes, dtype="float16")
    assert registry.load("sendnn").shape_problem(setup) is None
    assert registry.load("sendnn").environment(setup)["VLLM_DT_CHUNK_LEN"] == "512"


@pytest.mark.parametrize(
    ("kind", "quantized", "machine", "limit"),
    [
        ("decoder", False, "s390x", {"probability": 0.08}),
        ("decoder", True, "x86_64", {"probability": 0.17}),
        ("decoder", True, "ppc64le", {"probability": 0.24}),
        ("decoder", True, "s390x", {"probability": 0.29}),
        ("embedding", False, "x86_64", {"pooling": 0.3162}),
        ("scoring", False, "x86_64", {"pooling": 0.02}),
    ],
)
def test_the_plugins_limits(monkeypatch, kind, quantized, machine, limit):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    setup = EngineSetup(mode=Mode.STATIC, shapes=Shapes(), dtype="float16", kind=kind)
    given = registry.load("sendnn").tolerance(setup, quantized)
    assert given.compact() == pytest.approx(limit, rel=1e-3)


def test_a_card_gets_a_fresh_process_and_shapes_that_compile():
    card = registry.load("sendnn")
    setup = EngineSetup(mode=Mode.CONTINUOUS, shapes=card.shapes, dtype="float16")
    assert not card.forks_engines
    assert card.shape_problem(setup) is None
    assert not [name for name in card.environment(setup) if name.startswith("TORCH_SENDNN")]
    assert "512" in card.shape_problem(
        EngineSetup(mode=setup.mode, shapes=Shapes(context=256), dtype="float16")
    )
