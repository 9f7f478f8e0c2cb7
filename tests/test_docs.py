"""The manual is current, builds, and its commands and examples run."""

import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from docs.generate.pages import FOLDER, pages
from tests.kit import ROOT
from vllm_spyre_tests._config import files
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge import codes

DOCS = ROOT / "docs"
SHIPPED = files.shipped("known_failures").content.known_failures


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


def test_the_reference_is_what_the_code_gives():
    stored = {path.name: path.read_text() for path in FOLDER.iterdir()}
    assert stored == pages(), "run `uv run python -m docs.generate`"


def test_the_manual_builds_in_strict_mode(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True)
    assert (tmp_path / "tutorial/index.html").is_file()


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
    (location,) = re.findall(r"^location: .*", "".join(blocks("tutorial.md", "text")), re.MULTILINE)
    assert location in ran.stdout


def test_the_examples_of_a_test_and_a_check_pass(warm):
    warm.write("conftest.py", *blocks("how-to/check.md", "python"))
    own = warm.write("test_mine.py", "\n".join(blocks("how-to/test.md", "python")[:3]))
    result = warm("check", own, "--model", "tiny-llama", "--mode", "continuous")
    assert [*result.outcomes.values()] == ["passed", "passed"]
    assert "lone_prefill" in [check["name"] for check in result.case("joins")["checks"]]
