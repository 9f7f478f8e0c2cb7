"""What is installed, found out without importing it."""

import functools
import importlib.metadata
import importlib.util
from pathlib import Path


@functools.cache
def installed_version(distribution: str) -> str | None:
    """Return the version of an installed distribution, or None. Nothing is imported."""
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def package_folder(distribution: str) -> Path | None:
    """Return the folder from which this package would be imported. Nothing is imported."""
    spec = importlib.util.find_spec(distribution.replace("-", "_"))
    folders = spec.submodule_search_locations if spec else None
    return Path(next(iter(folders))) if folders else None


def package_files(name: str) -> list[Path]:
    """Return the files of the package or the single module that this name would import."""
    if folder := package_folder(name):
        paths = (path for path in folder.rglob("[!.]*") if "__pycache__" not in path.parts)
        return sorted(filter(Path.is_file, paths))
    spec = importlib.util.find_spec(name.replace("-", "_"))
    return [Path(spec.origin)] if spec and spec.origin else []
