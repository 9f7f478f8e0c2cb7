"""What the user asked for is done, or refused with the cause."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.kit import HEADER, ONE_ENGINE, beside
from tests.test_damaged_models import hub_of
from vllm_spyre_tests import UsageError, plugin
from vllm_spyre_tests._backends import registry
from vllm_spyre_tests._base import files
from vllm_spyre_tests._config import Options, Settings, read_prompts
from vllm_spyre_tests._models import contents, locate
from vllm_spyre_tests._report import Tally, text

_KEYS = 'modes = ["static"]\n'
_TABLE = "[tool.vllm-spyre-tests]\n"
_SCENARIO = '{"format": 1, "requests": [{"prompt": [1]}]}'
_TEARDOWN = """
@pytest.fixture
def afterwards(engine):
    yield
    engine.run([Request([1, 2], allowed_token_ids=[5])])

def test_it(engine, afterwards):
    engine.run([Request([1, 2])])
"""


def settings(kit, **options):
    (kit.folder / ".git").mkdir(exist_ok=True)
    return Settings(Options(**options), kit.folder)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("pyproject.toml", f"[tool.vllm_spyre_tests]\n{_KEYS}", r"not .tool.vllm_spyre_tests"),
        ("pyproject.toml", f"[tool.vllm-spyre-test]\n{_KEYS}", r"not .tool.vllm-spyre-test."),
        ("pyproject.toml", f"[vllm-spyre-tests]\n{_KEYS}", r"not .vllm-spyre-tests"),
        ("pyproject.toml", f"{_TABLE}[[models]]\nid = 'a'", "'models' is at the top"),
        ("vllm-spyre-tests.toml", _KEYS + _TABLE, "'modes' is at the top"),
        ("vllm_spyre_tests.toml", _KEYS, "named vllm-spyre-tests.toml"),
        ("vllm-spyre-tests.yaml", "modes: [static]", "named vllm-spyre-tests.toml"),
        (".vllm-spyre-tests.toml", _KEYS, "named vllm-spyre-tests.toml"),
        ("vllm-spyre-tests.toml.txt", _KEYS, "named vllm-spyre-tests.toml"),
        pytest.param(
            "vllm-spyre-tests.toml", "a." * 200_000 + "a = 1", "at most 64 parts", id="deep"
        ),
        pytest.param(
            "pyproject.toml", "[" + '"a" . ' * 60_000 + "a]", "at most 64 parts", id="table"
        ),
    ],
)
def test_a_configuration_that_would_not_be_read_is_refused(kit, name, content, words):
    kit.write(name, content)
    with pytest.raises(UsageError, match=words):
        settings(kit)


def test_a_dangling_link_to_the_configuration_is_refused(kit):
    (kit.folder / "vllm-spyre-tests.toml").symlink_to("moved.toml")
    with pytest.raises(UsageError, match=r"link to moved\.toml, which does not exist"):
        settings(kit)


def test_a_table_that_the_kits_own_file_overrules_is_told(kit):
    kit.write("pyproject.toml", f"[tool.vllm-spyre]\n{_TABLE}")
    assert settings(kit).notices == []
    kit.write("vllm-spyre-tests.toml", _KEYS)
    kit.write("vllm_spyre_tests.toml", _KEYS)
    lookalike, table = settings(kit).notices
    assert "vllm_spyre_tests.toml is not read" in lookalike
    assert "pyproject.toml is not read" in table


def test_scenarios_are_found_in_any_case_and_behind_links(kit):
    kit.write("vllm-spyre-tests.toml", 'scenarios = "cases"')
    (cases := kit.folder / "cases").mkdir()
    with pytest.raises(UsageError, match=r"no \.json file"):
        settings(kit)
    for name in ("cases/LOUD.JSON", "elsewhere/far.json", "cases/saved.json.txt"):
        kit.write(name, _SCENARIO)
    (cases / "linked").symlink_to("../elsewhere")
    (cases / "loop").symlink_to(".")
    found = settings(kit)
    assert [path.name for path in found.scenarios] == ["LOUD.JSON", "far.json"]
    assert "saved.json.txt is not run" in found.notices[0]
    (cases / "gone").symlink_to("../nowhere")
    with pytest.raises(UsageError, match="gone is a link to nothing"):
        settings(kit)


def test_a_model_dir_that_is_not_there_is_no_reason_to_use_the_hub(kit, monkeypatch):
    monkeypatch.setenv("VLLM_SPYRE_TEST_MODEL_DIR", "unmounted")
    with pytest.raises(UsageError, match=r"VLLM_SPYRE_TEST_MODEL_DIR: .*unmounted is not a folder"):
        settings(kit)
    kit.write("unmounted/o/m/README.md", "")
    with pytest.raises(UsageError, match=r"there is no config\.json"):
        locate.on_disk("o/m", None, settings(kit).model_dir)


@pytest.mark.long
def test_an_image_model_gets_its_image_tests_before_it_is_downloaded(kit):
    kit.write("vllm-spyre-tests.toml", 'models = [{ id = "o/m", kind = "decoder" }]')
    with hub_of(locate.fetch("tiny-mistral3", None, None)) as url:
        cold = {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(kit.folder / "hub")}
        result = kit("check", "--mode", "prefix", "-m", "multimodal", "--collect-only", **cold)
    assert (result.code, "test_images.py" in result.output) == (0, True)


@pytest.mark.long
def test_code_in_another_repository_is_fetched_for_a_model_that_is_trusted(warm):
    folder = shutil.copytree(locate.on_disk("tiny-llama", None, None), warm.folder / "mine")
    config = contents.config(folder) | {"auto_map": {"AutoConfig": "o/m--own.Own"}}
    (folder / "config.json").write_text(json.dumps(config))
    code = warm.write(
        "code/own.py", "from transformers import LlamaConfig\nclass Own(LlamaConfig): pass"
    )
    program = (
        "from vllm_spyre_tests._session import References, Services\n"
        f"print(References(Services(), None).of({str(folder)!r}, None, 'decoder', True).vocabulary)"
    )
    with hub_of(code.parent) as url:
        env = {"HF_ENDPOINT": url, "HF_HOME": str(warm.folder / "hub")}
        env[files.CACHE_VARIABLE] = str(warm.folder / "cache")
        ran = subprocess.run(
            [sys.executable, "-c", program], env=env, capture_output=True, text=True
        )
    assert "size=" in ran.stdout, ran.stderr
    assert (warm.folder / "cache").stat().st_mode & 0o077 == 0, "the cache holds users' prompts"


def test_the_cards_default_models_are_pinned(kit):
    models = settings(kit, backend=["sendnn"]).models(registry.load("sendnn"))
    runnable = [model.entry for model in models if model.entry.kind != "encoder_decoder"]
    assert [len(entry.revision or "") for entry in runnable] == [40] * 6


@pytest.mark.parametrize("delimiter", [",", ";"])
def test_a_space_after_each_comma_is_no_part_of_a_prompt(kit, delimiter):
    rows = [["id", '"prompt"'], ["1", "one"], ["2", '"two, three; four"'], ["3", '" five"']]
    path = kit.write("p.csv", "\n".join(f"{delimiter} ".join(row) for row in rows))
    assert read_prompts(path) == ("one", "two, three; four", " five")
    assert read_prompts(kit.write("p.csv", "id,prompt\n1, one")) == (" one",)


def test_the_version(kit):
    result = kit("--version", report=None)
    assert (result.code, result.output.split()[0]) == (0, "vllm-spyre-tests")
    assert result.output.split()[1][0].isdigit()


def test_what_did_not_run_is_told_in_a_short_line():
    tally = Tally()
    tally.left = [f"test_x.py::test_number_{n}[{m}]" for n in range(150) for m in range(3)]
    (line,) = (line for line in text.terminal(tally).splitlines() if "left" in line)
    tally.close()
    assert (len(line) < 200, "450 test(s) left" in line) == (True, True)


def test_the_users_number_of_workers_stands(monkeypatch):
    monkeypatch.setenv("PYTEST_XDIST_AUTO_NUM_WORKERS", "7")
    assert plugin.pytest_xdist_auto_num_workers() is None


def test_forked_works_on_the_newest_pytest(warm):
    newest = beside(warm.folder / "newest", "pytest>=9.2")
    result = warm("check", *ONE_ENGINE, "-m", "basic", "--forked", PYTHONPATH=newest)
    assert (result.code, [*result.outcomes.values()]) == (0, ["passed"])


def test_what_a_fixture_runs_in_its_teardown_is_judged(warm):
    """The plugin gets allowed_token_ids wrong."""
    result = warm("check", *ONE_ENGINE, warm.write("test_own.py", HEADER + _TEARDOWN))
    assert (result.code, "[token]" in result.output) == (1, True)
    assert result.report["summary"]["failed"] == 1
