"""Find the files of timed requests in the folder that the configuration's `scenarios` names."""

import os
from pathlib import Path
from typing import NoReturn

from vllm_spyre_tests._base.errors import UsageError

_NEAR_MISSES = {".json", ".jsonl", ".jsonc", ".json5", ".yaml", ".yml"}


def scenarios_in(folder: Path, origin: str) -> tuple[list[Path], list[str]]:
    """Return the `.json` files under the folder, and a notice for each near miss, such as YAML.

    The suffix may be in any case. Links are followed, and each file is listed once.
    """

    def refuse(problem: object) -> NoReturn:
        raise UsageError(f"{origin}: scenarios: {problem}")

    if not folder.is_dir():
        refuse(f"{folder} is not a folder")
    found: dict[Path, Path] = {}
    visited, notices = {folder.resolve()}, []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        # Of several links to one folder, the reversed order keeps the first name.
        real = {Path(parent, name).resolve(): name for name in sorted(folders, reverse=True)}
        folders[:] = sorted(name for path, name in real.items() if path not in visited)
        visited.update(real)
        # macOS keeps a file's attributes in a `._` twin.
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith("._")):
            if not (path.exists() or path.name.startswith(".#")):  # Emacs locks with a `.#` link
                refuse(f"{path} is a link to nothing")
            if path.suffix.lower() == ".json" and path.exists():
                found.setdefault(path.resolve(), path)
            elif _NEAR_MISSES & {suffix.lower() for suffix in path.suffixes}:
                notices.append(f"{path} is not run: a scenario file's name ends in .json")
    if not found:
        refuse(f"there is no .json file in {folder}")
    return sorted(found.values()), notices
