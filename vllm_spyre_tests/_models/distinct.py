"""`distinct:MODEL` is a small copy of a model in which no value hides a fault by coincidence.

Suppose that an engine ignores `head_dim`, and divides the width by the number of heads. It is still
right on every model in which the two agree. In a distinct copy no two sizes agree, and each field
of `config.json` that changes the computation is off its default. `distinct.json` in the copy's
folder says how far each change moves the output.

With a number before the colon, as in `distinct7:tiny-llama`, the kit draws other sizes and a random
half of the changes, as `fuzz` does.

One field that an engine misreads would hide all the others. So the suite's copy leaves alone the
fields that known failures list under `misreads`, and has a name such as
`distinct-but-head_dim:tiny-llama`.
"""

# The fields come from the model's configuration class in the installed transformers. The kit
# changes each flag, factor and activation that is at its default, runs the model, and keeps the
# change if it moves the output. `distinct.toml` has the sizes, and the few fields that stay as
# they are.

import functools
import hashlib
import importlib.metadata
import re
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from vllm_spyre_tests._base.files import cache_folder
from vllm_spyre_tests._models import miniature

EFFECTS = "distinct.json"
_NAME = re.compile(r"distinct(\d{0,9})(?:-but((?:-[\w.]+)+))?:(.+)")
_HERE = Path(__file__).parent
_SOURCES = ("distinct.toml", "distinct_files.py", "by_type_files.py", "weights.py")


class Copy(NamedTuple):
    """What a name says of a distinct copy."""

    original: str
    seed: int = 0
    spared: tuple[str, ...] = ()
    """These fields stay as they are. One in a part is written as `vision_config.hidden_act`."""

    @classmethod
    def named(cls, name: str) -> "Copy | None":
        if not (match := _NAME.fullmatch(name)):
            return None
        return cls(match[3], int(match[1] or 0), tuple((match[2] or "").split("-")[1:]))

    @property
    def name(self) -> str:
        exceptions = "-".join(["-but", *self.spared]) if self.spared else ""
        return f"distinct{self.seed or ''}{exceptions}:{self.original}"

    def folder(self, original: Path) -> Path:
        """Return its folder, which changes with the original, transformers and the kit's code."""
        paths = [*miniature.files_of(original), *(_HERE / name for name in _SOURCES)]
        digest = hashlib.sha256(
            b"".join(map(Path.read_bytes, paths)) + " ".join(self.spared).encode()
        )
        version = importlib.metadata.version("transformers")
        return cache_folder("models") / f"distinct{self.seed}-{version}-{digest.hexdigest()[:16]}"


@functools.cache
def rules() -> dict[str, Any]:
    return tomllib.loads((_HERE / "distinct.toml").read_text("utf-8"))
