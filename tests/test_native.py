"""How `native` fits itself to what vLLM says of its platform. No engine runs here."""

import pytest

from vllm_spyre_tests import Capability, DevicesBusy, EngineSetup, Mode, UsageError
from vllm_spyre_tests._backends import locks, native, platform
from vllm_spyre_tests._backends.platform import Platform

GPUS = Platform(
    name="vllm.platforms.cuda.NvmlCudaPlatform",
    distribution="vllm",
    hardware="gpu",
    devices=2,
    device_variable="CUDA_VISIBLE_DEVICES",
    memory=80 * 2**30,
    dtypes=["float32", "bfloat16", "float16"],
    blocks=[16, 32],
    has_lora=True,
)


@pytest.fixture
def fitted(monkeypatch, tmp_path):
    def backend(found):
        monkeypatch.setattr(platform, "active", lambda: found)
        return native.Native()

    monkeypatch.setattr(native, "spyre_plugin", lambda: None)
    monkeypatch.setenv(locks.LOCKS_VARIABLE, str(tmp_path))
    return backend


def test_an_accelerator_gets_new_processes_its_graphs_and_little_memory(fitted):
    backend = fitted(GPUS)
    setup = EngineSetup(mode=Mode.PREFIX, shapes=backend.shapes, dtype="float32")
    assert (backend.hardware, backend.forks_engines, backend.device_count()) == ("gpu", False, 2)
    assert "enforce_eager" not in backend.engine_args(setup)
    assert backend.environment(setup)["TRITON_F32_DEFAULT"] == "ieee"
    assert backend.memory_args(8 * 2**30) == {"gpu_memory_utilization": 0.1}
    assert backend.memory_args(800 * 2**30) == {"gpu_memory_utilization": 0.9}


def test_engines_get_different_devices_among_the_visible_ones(fitted, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-ab")
    backend = fitted(GPUS)
    with backend.claim_devices(1, 0, print) as first, backend.claim_devices(1, 0, print) as second:
        assert [*first.values(), *second.values()] == ["5", "GPU-ab"]
        with (
            pytest.raises(DevicesBusy, match="gpu 5 is locked"),
            backend.claim_devices(1, 0, print),
        ):
            pass


def test_a_vendors_platform_is_tested_in_what_it_says_that_it_has(fitted):
    changes = {"dtypes": ["float16"], "blocks": [64, 128], "has_lora": False}
    backend = fitted(GPUS.but(distribution="acme", hardware="npu", **changes))
    assert (backend.plugin, backend.hardware, backend.dtypes) == ("acme", "npu", ("float16",))
    assert (backend.shapes.block, backend.shapes.chunk) == (64, 128)
    assert not {Capability.LORA, Capability.SPECULATION} & set(backend.capabilities)


def test_without_a_platform_the_cause_is_given(fitted, monkeypatch):
    def fail():
        raise UsageError("vLLM names no platform: no device")

    monkeypatch.setattr(platform, "active", fail)
    assert native.Native().unavailable() == "vLLM names no platform: no device"


def test_the_real_vllm_is_asked_once(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_SPYRE_TESTS_CACHE", str(tmp_path))
    found = platform.active()
    assert found.name == "vllm_spyre.platform.SpyrePlatform"
    assert found.distribution.replace("_", "-") == "vllm-spyre"
    monkeypatch.setattr(platform, "_ask", None)
    assert platform.active() == found
