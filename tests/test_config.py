"""Models, overrides, precedence, and files as people save them."""

import codecs
import json
import shutil

import huggingface_hub.errors
import pytest

from vllm_spyre_tests import EngineSetup, Mode, UsageError
from vllm_spyre_tests._backends import registry
from vllm_spyre_tests._base import files
from vllm_spyre_tests._config import Options, read_prompts
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._models import contents, locate
from vllm_spyre_tests._plan import plan
from vllm_spyre_tests._records import Scenario, Where
from vllm_spyre_tests._session import read_settings

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MICRO = "ibm-ai-platform/micro-g3.3-8b-instruct-1b"


@pytest.fixture
def load(tmp_path):
    def settings(text="", name="vllm-spyre-tests.toml", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_settings(Options(**{"backend": ["eager,sendnn"], **options}), tmp_path)

    return settings


def models(settings, backend="eager"):
    return {model.entry.id: model.entry for model in settings.models(registry.load(backend))}


def test_defaults(load):
    cpu, spyre = models(load()), models(load(), "sendnn")
    assert (cpu[SMOL].tests, cpu["tiny-llama"].tests, spyre[MICRO].tests) == ("basic", "all", "all")
    assert not {SMOL, "tiny-llama", "tiny-granite"} & spyre.keys()
    assert spyre["ibm-granite/granite-3.3-8b-instruct"].marks == ("full_model",)
    assert (cpu[SMOL].tensor_parallel, spyre[MICRO].tensor_parallel) == ((1, 2), (1, 2, 4, 8))


def test_hardware_replaces_adds_drops_and_overrides(load):
    settings = load("""
        models = ["o/a", "o/b", { id = "o/c", shapes = { slots = 2 }, engine_args = { x = 1 } }]
        [hardware.spyre]
        replace = { "o/a" = "o/z" }
        add = ["o/d"]
        drop = ["o/b"]
        override."o/c" = { shapes = { context = 1024 }, engine_args = { y = 2 } }
    """)
    assert list(models(settings)) == ["o/a", "o/b", "o/c"]
    spyre = models(settings, "sendnn")
    assert list(spyre) == ["o/z", "o/c", "o/d"]
    assert (spyre["o/c"].shapes.slots, spyre["o/c"].shapes.context) == (2, 1024)
    assert spyre["o/c"].engine_args == {"x": 1, "y": 2}


def test_a_default_can_be_replaced_by_its_listed_name(load):
    spyre = models(load(f'hardware.spyre.replace = {{ "{SMOL}" = "o/z" }}'), "sendnn")
    assert "o/z" in spyre
    assert MICRO not in spyre


@pytest.mark.parametrize("prefix", ["VLLM_SPYRE_TEST_", "SENDNN_INFERENCE_TEST_"])
def test_precedence(load, monkeypatch, prefix):
    text = 'models = [{ id = "o/file", revision = "r" }]\nbackends = ["native"]'
    assert [backend.name for backend in load(text, backend=[]).backends] == ["native"]
    monkeypatch.setenv(f"{prefix}MODEL_LIST", " o/x , o/file,")
    monkeypatch.setenv(f"{prefix}BACKEND_LIST", "eager , inductor")
    assert [backend.name for backend in load(text, backend=[]).backends] == ["eager", "inductor"]
    assert {k: v.revision for k, v in models(load(text)).items()} == {"o/x": None, "o/file": "r"}
    assert [entry.tests for entry in models(load(text, model=[SMOL])).values()] == ["all"]


def test_model_dir_and_paths_relative_to_the_file(load, tmp_path, monkeypatch):
    folder = shutil.copytree(
        locate.on_disk("tiny-llama", None, None), tmp_path / "my models" / "o" / "m"
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "conf").mkdir()
    for name in ("../my models/o/m", "~/my models/o/m"):
        assert list(models(load(f'models = ["{name}"]', "conf/c.toml", config="conf/c.toml"))) == [
            str(folder)
        ]
    monkeypatch.setenv("VLLM_SPYRE_TEST_MODEL_DIR", "~/my models")
    assert locate.fetch("o/m", None, load().model_dir) == folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_people_save_them(load, tmp_path, encoding, newline):
    def saved(text):
        return text.replace("\n", newline).encode(encoding)

    assert list(
        models(load(saved('\n[tool.vllm-spyre-tests]\n\nmodels = [ " o/a " ]\n'), "pyproject.toml"))
    ) == ["o/a"]
    (tmp_path / "p.txt").write_bytes(saved("Café\n\n  two\n"))
    (tmp_path / "p.jsonl").write_bytes(saved('"Café"\n\n{"prompt": "  two"}'))
    assert (
        read_prompts(tmp_path / "p.txt") == read_prompts(tmp_path / "p.jsonl") == ("Café", "  two")
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("modells = []", ["'modells'", "'models'"]),
        ('[[models]]\nid = "a"\nrevison = "b"', ["models[0].revison", "'revision'"]),
        ('models = [{ id = "a", shapes = { slot = 1 } }]', ["shapes.slot", "'slots'"]),
        ('modes = ["continous"]', ["modes[0]", "'continuous'"]),
        ('backends = ["eagre"]', ["'eager'"]),
        ("[hardware.spire]", ["'spyre'"]),
        ('hardware.cpu.drop = ["tiny-lama"]', ["'tiny-llama'"]),
        ('hardware.cpu.override."tiny-lama" = {}', ["'tiny-llama'"]),
        ('retired_failures = ["allowed-token-id"]', ["'allowed-token-ids'"]),
        ('models = [{ id = "a", reference = "b" }]', ["tolerance"]),
        ('models = [{ id = "a", tolerance = { logprob = nan } }]', ["logprob"]),
        ("format = 3", ["format 1 to 2"]),
        ("models = [", ["not valid TOML"]),
        (b"# caf\xe9", ["UTF-8"]),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(load, text, words):
    with pytest.raises(UsageError) as error:
        load(text, backend=[])
    assert all(word in str(error.value) for word in ["vllm-spyre-tests.toml", *words])


def test_shapes_that_spyre_cannot_take_are_refused(load):
    with pytest.raises(UsageError, match="multiple of 64"):
        plan(load('models = [{ id = "tiny-llama", shapes = { chunk = 100 } }]'), FEATURES)


def test_oversized_files_are_refused(tmp_path):
    with (path := tmp_path / "big").open("wb") as file:
        file.truncate(2**33)
    with pytest.raises(UsageError, match="at most 16 MiB"):
        read_prompts(path)
    with pytest.raises(UsageError, match="at most 16 MiB"):
        files.load(Scenario, path, "scenario")


def test_a_scenario_survives_saving(tmp_path):
    requests = [{"prompt": [1], "logit_bias": {"3": 2.0}, "logprobs": None, "stop": ["\n"]}]
    (path := tmp_path / "s.json").write_bytes(
        codecs.BOM_UTF8 + json.dumps({"format": 1, "requests": requests}).encode()
    )
    scenario = files.load(Scenario, path, "scenario")
    files.save(scenario, path)
    assert files.load(Scenario, path, "scenario") == scenario
    path.write_text('{"format": 1, "requests": [{"prompt": [1], "max_token": 3}]}')
    with pytest.raises(UsageError, match=r"requests\[0\].max_token.*'max_tokens'"):
        files.load(Scenario, path, "scenario")


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        ({"architectures": ["GraniteForCausalLM"]}, "decoder"),
        ({"architectures": ["RobertaModel"]}, "embedding"),
        ({"architectures": ["BertForSequenceClassification"]}, "scoring"),
        ({"architectures": ["BartModel"], "is_encoder_decoder": True}, "encoder_decoder"),
    ],
)
def test_kinds(tmp_path, config, kind):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert contents.kind(tmp_path) == kind


