"""These tests cover the generated models, their folders, and the table of architectures."""

import json
import shutil
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from vllm_spyre_tests import UsageError
from vllm_spyre_tests._backends import registry
from vllm_spyre_tests._config import Options, Settings
from vllm_spyre_tests._models import contents, drafters, folders, locate, miniature, variants
from vllm_spyre_tests._report import Row, architectures

FINGERPRINTS = {
    "tiny-llama": "13e61747099e7a5c",
    "tiny-granite": "09a3430a0638e2d6",
    "tiny-long": "1d245d20cfbc93da",
    "tiny-qwen3-head128": "391629be4977f772",
    "tiny-gemma3-head256": "d9acf30f2292134c",
    "tiny-roberta-scoring": "9352399a532e4ef8",
    "tiny-embedding": "c1590932abbf232b",
    "layout:plain": "a4236f939611d73d",
    "layout:plain_pieces": "0fdf83fc9d4e92ca",
    "tiny-qwen3": "b7a9d5facb31ccfe",
    "tiny-granitemoehybrid": "fcf1fdfc0372f028",
    "tiny-gpt-bigcode": "f39763d4298041a7",
    "tiny-mistral": "0bd2a402b3b155e0",
    "tiny-mixtral": "bfa9d6c609200c16",
    "tiny-llama3": "42f02587c08bd38d",
    "tiny-llama2": "2b9752b118f8b775",
    "tiny-fp8": "208dd0a3382867f9",
    "tiny-int8": "f271b3ba533927bf",
    "tiny-llava-next": "9291b22d49cd6193",
    "tiny-mistral3": "a46c9747fa25ae99",
    "tiny-narrow": "9d42a78f316cda14",
    "tiny-narrow-40k": "bcf48e3186209a96",
    "tiny-narrow-embedding": "0a0a8e6b3fdb4298",
    "tiny-narrow-images": "6d864cfc77e95bbf",
    "tiny-narrow-scoring": "6499d9b758eca560",
}
LARGE = {
    "architectures": ["GraniteForCausalLM"],
    "model_type": "granite",
    "num_hidden_layers": 40,
    "hidden_size": 1024,
    "intermediate_size": 12800,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 259,
    "rope_theta": 1e7,
    "attention_multiplier": 0.0078125,
    "logits_scaling": 16.0,
    "tie_word_embeddings": True,
    "bos_token_id": 257,
    "eos_token_id": 258,
}


@pytest.mark.parametrize("name", dict.fromkeys([*locate.BUILT_IN, *FINGERPRINTS]))
def test_a_released_model_keeps_the_bytes_that_stored_transcripts_need(name):
    assert contents.fingerprint(locate.fetch(name, None, None))[:16] == FINGERPRINTS[name]


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_SPYRE_TESTS_CACHE", str(tmp_path / "cache"))


@pytest.mark.usefixtures("empty_cache")
def test_the_present_code_writes_the_released_bytes_into_an_empty_cache():
    """A cache that an earlier version has filled would hide a change from the test above."""
    for name in ("tiny-llama", "tiny-granite", "tiny-long", "tiny-embedding"):
        assert contents.fingerprint(locate.fetch(name, None, None))[:16] == FINGERPRINTS[name]
    head = drafters.eagle_head(locate.fetch("tiny-llama", None, None))
    assert contents.fingerprint(head)[:16] == "204c5b8483f8b102"


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize("file", ["model.safetensors", "1_Pooling/config.json"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(bytes(path.stat().st_size)),
    ],
    ids=["deleted", "truncated", "zeroed"],
)
def test_a_damaged_generated_model_is_generated_again(file, damage):
    damage(locate.fetch("tiny-embedding", None, None) / file)
    folder = locate.fetch("tiny-embedding", None, None)
    assert contents.fingerprint(folder)[:16] == FINGERPRINTS["tiny-embedding"]


def test_a_write_that_fails_leaves_no_half_of_a_folder(tmp_path):
    def write(draft):
        (draft / "config.json").write_text("{}")
        raise OSError("no room")

    with pytest.raises(OSError, match="no room"):
        folders.ensure(tmp_path / "model", write)
    assert not folders.is_complete(tmp_path / "model")
    assert not list(tmp_path.rglob("config.json"))


def test_a_folder_that_several_workers_want_is_written_once(tmp_path):
    drafts = []

    def write(draft):
        drafts.append(draft)
        time.sleep(0.1)
        (draft / "config.json").write_text("{}")

    def read(_):
        return (folders.ensure(tmp_path / "model", write) / "config.json").read_text()

    with ThreadPoolExecutor(4) as workers:
        assert list(workers.map(read, range(4))) == ["{}"] * 4
    assert len(drafts) == 1


