"""Every folder that the kit generates in its cache is written through `ensure`.

The files are written to a temporary folder under a lock, and then moved into place one by one. A
manifest with their names and sizes is written last. A folder counts as complete only while it
matches its manifest, so one that a crash or a user has left incomplete is generated again.

The manifest lies beside the folder, which therefore holds nothing but the model's own files.
"""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from vllm_spyre_tests._base.files import write_atomically


def ensure(folder: Path, write: Callable[[Path], object], part: str = "files") -> Path:
    """Return `folder`. If it is not complete, first call `write` on a temporary folder.

    A folder can be written in several parts, such as its small files now and its weights later.
    Each `part` has its own manifest.
    """
    if is_complete(folder, part):
        return folder
    with FileLock(folder.with_name(f".{folder.name}.lock")):
        if is_complete(folder, part):
            return folder
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".draft-") as name:
            write(draft := Path(name))
            files = [path for path in draft.rglob("*") if path.is_file()]
            sizes = {str(path.relative_to(draft)): path.stat().st_size for path in files}
            # The folder is not replaced as a whole, because an engine may be reading its other files.
            for file in sizes:
                (folder / file).parent.mkdir(parents=True, exist_ok=True)
                (draft / file).replace(folder / file)
        write_atomically(_manifest(folder, part), json.dumps(sizes))
    return folder


def is_complete(folder: Path, part: str = "files") -> bool:
    """Return whether each file in the manifest is there, has its size, and can be opened."""
    from safetensors import SafetensorError, safe_open

    try:
        for file, size in json.loads(_manifest(folder, part).read_bytes()).items():
            path = folder / file
            if path.stat().st_size != size:
                return False
            if path.is_symlink():  # the target is another model's file, which the kit cannot repair
                continue
            if path.suffix == ".json":
                json.loads(path.read_bytes())
            elif path.suffix == ".safetensors":
                safe_open(path, framework="numpy")
    except (OSError, ValueError, SafetensorError):
        return False
    return True


def write_json(path: Path, content: Any) -> None:
    """Write a JSON file of a generated model. Another formatting would change the model's hash."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=2))


def update_json(path: Path, changes: dict[str, Any]) -> None:
    """Set these keys in a JSON file, which is created if it does not exist."""
    write_json(path, (json.loads(path.read_bytes()) if path.exists() else {}) | changes)


def _manifest(folder: Path, part: str) -> Path:
    return folder.with_name(f".{folder.name}.{part}.json")
