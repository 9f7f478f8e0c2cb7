"""Which engines a pod of cards starts, and with what shapes. Nothing here starts one."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer, models

from vllm_spyre_tests import Mode, UsageError
from vllm_spyre_tests._backends import cards
from vllm_spyre_tests._config.settings import Options, Settings
from vllm_spyre_tests._plan.planning import plan

# Collects the suite as either plugin would have it, and prints the engines that have a test.
_COUNT = """
import json, sys, pytest
from vllm_spyre_tests._backends import base, spyre
from vllm_spyre_tests._pytest.items import planned
from vllm_spyre_tests._pytest.options import SUITE

spyre.spyre_plugin = lambda: sys.argv[1]
base.Backend.unavailable = lambda self: None

class Count:
    def pytest_collection_finish(self, session):
        tests = planned(session.items).values()
        ids = {s.id for test, s in tests if s.starts and test.needs <= s.capabilities}
        with open("engines.json", "w") as file:
            json.dump(sorted(ids), file)

arguments = ["-c", SUITE / "pytest.ini", "-p", "vllm_spyre_tests.plugin", "-p", "no:cacheprovider"]
sys.exit(pytest.main([*map(str, arguments), "--co", "-m", "spyre", str(SUITE)], [Count()]))
"""
_GRANITE_8B = {
    "model_type": "granite",
    "num_hidden_layers": 40,
    "max_position_embeddings": 131072,
    "hidden_size": 4096,
    "vocab_size": 49159,
    "num_key_value_heads": 8,
    "num_attention_heads": 32,
}


@pytest.fixture(autouse=True)
def _four_cards(tmp_path, monkeypatch):
    (tmp_path / "dev/vfio").mkdir(parents=True)
    for group in "1234":
        (tmp_path / "dev/vfio" / group).touch()
    monkeypatch.setenv(cards.ROOT_VARIABLE, str(tmp_path))
    monkeypatch.setenv("AIU_WORLD_SIZE", "4")
    for name in ("SPYRE_DEVICES", "AIU_WORLD_RANK_0"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(("plugin", "starts"), [("sendnn-inference", 15), ("vllm-spyre", 19)])
def test_the_default_plan_has_the_starts_that_the_docs_give(tmp_path, plugin, starts):
    subprocess.run([sys.executable, "-c", _COUNT, plugin], cwd=tmp_path, check=True)
    engines = json.loads((tmp_path / "engines.json").read_text())
    assert len(engines) == starts, engines
    assert (
        f"| {plugin} | {starts} |"
        in (Path(__file__).parents[1] / "docs/how-to/card.md").read_text()
    )
    assert "sendnn-prefix-micro-g3.3-8b-instruct-1b-tp4-mp-server" in engines


def test_a_mode_that_is_named_keeps_its_sharded_engines(tmp_path):
    options = Options(backend=["sendnn"], model=["tiny-llama"], mode=["static,chunked"])
    specs = plan(Settings(options, tmp_path))
    assert not [t.id for t in specs if "slow" in t.model.marks]


def registered(folder, config, more=""):
    """The offline engines of a model that is only its small files, by mode and size."""
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(config))
    Tokenizer(models.BPE()).save(str(folder / "model/tokenizer.json"))
    (folder / "vllm-spyre-tests.toml").write_text(
        f'[[models]]\nid = "./model"\nregistered_shapes = true\n{more}'
    )
    specs = plan(Settings(Options(backend=["sendnn"]), folder))
    return {(t.setup.mode, t.setup.tensor_parallel): t for t in specs if t.executor != "ray"}


def test_each_size_gets_its_registered_shapes(tmp_path):
    specs = registered(tmp_path, _GRANITE_8B)
    prefix = {size: t.setup.shapes for (mode, size), t in specs.items() if mode is Mode.PREFIX}
    sizes = {size: (shapes.slots, shapes.context, shapes.chunk) for size, shapes in prefix.items()}
    assert sizes == {1: (16, 3072, 1024), 2: (4, 8192, 1024), 4: (32, 32768, 1024)}
    assert specs[Mode.STATIC, 4].setup.shapes.warmup == ((7168, 1024, 4),)


def test_the_smallest_registered_size_gets_the_suite_and_given_shapes_win(tmp_path):
    fp8 = _GRANITE_8B | {"quantization_config": {"format": "float-quantized", "ignore": []}}
    specs = registered(tmp_path, fp8, "tensor_parallel = [2, 4]\nshapes = { chunk = 256 }")
    assert {size for _, size in specs} == {4}
    assert specs[Mode.PREFIX, 4].smallest
    assert specs[Mode.PREFIX, 4].setup.shapes.chunk == 256


def test_a_pooling_model_gets_its_warmup_shape(tmp_path):
    config = {"model_type": "roberta", "num_hidden_layers": 24, "vocab_size": 50265}
    (spec,) = registered(tmp_path, config, 'kind = "embedding"').values()
    assert [(length, batch) for length, _, batch in spec.setup.shapes.warmup] == [(128, 8)]


def test_a_model_that_the_plugin_does_not_register(tmp_path):
    with pytest.raises(UsageError, match="vllm-spyre registers none"):
        registered(tmp_path, _GRANITE_8B | {"num_hidden_layers": 2})


def test_a_list_of_models_that_cannot_be_read(tmp_path, monkeypatch):
    (tmp_path / "list.yaml").write_text("models: [1]")
    monkeypatch.setenv("VLLM_SPYRE_MODEL_CONFIG_FILE", str(tmp_path / "list.yaml"))
    with pytest.raises(UsageError, match=r"list\.yaml"):
        registered(tmp_path, _GRANITE_8B)