@pytest.mark.usefixtures("empty_cache")
def test_a_variant_follows_a_model_that_has_moved_or_gained_a_file(tmp_path):
    model = shutil.copytree(locate.fetch("tiny-llama", None, None), tmp_path / "first")
    variant = variants.with_config(model, LARGE)
    model = model.rename(tmp_path / "second")
    assert variants.with_config(model, LARGE) == variant
    assert (variant / "model.safetensors").resolve().parent == model
    (model / "processor_config.json").write_text("{}")
    assert (variants.with_config(model, LARGE) / "processor_config.json").is_file()
    assert contents.config(variant) == LARGE


def test_importing_the_package_loads_no_heavy_library():
    program = """
import importlib, sys
import vllm_spyre_tests._models as models
for name in set(models.__all__) - {"parts", "sensitivity"}:
    importlib.import_module(f"{models.__name__}.{name}")
print(sorted({"numpy", "torch", "transformers"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


def test_a_miniature_differs_only_in_its_sizes():
    small = miniature.shrunk(LARGE)
    assert {key: value for key, value in small.items() if LARGE[key] != value} == {
        "num_hidden_layers": 2,
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
    }


def test_a_miniature_has_a_layer_of_each_type():
    types = ["mamba"] * 30 + ["sliding_attention"] * 9 + ["attention"]
    small = miniature.shrunk(LARGE | {"layer_types": types})
    assert small["layer_types"] == ["mamba", "sliding_attention", "attention"]
    assert small["num_hidden_layers"] == 3


def original(folder, **changes):
    """Write a large model's small files without weights, and return the name of its miniature."""
    (folder / "big").mkdir()
    for path in locate.on_disk("tiny-llama", None, None).glob("tokenizer*"):
        (folder / "big" / path.name).write_bytes(path.read_bytes())
    (folder / "big/config.json").write_text(json.dumps(LARGE | changes))
    return f"tiny:{folder / 'big'}"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": None}, "cannot be shrunk: .* no number of layers"),
        ({"num_key_value_heads": 5}, "32 heads do not form 5 groups"),
        ({"quantization_config": {"quant_method": "gptq"}}, "it is quantised"),
    ],
)
def test_what_cannot_be_shrunk_says_why(tmp_path, changes, cause):
    with pytest.raises(UsageError, match=cause):
        locate.fetch(original(tmp_path, **changes), None, None)


@pytest.mark.long
def test_a_miniature_of_a_folder_runs_and_is_not_shown_as_its_original(warm):
    original(warm.folder)
    result = warm("check", "--model", "tiny:./big", "--mode", "chunked", "-m", "basic")
    assert result.code == 0
    assert result.report["summary"]["tokens_checked"] == 80
    assert " tiny:big " in result.output


def test_a_users_folder_keeps_a_name_that_the_zoo_has_too(tmp_path):
    (tmp_path / "tiny-qwen3").mkdir()
    (tmp_path / "tiny-qwen3/config.json").write_text("{}")
    (model,) = Settings(Options(model=["tiny-qwen3"]), tmp_path).models(registry.load("eager"))
    assert model.entry.id == str(tmp_path / "tiny-qwen3")


def test_the_table_of_architectures_calls_passed_only_what_was_compared():
    def row(backend, architecture, checked=(), cause=None, **outcomes):
        known = {"outcomes": Counter(outcomes), "checked": set(checked), "skip_cause": cause}
        return Row(backend, "prefix", f"my/{architecture}", "", architecture=architecture, **known)

    rows = [
        row("eager", "a", ["compared"], passed=3),
        row("eager", "b", ["compared"], passed=3),
        row("eager", "b", ["compared"], failed=1),
        row("eager", "c", cause="unsupported architecture", skipped=3),
        row("eager", "d", ["compared"], known_failure=3),
        row("other", "a", ["liveness"], passed=3),
        row("other", "b", inconclusive=3),
    ]
    assert architectures.table(rows) == [
        ["architecture", "model", "eager", "other"],
        ["a", "a", "passed", "not compared"],
        ["b", "b", "failed", "not checked"],
        ["c", "c", "not supported", "-"],
        ["d", "d", "only known failures", "-"],
    ]


def test_the_bound_on_a_models_cache():
    folder = locate.fetch("tiny-qwen3", None, None, weights=False)
    assert contents.float32_cache_size(folder, 10) == 2 * 4 * 2 * (2 * 64) * 10


def test_a_full_width_miniature_loses_only_layers():
    assert miniature.shrunk(LARGE, full_width=True) == LARGE | {"num_hidden_layers": 2}
    assert miniature.original_of("tiny:full-width:org/model") == "org/model"
