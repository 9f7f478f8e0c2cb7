"""Find and read configuration files.

The kit reads the nearest `vllm-spyre-tests.toml`, or `[tool.vllm-spyre-tests]` in `pyproject.toml`,
from the working directory up to the repository's root.

What looks like a configuration and would not be read is refused: a name such as
`vllm_spyre_tests.toml` or `vllm-spyre-tests.yaml`, a misspelt table, a dangling link, or keys both
at the top of a file and in the table. A misnamed file beside one that is read gets only a notice.
An unknown key or value exits with 4, and the message names the most similar valid one.
"""

import contextlib
import difflib
import os
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_spyre_tests._base import files
from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.record import MAX_NESTING_DEPTH, validate
from vllm_spyre_tests._config.schema import ConfigFile

_NAME = "vllm-spyre-tests"
_LOOKALIKE = re.compile(
    r"\.?vllm[-_ ]?spyre[-_ ]?tests?\.(toml(\.txt|\.toml)?|ya?ml|json|ini|cfg)", re.I
)
_KEY_PART = r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_DEEP_KEY = re.compile(rf"(?:\.[ \t]*+(?:{_KEY_PART})[ \t]*+){{{MAX_NESTING_DEPTH}}}")
"""This finds keys of too many parts, since tomllib's time grows with the square of the count."""


@dataclass(frozen=True)
class Layer:
    """A configuration file. `origin` names it in messages, and is empty if none was found."""

    content: ConfigFile
    origin: str
    folder: Path


def path_from(text: str, folder: Path) -> Path:
    return Path(os.path.normpath(folder / os.path.expanduser(text.strip())))  # noqa: PTH111


def shipped(name: str) -> Layer:
    """Read one of the TOML files that come with the kit, in this folder."""
    path = Path(__file__).with_name(f"{name}.toml")
    return Layer(_read(path).content, "default", path.parent)


def of_backend(name: str, path: Path) -> Layer:
    return Layer(_read(path).content, f"default of {name}", path.parent)


def find(given: str | None, start: Path) -> Layer:
    """Read the file that was named, or else the nearest one, up to the root of the repository."""
    if given is not None:
        return _read(path_from(given, start))
    for folder in (start, *start.parents):
        own_file, project = folder / f"{_NAME}.toml", folder / "pyproject.toml"
        if os.path.lexists(own_file):
            return _read(own_file)
        if os.path.lexists(project) and _section(_parse(project), project) is not None:
            return _read(project)
        if others := _lookalikes(folder):
            raise UsageError(
                f"{others[0]}: the configuration is TOML, in a file named {own_file.name}"
            )
        if (folder / ".git").exists():
            break
    return Layer(ConfigFile(), "", start)


def overruled_by(layer: Layer) -> list[Path]:
    """Return the files beside `layer` that look like a configuration, and are not read.

    The list is empty unless `layer` has one of the two names that `find` looks for.
    """
    name, project = Path(layer.origin).name, layer.folder / "pyproject.toml"
    if name not in (f"{_NAME}.toml", project.name):
        return []
    others = [path for path in _lookalikes(layer.folder) if path.name != name]
    with contextlib.suppress(UsageError):
        if name != project.name and _section(_parse(project), project) is not None:
            others.append(project)
    return others


def _lookalikes(folder: Path) -> list[Path]:
    return sorted(path for path in folder.glob("*") if _LOOKALIKE.fullmatch(path.name))


def _parse(path: Path) -> dict[str, Any]:
    if path.is_symlink() and not path.exists():
        raise UsageError(f"{path}: this is a link to {path.readlink()}, which does not exist")
    text = files.read_text(path, "configuration")
    if deep := _DEEP_KEY.search(text):
        line = text.count("\n", 0, deep.start()) + 1
        raise UsageError(f"{path}: line {line}: a key may have at most {MAX_NESTING_DEPTH} parts")
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: this is not valid TOML: {error}") from None


def _section(data: dict[str, Any], path: Path) -> Any:
    """Return the kit's table, if there is one. All of the kit's keys must then be in it."""
    tools = data["tool"] if isinstance(data.get("tool"), dict) else {}
    for prefix, names in (("tool.", tools.keys() - {_NAME}), ("", data)):
        for name in names:
            if difflib.get_close_matches(name.lower().replace("_", "-"), [_NAME], cutoff=0.9):
                raise UsageError(f"{path}: the table is [tool.{_NAME}], and not [{prefix}{name}]")
    if _NAME in tools and (outside := sorted(data.keys() & ConfigFile.model_fields.keys())):
        raise UsageError(
            f"{path}: {outside[0]!r} is at the top of the file, and the other keys are in "
            f"[tool.{_NAME}]. Keep them all in one place"
        )
    return tools.get(_NAME)


def _read(path: Path) -> Layer:
    data = _parse(path)
    if (section := _section(data, path)) is not None:
        data = section
    elif path.name == "pyproject.toml":
        raise UsageError(f"{path}: there is no [tool.{_NAME}] table")
    if isinstance(data, dict):
        files.check_format(data.get("format", 1), path, files.CONFIGURATION_FORMAT)
    return Layer(validate(ConfigFile, data, path), str(path), path.parent)
