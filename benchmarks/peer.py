"""The plugin's own suite, fetched from its source distribution into the cache."""

import hashlib
import io
import re
import sys
import tarfile
import tomllib
import urllib.request
from pathlib import Path

from vllm_spyre_tests._base.files import cache_folder

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = (
    *(sys.executable, "-m", "pytest", "tests/e2e/test_spyre_basic.py", "-q"),
    *("-m", "cpu and not multi and not quantized", "-k", "test_output"),
)
_RELEASE = "vllm_spyre-1.10.0"


def fetch() -> Path:
    """The folder to run `COMMAND` in. The address and the checksum come from `uv.lock`."""
    parent = cache_folder("peer")
    if not (parent / _RELEASE / "tests").is_dir():
        lock = tomllib.loads(Path(__file__).parent.with_name("uv.lock").read_text())
        sdist = next(p["sdist"] for p in lock["package"] if p["name"] == "vllm-spyre")
        with urllib.request.urlopen(sdist["url"], timeout=60) as response:
            data = response.read()
        if f"sha256:{hashlib.sha256(data).hexdigest()}" != sdist["hash"]:
            sys.exit(f"{_RELEASE}.tar.gz does not match its checksum")
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            # Without the package itself, so that the installed plugin is what it tests.
            wanted = [m for m in archive if re.match(r"[^/]+/(tests/|pyproject)", m.name)]
            archive.extractall(parent, wanted, filter="data")
    return parent / _RELEASE
