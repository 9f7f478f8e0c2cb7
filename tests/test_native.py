"""How `native` fits itself to what vLLM says of its platform. No engine runs here."""

import pytest

from tests import plans
from vllm_spyre_tests import Capability, DevicesBusy, EngineSetup, Mode, UsageError
from vllm_spyre_tests._backends import Platform, locks, native, platform

DTYPES = ["bfloat16", "float16", "float32"]
GPUS = Platform(
    name="vllm.platforms.cuda.NvmlCudaPlatform",
    distribution="vllm",
    hardware="gpu",
    devices=2,
    device_variables=["CUDA_VISIBLE_DEVICES"],
    memory=80 * 2**30,
    dtypes=DTYPES,
    feature_dtypes={"lora": DTYPES, "quantized": DTYPES},
    offers=["lora"],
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
    changes = {"dtypes": ["float16"], "shapes": native.shapes_for(64), "offers": []}
    backend = fitted(GPUS.but(distribution="acme", hardware="npu", **changes))
    assert (backend.plugin, backend.hardware, backend.dtypes) == ("acme", "npu", ["float16"])
    assert (backend.shapes.block, backend.shapes.chunk) == (64, 128)
    assert not {Capability.LORA, Capability.SPECULATION} & set(backend.capabilities)
    assert Capability.SPECULATION in backend.possible_capabilities


def test_without_a_platform_the_cause_is_given(fitted, monkeypatch):
    def fail():
        raise UsageError("vLLM names no platform: no device")

    monkeypatch.setattr(platform, "active", fail)
    assert native.Native().unavailable() == "vLLM names no platform: no device"


def test_the_real_vllm_is_asked_once(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_SPYRE_TESTS_CACHE", str(tmp_path))
    found = platform.active(tries=False)
    assert found.name == "vllm_spyre.platform.SpyrePlatform"
    assert found.distribution.replace("_", "-") == "vllm-spyre"
    monkeypatch.setattr(platform, "_ask", None)
    assert platform.active(tries=False) == found


def test_rocm_gets_both_of_its_variables(fitted, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,4")
    both = ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"]
    with fitted(GPUS.but(device_variables=both)).claim_devices(1, 0, print) as variables:
        assert variables == dict.fromkeys(both, "3")


def test_with_no_variable_to_choose_by_only_the_first_device_will_do(fitted):
    backend = fitted(GPUS.but(device_variables=[]))
    with backend.claim_devices(1, 0, print) as variables:
        assert variables == {}
        with pytest.raises(DevicesBusy), backend.claim_devices(1, 0, print):
            pass


@pytest.mark.parametrize(
    ("nodes", "count"), [(["accel0", "accel1"], 2), (["vfio/vfio", "vfio/0"], 1), ([], 0)]
)
def test_tpu_chips_are_counted_by_their_nodes(tmp_path, nodes, count):
    (tmp_path / "vfio").mkdir()
    for node in nodes:
        (tmp_path / node).touch()
    assert platform.tpu_chips(tmp_path) == count


def engines(found, folder, *options):
    return plans.collected(folder, *options, on=found).engines


@pytest.mark.long
def test_the_default_run_on_gpus_has_15_starts(tmp_path):
    started = engines(GPUS.but(devices=8), tmp_path)
    assert len(started) == 14, started  # one starts twice, from a cold and a warm compile cache
    for part in ("tp4", "server", "chunked", "no_speedups", "float32"):
        assert any(part in name for name in started), part


@pytest.mark.long
def test_a_gpu_gets_no_adapter_and_no_fp8_in_float32(tmp_path):
    every = [
        n for n in engines(GPUS, tmp_path, "-m", "slow or not slow") if "lora" in n or "fp8" in n
    ]
    assert {"float16" in name for name in every} == {True}


@pytest.mark.long
def test_doctor_names_the_plugin_and_its_library_and_why_it_did_not_load(kit):
    result = kit("doctor", VLLM_PLUGINS="another")
    assert result.code == 1
    assert "vllm-spyre 1.10.0 (vllm_spyre:register)" in result.output.replace(
        "vllm_spyre 1", "vllm-spyre 1"
    )
    assert "; ibm-fms 1." in result.output
    assert "did not load: VLLM_PLUGINS does not name 'spyre'" in result.output


def test_an_architecture_gets_only_the_dtypes_that_vllm_runs_it_in(fitted):
    on_a_gpu, on_cpu = fitted(GPUS), fitted(GPUS.but(hardware="cpu"))
    assert on_a_gpu.dtypes_of("gemma3") == ["float32", "bfloat16"]
    assert (on_a_gpu.dtypes_of("qwen3_next"), on_cpu.dtypes_of("qwen3_next")) == (
        None,
        ["bfloat16"],
    )
    assert (on_a_gpu.modes_of("deepseek_v3"), on_cpu.modes_of("llama")) == (None, None)
    assert on_cpu.modes_of("deepseek_v3") == [Mode.CONTINUOUS]