@pytest.mark.parametrize(
    ("name", "words"), [("GatedRepoError", "gated"), ("RepositoryNotFoundError", "spelling")]
)
def test_hub_errors_become_one_message(monkeypatch, name, words):
    def refuse(*_, **__):
        raise OSError.__new__(getattr(huggingface_hub.errors, name))

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(UsageError, match=f"o/absent.*{words}.*HF_TOKEN"):
        locate.fetch("o/absent", None, None)


def test_a_model_listed_twice_with_other_settings_is_refused(load):
    assert list(models(load('models = ["o/a", "o/a"]'))) == ["o/a"]
    with pytest.raises(UsageError, match="o/a twice"):
        load('models = ["o/a", { id = "o/a", revision = "b" }]')


def test_a_model_that_lacks_the_mode_is_skipped_and_not_dropped(load):
    settings = load('models = [{ id = "tiny-embedding", kind = "embedding" }]', mode=["chunked"])
    assert "no chunked mode for embedding" in plan(settings, FEATURES)[0].skip_reason


def test_a_models_files_are_read_even_if_its_kind_is_given(load, tmp_path):
    folder = shutil.copytree(locate.on_disk("tiny-llama", None, None), tmp_path / "mine")
    changes = {"n_positions": 300, "quantization_config": {"bits": 8}}
    (folder / "config.json").write_text(json.dumps(contents.config(folder) | changes))
    spec = plan(load('models = [{ id = "./mine", kind = "decoder" }]'), FEATURES)[0]
    assert spec.setup.shapes.context == 256
    assert "quantized" in spec.marks


