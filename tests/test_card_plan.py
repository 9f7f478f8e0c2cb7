"""Which engines a pod of cards starts, and with what shapes. Nothing here starts one."""

import json
import os
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, models

from tests import plans
from tests.kit import ROOT
from vllm_spyre_tests import Mode, UsageError
from vllm_spyre_tests._backends import STAND_IN, cards, supported
from vllm_spyre_tests._config import Options, Settings
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._plan import plan
from vllm_spyre_tests._processes import CONTAINED

_GRANITE_8B = {
    "model_type": "granite",
    "num_hidden_layers": 40,
    "max_position_embeddings": 131072,
    "hidden_size": 4096,
    "vocab_size": 49159,
    "num_key_value_heads": 8,
    "num_attention_heads": 32,
}
_MICRO = _GRANITE_8B | {
    "architectures": ["GraniteForCausalLM"],
    "num_hidden_layers": 4,
    "intermediate_size": 12800,
    "torch_dtype": "bfloat16",
}
_ROBERTA_LARGE = {
    "model_type": "roberta",
    "num_hidden_layers": 24,
    "max_position_embeddings": 514,
    "position_embedding_type": "absolute",
    "hidden_size": 1024,
    "vocab_size": 50265,
    "num_attention_heads": 16,
}
_FP8 = supported._FACTS["fp8"] | {"format": "float-quantized", "ignore": ["lm_head"]}
_DEFAULT_MODELS = {
    "ibm-ai-platform/micro-g3.3-8b-instruct-1b/config.json": _MICRO,
    "ibm-granite/granite-3.3-8b-instruct/config.json": _MICRO | {"num_hidden_layers": 2},
    "ibm-ai-platform/micro-g3.3-8b-instruct-1b-FP8/config.json": _MICRO
    | {"quantization_config": _FP8},
    "cross-encoder/stsb-roberta-large/config.json": _ROBERTA_LARGE
    | {"architectures": ["RobertaForSequenceClassification"], "id2label": {"0": "LABEL_0"}},
    "sentence-transformers/all-roberta-large-v1/config.json": _ROBERTA_LARGE
    | {"architectures": ["RobertaForMaskedLM"]},
    "sentence-transformers/all-roberta-large-v1/sentence_bert_config.json": {
        "max_seq_length": 256,
        "do_lower_case": False,
    },
    "sentence-transformers/all-roberta-large-v1/1_Pooling/config.json": {
        "pooling_mode_mean_tokens": True
    },
    "sentence-transformers/all-roberta-large-v1/modules.json": [
        {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}
    ],
}
"""The sizes of a card's default models, by the files that vLLM reads them from."""


@pytest.fixture(autouse=True)
def _four_cards(tmp_path, monkeypatch):
    (tmp_path / "dev/vfio").mkdir(parents=True)
    for group in "1234":
        (tmp_path / "dev/vfio" / group).touch()
    monkeypatch.setenv(cards.ROOT_VARIABLE, str(tmp_path))
    monkeypatch.setenv("AIU_WORLD_SIZE", "4")
    for name in ("SPYRE_DEVICES", "AIU_WORLD_RANK_0"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.long
@pytest.mark.parametrize("plugin", ["sendnn-inference", "vllm-spyre"])
def test_the_default_plan_has_15_starts(tmp_path, plugin):
    engines = plans.collected(tmp_path, "-m", "spyre", plugin=plugin).engines
    assert len(engines) + sum("no_speedups" in name for name in engines) == 15, engines
    assert "sendnn-prefix-micro-g3.3-8b-instruct-1b-tp4-mp" in engines
    assert any("FP8" in name for name in engines)


@pytest.mark.long
def test_the_plugin_takes_each_engine_of_the_default_plan_at_the_models_real_sizes(tmp_path):
    for name, content in _DEFAULT_MODELS.items():
        (path := tmp_path / "models" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content))
        Tokenizer(models.BPE()).save(str(path.with_name("tokenizer.json")))
    variables = {
        "VLLM_SPYRE_TEST_MODEL_DIR": str(tmp_path / "models"),
        "PYTHONPATH": f"{STAND_IN}:{ROOT}",
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
        "HF_HUB_OFFLINE": "1",
    }
    command = [sys.executable, "-m", "tests.card_plan"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | CONTAINED | variables, check=True)
    engines = json.loads((tmp_path / "engines.json").read_text())
    assert len(engines) >= 14
    assert {name: found for name, found in engines.items() if isinstance(found, str)} == {}
    assert max(found["context"] * found["slots"] for found in engines.values()) <= 32 * 2048


def test_a_mode_that_is_named_keeps_its_sharded_engines(tmp_path):
    options = Options(backend=["sendnn"], model=["tiny-llama"], mode=["static,chunked"])
    specs = plan(Settings(options, tmp_path), FEATURES)
    assert not [t.id for t in specs if "slow" in t.model.marks]


def registered(folder, config, more=""):
    """The offline engines of a model that is only its small files, by mode and size."""
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(config))
    Tokenizer(models.BPE()).save(str(folder / "model/tokenizer.json"))
    (folder / "vllm-spyre-tests.toml").write_text(
        f'[[models]]\nid = "./model"\nregistered_shapes = true\n{more}'
    )
    specs = plan(Settings(Options(backend=["sendnn"]), folder), FEATURES)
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
    assert specs[Mode.PREFIX, 4].is_least_parallel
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
