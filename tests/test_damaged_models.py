"""These tests cover folders with broken files, and Hub caches that another tool has filled."""

import hashlib
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kit import serving
from vllm_spyre_tests import UsageError
from vllm_spyre_tests._cli import main
from vllm_spyre_tests._models import locate

COMMIT = "a" * 40
_LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
_WEIGHTS, _INDEX, _SHARD = (
    "model.safetensors",
    "model.safetensors.index.json",
    "model-0000{}-of-00002.safetensors",
)


def cut(path):
    path.write_bytes(path.read_bytes()[:-40])


def dangle(path):
    path.unlink()
    path.symlink_to("nowhere")


def shard(folder, index):
    (folder / _WEIGHTS).rename(folder / _SHARD.format(1))
    if index:
        names = {"a": _SHARD.format(1), "b": _SHARD.format(2)}
        (folder / _INDEX).write_text(json.dumps({"weight_map": names}))


_DAMAGE = {
    "model.safetensors is a Git LFS pointer": lambda f: (f / _WEIGHTS).write_text(_LFS),
    "tokenizer.json is a Git LFS pointer": lambda f: (f / "tokenizer.json").write_text(_LFS),
    "model.safetensors is cut short": lambda f: cut(f / _WEIGHTS),
    "pytorch_model.bin is cut short": lambda f: (f / _WEIGHTS).rename(f / "pytorch_model.bin"),
    "tokenizer.json is cut short": lambda f: cut(f / "tokenizer.json"),
    "tokenizer.json is cut short or damaged": lambda f: (f / "tokenizer.json").write_text("{}"),
    "tokenizer_config.json is cut short": lambda f: cut(f / "tokenizer_config.json"),
    "lacks model-00002-of-00002.safetensors": lambda f: shard(f, index=True),
    "lacks model-00002": lambda f: shard(f, index=False),
    "is no index of shards": lambda f: (f / _INDEX).write_text('{"weight_map": '),
    "dangling link for model.safetensors": lambda f: dangle(f / _WEIGHTS),
    "dangling link for tokenizer.json": lambda f: dangle(f / "tokenizer.json"),
    "lacks weights": lambda f: (f / _WEIGHTS).unlink(),
}


@pytest.mark.parametrize("words", _DAMAGE)
def test_doctor_and_a_run_name_the_damage(kit, words, capsys, monkeypatch):
    folder = shutil.copytree(locate.on_disk("tiny-llama", None, None), kit.folder / "mine")
    _DAMAGE[words](folder)
    monkeypatch.setattr("vllm_spyre_tests._cli.main.interrupt_once", lambda: None)
    monkeypatch.setattr("vllm_spyre_tests._cli.doctor._plan", lambda _: iter(()))
    assert main.main(["doctor", "--model", str(folder)]) == 1
    assert words in capsys.readouterr().out.partition("Problems")[2]
    with pytest.raises(UsageError, match=words):
        locate.fetch(str(folder), None, None)


def cache_with(kit, model, without=(), main_is_known=True, commit=COMMIT):
    repository = kit.folder / "hub/models--o--m"
    source, ignore = locate.on_disk(model, None, None), shutil.ignore_patterns(*without)
    if main_is_known:
        kit.write("hub/models--o--m/refs/main", commit)
    return shutil.copytree(source, repository / "snapshots" / commit, ignore=ignore)


def fetch(kit, **env):
    """Fetch the model in a new process, since the Hub's client reads its variables on import."""
    program = "from vllm_spyre_tests._models import locate; print(locate.fetch('o/m', None, None))"
    env = {"HF_HUB_CACHE": str(kit.folder / "hub"), "HF_ENDPOINT": "http://127.0.0.1:1"} | env
    result = subprocess.run(
        [sys.executable, "-c", program], env=env, capture_output=True, text=True
    )
    return (result.stdout if result.returncode == 0 else result.stderr).splitlines()[-1]


def hub_of(folder):
    names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]

    def answer(handler):
        name = handler.path.partition(f"/resolve/{COMMIT}/")[2]
        if handler.path.startswith("/api/"):
            handler.reply(
                {"id": "o/m", "sha": COMMIT, "siblings": [{"rfilename": n} for n in names]}
            )
        elif name in names:
            data = (folder / name).read_bytes()
            handler.reply(data, ETag=hashlib.sha1(data).hexdigest(), X_Repo_Commit=COMMIT)
        else:
            handler.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)

    return serving(answer)


_POOLING = ("modules.json", "*_Pooling", "sentence_bert_config.json")


def test_a_partly_filled_cache_is_refused_offline_and_filled_online(kit):
    snapshot = cache_with(kit, "tiny-embedding", without=_POOLING)
    assert "lacks modules.json" in fetch(kit, HF_HUB_OFFLINE="1")
    assert "lacks modules.json" in fetch(kit)
    with hub_of(locate.on_disk("tiny-embedding", None, None)) as url:
        assert fetch(kit, HF_ENDPOINT=url) == str(snapshot)
    assert (snapshot / "modules.json").exists()
    assert list(snapshot.glob("*_Pooling/config.json"))


def test_a_model_that_has_no_such_file_needs_the_hub_only_once(kit):
    snapshot = cache_with(kit, "tiny-embedding", without=_POOLING)
    with hub_of(snapshot) as url:
        assert fetch(kit, HF_ENDPOINT=url) == str(snapshot)
    assert fetch(kit, HF_HUB_OFFLINE="1") == str(snapshot)


def test_a_cache_filled_at_a_pinned_commit_serves_offline(kit):
    snapshot = cache_with(kit, "tiny-llama", main_is_known=False)
    assert fetch(kit, HF_HUB_OFFLINE="1") == fetch(kit) == str(snapshot)
    cache_with(kit, "tiny-granite", main_is_known=False, commit="b" * 40)
    assert "several commits" in fetch(kit, HF_HUB_OFFLINE="1")


def test_a_second_form_that_nobody_reads_may_be_broken(tmp_path):
    folder = shutil.copytree(locate.on_disk("tiny-llama", None, None), tmp_path / "mine")
    for name in ("consolidated.safetensors", "tokenizer.model"):
        (folder / name).write_text(_LFS)
    (folder / "tokenizer.json.lock").touch()
    assert locate.fetch(str(folder), None, None) == folder


@pytest.mark.long
@pytest.mark.parametrize("layout", ["mistral_alone", "mistral_beside"])
def test_a_download_has_all_that_an_engine_needs_of_mistrals_format(kit, layout):
    published = locate.on_disk(f"layout:{layout}", None, None)
    with hub_of(published) as url:
        snapshot = Path(fetch(kit, HF_ENDPOINT=url))
    assert {p.name for p in snapshot.iterdir()} == {p.name for p in published.iterdir()}
    assert fetch(kit, HF_HUB_OFFLINE="1") == str(snapshot)
