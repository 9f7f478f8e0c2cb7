"""A model's own weights under another `config.json`."""

import json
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
        for path in model.iterdir():
            link = folder / path.name
            if path.is_file() and not link.exists():
                link.unlink(missing_ok=True)  # the model has moved
                link.symlink_to(path.resolve())
    return folder
