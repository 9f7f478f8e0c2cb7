"""Find and read configuration files."""

import os
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_spyre_tests._config.schema import ConfigFile
from vllm_spyre_tests._data import files
from vllm_spyre_tests._data.base import validate
from vllm_spyre_tests._data.errors import UsageError

_NAME = "vllm-spyre-tests"


@dataclass(frozen=True)
class Layer:
    """A configuration file, with the name that messages call it by."""

    content: ConfigFile
    origin: str
    folder: Path


def path_from(text: str, folder: Path) -> Path:
    return Path(os.path.normpath(folder / os.path.expanduser(text.strip())))  # noqa: PTH111


def shipped(name: str) -> Layer:
    path = Path(__file__).with_name(f"{name}.toml")
    return Layer(_read(path).content, "default", path.parent)


def of_backend(name: str, path: Path) -> Layer:
    return Layer(_read(path).content, f"default of {name}", path.parent)


def find(given: str | None, start: Path) -> Layer:
    """The file that was named, or else the nearest one, up to the root of the repository."""
    if given is not None:
        return _read(path_from(given, start))
    for folder in (start, *start.parents):
        if (path := folder / f"{_NAME}.toml").exists():
            return _read(path)
        if (path := folder / "pyproject.toml").is_file() and _section(_parse(path)) is not None:
            return _read(path)
        if (folder / ".git").exists():
            break
    return Layer(ConfigFile(), "", start)


def _parse(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(files.read_text(path, "configuration"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: this is not valid TOML: {error}") from None


def _section(data: dict[str, Any]) -> Any:
    tools = data.get("tool")
    return tools.get(_NAME) if isinstance(tools, dict) else None


def _read(path: Path) -> Layer:
    data = _parse(path)
    if (section := _section(data)) is not None:
        data = section
    elif path.name == "pyproject.toml":
        raise UsageError(f"{path}: there is no [tool.{_NAME}] table")
    if isinstance(data, dict):
        files.check_format(data.get("format", files.FORMAT), path)
    return Layer(validate(ConfigFile, data, path), str(path), path.parent)
