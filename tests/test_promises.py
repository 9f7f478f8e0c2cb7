"""What users wrote or stored with an earlier version still works. Never edit `stored/`: add to it."""

import shutil
import tomllib
from pathlib import Path

import pytest

from tests.kit import ONE_ENGINE
from vllm_spyre_tests._config import Options, Settings, files

STORED = Path(__file__).with_name("stored")
FIRST = STORED / "format-1"


@pytest.mark.parametrize("version", ["format-1", "format-2", "format-3", "format-4"])
def test_a_stored_run_is_judged_as_it_was(warm, version):
    result = warm("judge", STORED / version / "run")
    assert (result.code, sorted(result.outcomes.values())) == (0, ["known_failure", "passed"])


def test_a_stored_scenario_runs_with_its_configuration(warm):
    assert warm("replay", FIRST / "scenario.json", "--config", FIRST / "config.toml").code == 0


def test_the_documented_configurations_load(tmp_path):
    for name in ("models/mine", "models/mine-fp8"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "config.json").write_text("{}")
    parts = [(FIRST / name).read_text() for name in ("known-failures.toml", "models.toml")]
    (tmp_path / "vllm-spyre-tests.toml").write_text("\n".join(parts))
    settings = Settings(Options(backend=["sendnn"]), tmp_path)
    _, quantized, _ = (model.entry for model in settings.models(settings.backends[0]))
    assert (quantized.shapes.slots, quantized.tolerance.probability) == (32, 0.17)


def test_the_known_failures_that_were_shipped_in_format_1_load(tmp_path):
    """A user may have copied any of them, in format 1 or 2."""
    for path in (FIRST / "shipped-known-failures.toml", STORED / "format-3" / "config.toml"):
        entries = files.find(str(path), tmp_path).content.known_failures
        stored = tomllib.loads(path.read_text())["known_failures"]
        assert {entry.id for entry in entries} == {entry["id"] for entry in stored}


def test_the_documented_tests_pass(warm):
    programs = shutil.copytree(FIRST / "programs", warm.folder / "programs")
    result = warm("check", *ONE_ENGINE, programs / "a_test.py", programs / "in_vllms_style.py")
    assert (result.code, "2 passed" in result.output) == (0, True)


@pytest.mark.long
def test_the_example_backend_passes(kit):
    programs = shutil.copytree(FIRST / "programs", kit.folder / "programs")
    kit.write("programs/example-1.dist-info/METADATA", "Name: example\nVersion: 1\n")
    kit.write(
        "programs/example-1.dist-info/entry_points.txt",
        "[vllm_spyre_tests.backends]\nexample = example_backend:Example\n",
    )
    selection = (
        "--backend",
        "example",
        "--model",
        "tiny-llama",
        "-k",
        "natural or chunk_edges or odd_chunks",
    )
    result = kit("check", *selection, PYTHONPATH=str(programs))
    # It has one device, so the tests of tensor parallelism skip.
    outcomes = {("sharded" in test, outcome) for test, outcome in result.outcomes.items()}
    assert (result.code, outcomes) == (0, {(False, "passed"), (True, "skipped")})
