"""Install the kit into the environment of the Python that runs this, and change nothing that is there.

    .venv/bin/python path/to/install.py [--extras pooling,lora] [options for pip or uv]

Every installed package is held to its version. So the kit's other needs come in versions that fit
those, and if there are none, the install fails and the environment is as it was.
"""

import argparse
import importlib.metadata
import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path


def pins() -> list[str]:
    """Of the copy that Python would import, where there are several."""
    versions: dict[str, str] = {}
    for distribution in importlib.metadata.distributions():
        if distribution.name and distribution.version:
            name = re.sub(r"[-_.]+", "-", distribution.name).lower()
            versions.setdefault(name, distribution.version)
    versions.pop("vllm-spyre-tests", None)
    return [f"{name}==={version}" for name, version in sorted(versions.items())]


def installer() -> list[str]:
    """pip comes first, since uv does not see packages that a `.pth` file adds."""
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", "install"]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install", "--no-config", "--python", sys.executable]
    sys.exit(f"{sys.executable} has no pip, and there is no uv on the PATH")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--extras", default="pooling,lora", help='default: pooling,lora; "" for none'
    )
    options, others = parser.parse_known_args()
    kit = f".[{options.extras}]" if options.extras else "."
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        print(*pins(), sep="\n", file=constraints, flush=True)
        command = [*installer(), "--constraint", constraints.name, *others, kit]
        return subprocess.run(command, cwd=Path(__file__).parent).returncode


if __name__ == "__main__":
    sys.exit(main())
