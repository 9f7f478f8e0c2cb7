"""The released kit, as the other side of a ratio. It runs in this environment, with its own cache."""

import subprocess
from pathlib import Path

from vllm_spyre_tests._base.files import CACHE_VARIABLE, cache_folder

COMMIT = "5fe2c77"
ROOT = Path(__file__).parent.parent


def checkout() -> Path:
    folder = cache_folder("release") / COMMIT
    if not (folder / "pyproject.toml").exists():
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, folder], check=True)
        subprocess.run(["git", "checkout", "--quiet", COMMIT], cwd=folder, check=True)
    return folder


def variables() -> dict[str, str]:
    """With these, every process imports the release in place of this kit."""
    return {"PYTHONPATH": str(checkout()), CACHE_VARIABLE: str(cache_folder("release") / "cache")}