def test_a_known_failure_names_models_and_backends_as_the_rest_of_the_file_does(load, tmp_path):
    def with_known(where):
        entry = 'id = "ours", plugin = "vllm", reason = "r", tests = [], findings = []'
        return load(f"known_failures = [{{ {entry}, {where} }}]")

    def applies(where, dtype="float32"):
        eager = registry.load("eager")
        setup = EngineSetup(mode=Mode.STATIC, shapes=eager.shapes, dtype=dtype)
        found = with_known(where).known_failures.on(eager, setup, str(tmp_path / "mine"))
        return "ours" in [known.id for known in found]

    assert applies('models = ["./mine"]')
    assert applies('dtypes = ["bfloat16"]', "bfloat16")
    assert not applies('dtypes = ["bfloat16"]', "float32")
    with pytest.raises(UsageError, match="Did you mean 'eager'"):
        with_known('backends = ["eagr"]')
    with pytest.raises(UsageError, match="Did you mean 'min_p'"):
        with_known('avoid = ["minp"]')


@pytest.mark.parametrize(("stored", "held_to"), [("float32", "float32"), ("bfloat16", "float16")])
def test_inductor_is_held_to_what_it_makes_of_the_weights(load, tmp_path, stored, held_to):
    folder = shutil.copytree(locate.on_disk("tiny-llama", None, None), tmp_path / "mine")
    (folder / "config.json").write_text(
        json.dumps(contents.config(folder) | {"torch_dtype": stored})
    )
    spec = plan(load(model=[str(folder)], backend=["inductor"]), FEATURES)[0]
    assert (spec.setup.dtype, spec.skip_reason) == (held_to, None)


@pytest.mark.parametrize(
    ("versions", "installed", "carried"),
    [
        ("==2.6.3", "2.6.3", False),
        ("==2.6.3", "2.6.4.dev3+gabc", True),
        ("==2.6.3", "2.6.3.post1.dev2", True),
        ("==2.6.3", "0.1.dev1", True),
        ("==2.6.3", "2.6.4", False),
        ("==2.6.3", "2.6.5.dev1", False),
        ("==2.6.3", "3.0.0", False),
        ("==2.6.3", "2.6.2", False),
        ("==2.6.3", "2.5.1.dev4", False),
        (">=2.6,<2.7", "2.7.1.dev1", False),
        ("", "2.7.0", False),
    ],
)
def test_a_pin_covers_only_the_builds_that_follow_its_release(versions, installed, carried):
    assert Where(plugin="p", versions=versions).is_followed_by(installed) == carried


@pytest.mark.parametrize(
    ("place", "precisions"),
    [
        ("hardware.cpu", ["dlfloat16", "float8"]),
        ('hardware.cpu.override."tiny-fp8"', ["float32", "dlfloat16"]),
    ],
)
def test_an_fp8_model_takes_only_a_precision_of_its_own(load, place, precisions):
    settings = load(
        f'{place}.precision = "dlfloat16"', model=["tiny-llama,tiny-fp8"], backend=["eager"]
    )
    assert [*{t.model.id: t.precision for t in plan(settings, FEATURES)}.values()] == precisions
