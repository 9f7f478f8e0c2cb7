"""A long temporary folder, and disks that refuse a write."""

import os
import resource
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.kit import ONE_ENGINE


@pytest.mark.long
def test_a_server_starts_under_a_long_temporary_folder(kit):
    folder = kit.write(f"{'long' * 43}/file", "").parent
    assert kit("check", *ONE_ENGINE, "-k", "streamed_equals", TMPDIR=str(folder)).code == 0
    assert (folder / "file").exists()


@pytest.mark.long
def test_a_server_leaves_no_socket_in_the_temporary_folder(kit):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short enough for sockets
        assert kit("check", *ONE_ENGINE, "-k", "streamed_equals", TMPDIR=folder).code == 0
        assert not [path for path in Path(folder).rglob("*") if path.is_socket()]


def test_a_full_disk_under_junitxml_costs_only_that_file(warm):
    (warm.folder / "junit.xml").symlink_to("/dev/full")
    result = warm("check", *ONE_ENGINE, "-m", "basic", "--junitxml=junit.xml")
    assert (result.code, result.report["complete"], result.report["summary"]["passed"]) == (
        3,
        True,
        1,
    )
    assert "cannot write junit.xml" in result.output
    assert "Traceback" not in result.output


@pytest.mark.parametrize(
    ("model", "room"), [("tiny-llama", 0), ("tiny-llama", 50_000), ("tiny-qwen3", 300)]
)
def test_a_cache_without_room_is_named(kit, model, room):
    """A limit on the size of a file refuses a write as a full disk does."""
    result = subprocess.run(
        kit.command("check", "--model", model, "-m", "basic"),
        cwd=kit.folder,
        env=os.environ | kit.env | {"VLLM_SPYRE_TESTS_CACHE": str(kit.folder / "cache")},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 4, result.stdout + result.stderr
    assert "cannot write to the cache" in result.stderr
    assert "Traceback" not in result.stdout + result.stderr
