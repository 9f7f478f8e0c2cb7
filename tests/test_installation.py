"""The kit beside an existing plugin, outside the checkout."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
from pathlib import Path

import pytest
from filelock import FileLock
from packaging.requirements import Requirement

from tests.kit import ONE_ENGINE

ROOT = Path(__file__).parent.parent
_UNRELATED = """
import sys, pytest

@pytest.fixture
def hf_runner():
    return "mine"

@pytest.mark.filterwarnings("error")
def test_it(hf_runner, pytestconfig):
    assert hf_runner == "mine"
    assert not pytestconfig.pluginmanager.has_plugin("vllm_spyre_tests.plugin")
    assert not {"torch", "vllm", "vllm_spyre_tests._session"} & sys.modules.keys()
    assert not any(line.startswith("slow") for line in pytestconfig.getini("markers"))
"""


def uv(*arguments):
    subprocess.run([shutil.which("uv"), "--no-config", "--quiet", *arguments], check=True)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A git repository with what a package is built from."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "vllm_spyre_tests", folder / "vllm_spyre_tests")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore", "install.py"):
        shutil.copy(ROOT / name, folder)
    who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*who, "commit", "-qm", "source"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return folder


@pytest.fixture
def image(kit):
    """An environment that has the default stack's libraries, and not this checkout."""
    uv("venv", "--python", sys.executable, kit.folder / "image")
    (site,) = kit.folder.glob("image/lib/*/site-packages")
    # The code is borrowed by path, and only the metadata is copied, so that no install can touch it.
    libraries = Path(sysconfig.get_path("purelib"))
    (site / "borrowed.pth").write_text(str(libraries))
    for entry in libraries.glob("*.dist-info"):
        if "vllm_spyre_tests" not in entry.name:
            shutil.copytree(entry, site / entry.name)
            (site / entry.name / "RECORD").write_text("")
    kit.python = kit.folder / "image" / "bin" / "python"
    return site


def install(kit, image, *packages):
    before = set(image.glob("*.dist-info"))
    uv("pip", "install", "--python", kit.python, *packages)
    after = set(image.glob("*.dist-info"))
    assert before <= after
    return sorted(path.name.partition("-")[0] for path in after - before)


@pytest.mark.long
def test_from_a_wheel_with_another_teams_backend(kit, image, source):
    uv("build", "--wheel", "--out-dir", kit.folder / "dist", source)
    (wheel,) = kit.folder.glob("dist/*.whl")
    example = shutil.copytree(ROOT / "examples" / "backend", kit.folder / "example")
    assert install(kit, image, wheel, example) == ["example_backend", "vllm_spyre_tests"]
    kit.write(
        "vllm-spyre-tests.toml", 'retired_failures = ["allowed-token-ids"]\ntimeouts.cards = 0.2'
    )
    example_run = ("check", "--backend", "example", "-m", "not multi", "-k")
    result = kit(*example_run, "natural_prompts or chunk_edges or allowed_token_ids-alone")
    assert (
        result.code,
        [(c["backend"], c["model"], c["known_failure"]) for c in result.report["cases"]],
    ) == (
        0,
        [("example", "tiny-llama", known) for known in (None, None, "example-token-mask")],
    )
    assert {"name": "lone_prefill", "answer": "holds"}.items() <= result.case("natural")["checks"][
        -1
    ].items()
    recorded = shutil.copytree(result.folder, kit.folder / "recorded")
    path = min(recorded.glob("transcripts/*.json"))
    stored = json.loads(path.read_text())
    stored["transcripts"][0]["steps"][0]["prefilled"] = [0, 1]
    path.write_text(json.dumps(stored))
    judged = kit("judge", recorded).case("natural")
    assert (judged["codes"], judged["diagnosis"]["area"]) == (["prefill.shared"], "scheduler")
    kit.python, with_the_example = sys.executable, kit.python
    assert "needs the package example_backend" in kit("judge", recorded).case("natural")["reason"]
    kit.python = with_the_example
    with FileLock(Path(tempfile.gettempdir(), "example-device-0.lock")):
        assert "which another run holds" in kit(*example_run, "natural_prompts").output
    unrelated = kit.write("project/test_unrelated.py", _UNRELATED)
    assert (
        subprocess.run([kit.python, "-m", "pytest", unrelated], cwd=unrelated.parent).returncode
        == 0
    )


@pytest.mark.long
def test_from_a_git_url(kit, image, source):
    assert install(kit, image, f"git+{source.as_uri()}") == ["vllm_spyre_tests"]
    kit.write("conftest.py", "raise SystemExit('the conftest of the working directory was loaded')")
    assert kit("check", *ONE_ENGINE, "-m", "basic").code == 0


def test_the_installer_changes_no_package_that_is_there(kit, image, source):
    """The newest sentence-transformers would bring transformers 5, which breaks this plugin."""
    for extra in (*image.glob("sentence_transformers-*-info"), *image.glob("peft-*-info")):
        shutil.rmtree(extra)
    (image / "borrowed.pth").unlink()
    before = set(image.glob("*.dist-info"))
    subprocess.run([kit.python, source / "install.py"], check=True)
    after = set(image.glob("*.dist-info"))
    added = {path.name.partition("-")[0] for path in after - before}
    assert before <= after
    assert {"vllm_spyre_tests", "sentence_transformers", "peft"} <= added


def test_every_documented_install_of_the_kit_is_the_installer():
    places = [ROOT / "README.md", ROOT / "action.yml", *ROOT.glob("docs/**/*.md")]
    for path in (*places, *ROOT.glob(".github/workflows/*.yml")):
        for line in path.read_text().splitlines():
            assert not re.search(r"pip install.*(vllm-spyre-tests|\[(pooling|lora))", line), path


def test_the_package_needs_no_vllm_and_caps_nothing():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    for requirement in map(Requirement, listed):
        assert "vllm" not in requirement.name
        assert {clause.operator for clause in requirement.specifier} <= {">="}
