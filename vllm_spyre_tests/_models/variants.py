"""A model's own weights under another `config.json`, or with one of them changed."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock

from vllm_spyre_tests._base.files import cache_folder, write_atomically
from vllm_spyre_tests._base.options import digest
from vllm_spyre_tests._models import contents


def with_config(model: Path, config: dict[str, Any]) -> Path:
    """A folder in the cache, whose other files are links."""
    folder = cache_folder("variants") / f"{contents.fingerprint(model)[:16]}-{digest(config)}"
    with FileLock(folder.with_suffix(".lock")):
        write_atomically(folder / "config.json", json.dumps(config))
        _link_the_rest(model, folder)
    return folder


def with_other_weights(model: Path) -> Path | None:
    """One matrix of a first layer has the other sign. None if no safetensors file has such a one."""
    found = [
        (name, path, tensor)
        for path in contents.weight_files(model)
        for name, tensor in (contents.tensors_in(path) or {}).items()
        if ".0." in name and len(tensor["shape"]) == 2 and tensor["dtype"].startswith(("F", "BF"))
    ]
    if not found:
        return None
    _, path, tensor = max(found, key=lambda entry: entry[0])
    folder = cache_folder("variants") / f"{contents.fingerprint(model)[:16]}-negated"
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / path.name).is_file():
            folder.mkdir(exist_ok=True)
            _negate(shutil.copyfile(path, copy := folder / ".partial"), tensor)
            copy.rename(folder / path.name)
        _link_the_rest(model, folder)
    return folder


def _negate(path: Path, tensor: dict[str, Any]) -> None:
    """In each of the formats, the sign is the top bit of a number's last byte."""
    import numpy as np

    data = np.memmap(path, mode="r+")
    start, end = (8 + int(data[:8].view("<u8")[0]) + at for at in tensor["data_offsets"])
    width = (end - start) // math.prod(tensor["shape"])
    data[start + width - 1 : end : width] ^= 0x80
    data.flush()


def _link_the_rest(model: Path, folder: Path) -> None:
    for path in model.iterdir():
        link = folder / path.name
        if path.is_file() and not link.exists():
            link.unlink(missing_ok=True)  # the model has moved
            link.symlink_to(path.resolve())
