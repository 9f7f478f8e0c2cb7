"""The manual is current, builds, and its commands and examples run."""

import json
import os
import re
import subprocess
import sys
import tomllib
import typing
from collections import defaultdict
from pathlib import Path

import pydantic
import pytest

import vllm_spyre_tests
from docs.generate.pages import FOLDER, WARNING, pages
from faultbank.planting import bank, planted
from tests.kit import ROOT
from tests.manual import DOCS, assert_shown, blocks
from vllm_spyre_tests import compat, plugin
from vllm_spyre_tests._config import Options, files
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge import codes
from vllm_spyre_tests._session import read_settings

CONFIGURATION = "reference/configuration.md"
SHIPPED = files.shipped("known_failures").content.known_failures


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    subprocess.run(command, cwd=ROOT, check=True)
    return folder


def api_entries(site):
    """Map the dotted path of each entry on the built API page to its own description."""
    page = (site / "reference/api/index.html").read_text()
    entries = {}
    for entry in page.split('<div class="doc doc-object')[1:]:
        if heading := re.search(
            r'<h\d id="([\w.]+)" class="doc doc-heading">.*?</h\d>', entry, re.S
        ):
            text = re.match(
                r'\s*<div class="doc doc-contents[^>]*>\s*<p>(.*?)</p>',
                entry[heading.end() :],
                re.S,
            )
            entries[heading[1]] = text[1] if text else ""
    assert len(entries) == page.count('class="doc doc-heading"')
    return entries


def keys_of(annotation):
    """Yield the name and the field of each key of a record, and of the records within it."""
    if isinstance(annotation, type) and issubclass(annotation, pydantic.BaseModel):
        for name, field in annotation.model_fields.items():
            yield name, field
            yield from keys_of(field.annotation)
    for argument in typing.get_args(annotation):
        yield from keys_of(argument)


def test_the_generated_pages_are_what_the_code_gives():
    stored = {path.name: path.read_text() for path in FOLDER.iterdir()}
    generated = {name: text for name, text in stored.items() if text.startswith(WARNING)}
    assert generated == pages(), "run `uv run python -m docs.generate`"


def test_the_manual_builds_in_strict_mode(site):
    assert (site / "tutorial/index.html").is_file()


def test_the_manual_loads_nothing_from_another_host(site):
    loads = re.compile(
        r"""(?:\b(?:src|srcset)=|<link\b[^>]*\bhref=|url\(|@import\s+)["']?(?:https?:)?//[^\s"')]+"""
    )
    paths = [*site.rglob("*.html"), *site.rglob("*.css")]
    assert [found for path in paths for found in loads.findall(path.read_text())] == []


def test_every_entry_of_the_api_has_a_description(site):
    assert [path for path, text in api_entries(site).items() if not text.strip()] == []


def test_the_api_page_has_every_public_name(site):
    public = {
        f"{module.__name__}.{name}"
        for module in (vllm_spyre_tests, compat, plugin)
        for name in module.__all__
    }
    parts_of_backend = vllm_spyre_tests.Backend.__mro__[1:-1]
    public |= {f"{part.__module__}.{part.__name__}" for part in parts_of_backend}
    assert public - api_entries(site).keys() == set()


@pytest.mark.parametrize(
    "example",
    [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in sorted(DOCS.rglob("*.md"))
        for number, text in enumerate(blocks(page, "toml"))
        if not text.startswith("[project.")
    ],
)
def test_the_kit_accepts_each_example_of_a_configuration(example, tmp_path):
    path = tmp_path / ("pyproject.toml" if "[tool." in example else "vllm-spyre-tests.toml")
    path.write_text(example)
    (tmp_path / "tests/scenarios").mkdir(parents=True)
    (tmp_path / "tests/scenarios/one.json").write_text(*blocks(CONFIGURATION, "json"))
    (tmp_path / "tests/prompts.jsonl").write_text(*blocks(CONFIGURATION, "jsonl"))
    (tmp_path / "adapters/sql").mkdir(parents=True)
    (tmp_path / "adapters/sql/adapter_config.json").write_text('{"r": 8}')
    (tmp_path / "adapters/sql/adapter_model.safetensors").touch()
    assert read_settings(Options(), tmp_path).file == str(path)


