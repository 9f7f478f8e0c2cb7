"""A draft model for any model: its own weights, with rotary positions that turn more slowly.

So its drafts are often right, and often not.
"""

import json
from pathlib import Path

from filelock import FileLock

from vllm_spyre_tests._data.files import cache_folder, write_atomically
from vllm_spyre_tests._models import contents

_SLOWER = 1.3


def folder_of(model: Path) -> Path:
    config = contents.config(model)
    for table in (config, config.get("rope_parameters") or {}):
        if table.get("rope_theta"):
            table["rope_theta"] *= _SLOWER
    folder = cache_folder("drafts") / contents.fingerprint(model)[:16]
    with FileLock(folder.with_suffix(".lock")):
        write_atomically(folder / "config.json", json.dumps(config))
        for path in model.iterdir():
            link = folder / path.name
            if path.is_file() and not link.exists():
                link.unlink(missing_ok=True)  # the model has moved
                link.symlink_to(path.resolve())
    return folder
