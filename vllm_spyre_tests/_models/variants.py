"""A variant is a copy of a model with one file changed. Its other files are links to the model's."""

import json
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vllm_spyre_tests._base.files import cache_folder
from vllm_spyre_tests._base.options import digest
from vllm_spyre_tests._models import contents, folders


def folder(model: Path, suffix: str) -> Path:
    """Return the place in the cache for something that is derived from `model`."""
    return cache_folder("variants") / f"{contents.fingerprint(model)[:16]}-{suffix}"


def with_config(model: Path, config: dict[str, Any]) -> Path:
    """Return a variant of `model` that has this `config.json`."""
    text = json.dumps(config)
    return _variant(model, digest(config), "config.json", lambda path: path.write_text(text))


def with_other_weights(model: Path) -> Path | None:
    """Return a variant of `model` in which one matrix of layer 0, the last by name, is negated.

    The result is None if no safetensors file has such a matrix.
    """
    found = [
        (name, path, tensor)
        for path in contents.weight_files(model)
        for name, tensor in (contents.tensors_in(path) or {}).items()
        if ".0." in name and len(tensor["shape"]) == 2 and tensor["dtype"].startswith(("F", "BF"))
    ]
    if not found:
        return None
    _, path, tensor = max(found, key=lambda entry: entry[0])
    return _variant(
        model, "negated", path.name, lambda copy: _negate(shutil.copyfile(path, copy), tensor)
    )


def _variant(model: Path, suffix: str, changed: str, write: Callable[[Path], object]) -> Path:
    """Return a folder in which `write` has made the file `changed`, and the others are links."""
    variant = folders.ensure(folder(model, suffix), lambda draft: write(draft / changed))
    # The links are checked each time, because the model may have moved or gained a file.
    others = sorted(p.name for p in model.iterdir() if p.is_file() and p.name != changed)

    def link(draft: Path) -> None:
        for name in others:
            target = variant / name if (variant / name).exists() else model / name
            (draft / name).symlink_to(target.resolve())

    return folders.ensure(variant, link, part=f"links-{digest(others)}")


def _negate(path: Path, tensor: dict[str, Any]) -> None:
    """Negate a tensor in a file. In every float format, the sign is the top bit of the last byte."""
    import numpy as np

    data = np.memmap(path, mode="r+")
    header_end = 8 + int(data[:8].view("<u8")[0])  # safetensors begins with its header's length
    start, end = (header_end + at for at in tensor["data_offsets"])
    width = (end - start) // math.prod(tensor["shape"])
    data[start + width - 1 : end : width] ^= 0x80
    data.flush()