def test_the_configuration_page_lists_every_key_with_its_default():
    listed = (DOCS / CONFIGURATION).read_text().partition("\n## All keys\n")[2]
    keys = list(keys_of(type(files.shipped("defaults").content)))
    assert {name for name, _ in keys if f"`{name}`" not in listed} == set()
    rows = re.findall(r"^\| `(\w+)` \| `([^`]+)` \| ", listed, re.MULTILINE)
    assert rows
    for name, default in rows:
        real = [json.loads(json.dumps(field.default)) for key, field in keys if key == name]
        assert tomllib.loads(f"value = {default}")["value"] in real, name


def test_the_written_pages_stay_short():
    written = [ROOT / "README.md", *(p for p in DOCS.rglob("*.md") if p.parent != FOLDER)]
    assert sum(len(path.read_text().split()) for path in written) <= 12_000


def test_the_reference_has_every_code_and_a_script_for_every_shipped_entry():
    checks, entries = ((FOLDER / name).read_text() for name in ("checks.md", "known-failures.md"))
    assert [code for code in codes(FEATURES) if f"`{code}`" not in checks] == []
    assert {
        k.id for k in SHIPPED if not re.search(rf"`{k.id}`: .*\(\.\./scripts/", entries)
    } == set()


def test_the_readme_counts_the_known_failures():
    ids = defaultdict(set)
    for known in SHIPPED:
        ids[known.where.plugin].add(known.id)
    readme = " ".join((ROOT / "README.md").read_text().split())
    counts = re.search(r"finds .(\d+) faults.*?, (\d+) in .*?, (\d+) in .*? (\d+) in vLLM", readme)
    assert [*map(int, counts.groups())] == [
        len(ids[p]) for p in ("vllm-spyre", "sendnn-inference", "spyre-inference", "vllm")
    ]


@pytest.mark.long
def test_the_tutorial_runs_as_it_is_written(tmp_path):
    """This environment stands for the one that its first command makes."""
    (tmp_path / ".venv").symlink_to(Path(sys.prefix))
    first, *others = "".join(blocks("tutorial.md", "sh")).splitlines()
    assert first == "uv sync"
    lines = [line.replace("  # fails", " && exit 9; test $? = 1") for line in others]
    ran = subprocess.run(
        ["bash", "-ec", "\n".join(lines)],
        cwd=tmp_path,
        env=os.environ,
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert "RuntimeWarning" not in ran.stdout + ran.stderr
    assert "FAULT:" in ran.stderr
    assert "The fault did not show." in ran.stdout
    assert "\nlocation: layer 1, mlp, position 0\n" in ran.stdout
    for page, number in [("tutorial.md", 0), ("tutorial.md", 1), ("../README.md", 0)]:
        assert_shown(page, number, ran.stdout)


@pytest.mark.long
def test_the_example_of_an_override_that_does_not_fit(run, plugin):
    with planted(bank()["override-needs-an-argument"], plugin):
        assert_shown("how-to/new-vllm.md", 0, run("check", "-m", "interface").output)


def test_a_test_holds_each_example_of_output_to_a_run():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/test_*.py"))
    for page in ["../README.md", *(str(p.relative_to(DOCS)) for p in DOCS.rglob("*.md"))]:
        for number, _ in enumerate(blocks(page, "text")):
            assert f'("{page}", {number}' in tests


def test_the_examples_of_a_test_and_a_check_pass(warm):
    warm.write("conftest.py", *blocks("how-to/check.md", "python"))
    own = warm.write("test_mine.py", "\n".join(blocks("how-to/test.md", "python")[:3]))
    result = warm("check", own, "--model", "tiny-llama", "--mode", "continuous")
    assert [*result.outcomes.values()] == ["passed", "passed"]
    assert "lone_prefill" in [check["name"] for check in result.case("joins")["checks"]]
