"""The released kit, as the other side of a ratio. It has its own environment and its own cache."""

import subprocess
import sys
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


def python() -> list[str | Path]:
    """Install the release's copy of the stack that is running, and return the command of its Python."""
    stack = Path(sys.prefix).parent
    within: list[str | Path] = ["uv", "run", "--quiet", "--project", checkout()]
    if stack.parent.name == "stacks":
        within = [checkout() / "stacks" / "run", stack.name]
    subprocess.run([*within, "true"], check=True)
    return [*within, "python"]


def variables() -> dict[str, str]:
    return {CACHE_VARIABLE: str(cache_folder("release") / "cache")}
