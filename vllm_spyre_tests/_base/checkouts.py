"""Reports and known failures go by the version of the code that engines import. With `PYTHONPATH`
or an editable install, that need not be the version that pip lists.

A checkout is named as setuptools-scm would name it. Three commits after the tag `v2.5.2` it is
`2.5.3.dev3+g1a2b3c4`, and `.dirty` follows if it has changes that are not committed. A copy outside
git goes by its `_version.py`.
"""

import contextlib
import functools
import importlib.metadata
import re
import subprocess
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from vllm_spyre_tests._base.packages import installed_version, package_folder

_UNKNOWN = "0.1.dev0"
"""setuptools-scm gives a version like this to a clone without tags."""


@functools.cache
def imported_version(distribution: str) -> str | None:
    """Return None if the distribution is not installed."""
    installed, folder = installed_version(distribution), _uninstalled_folder(distribution)
    if not (installed and folder):
        return installed
    described = _git(folder, "ls-files", "__init__.py") and _git(
        folder, "describe", "--tags", "--long", "--always", "--dirty", "--match=v[0-9]*"
    )
    parts = re.fullmatch(r"(?:(.+)-(\d+)-g)?([0-9a-f]+)(-dirty)?", described)
    untagged = _written_version(folder) or (
        installed if _is_installed_from(distribution, folder) else _UNKNOWN
    )
    if not parts:
        return untagged
    tag, distance, commit, dirty = parts.groups()
    version = _after(tag, int(distance)) if tag else None
    return f"{version or untagged.partition('+')[0]}+g{commit[:7]}{'.dirty' * bool(dirty)}"


@functools.cache
def unmet_requirement(plugin: str) -> str:
    """Say so if the plugin's own requirements exclude the vLLM that is installed."""
    vllm = imported_version("vllm")
    if not (vllm and installed_version(plugin)) or Version(vllm).release < (0, 2):
        return ""
    for need in map(Requirement, _requirements(plugin)):
        applies = need.name == "vllm" and (not need.marker or need.marker.evaluate({"extra": ""}))
        if applies and not need.specifier.contains(vllm, prereleases=True):
            wanted = f"{plugin} {imported_version(plugin)} requires vllm{need.specifier}"
            return f"{wanted}, and vLLM {vllm} is installed"
    return ""


def _uninstalled_folder(distribution: str) -> Path | None:
    folder = package_folder(distribution) if installed_version(distribution) else None
    return None if not folder or folder.parent.name.endswith("-packages") else folder


def _is_installed_from(distribution: str, folder: Path) -> bool:
    """Say whether the metadata lies beside the folder, or is that of an editable install of it."""
    installed = importlib.metadata.distribution(distribution)
    origin = installed.read_text("direct_url.json") or ""
    is_editable = any(f'"{parent.as_uri()}"' in origin for parent in folder.resolve().parents)
    return is_editable or Path(str(installed.locate_file(""))) == folder.parent


def _written_version(folder: Path) -> str | None:
    with contextlib.suppress(OSError):
        text = (folder / "_version.py").read_text("utf-8")
        if written := re.search(r"""^__version__ = (?:version = )?['"](.+)['"]""", text, re.M):
            return written[1]
    return None


def _after(tag: str, commits: int) -> str | None:
    try:
        version = Version(tag)
    except InvalidVersion:
        return None
    if not commits:
        return str(version)
    if version.is_prerelease:
        return f"{version.base_version}.dev{commits}"
    return f"{version.major}.{version.minor}.{version.micro + 1}.dev{commits}"


def _requirements(plugin: str) -> list[str]:
    """A checkout's own `pyproject.toml` wins over what the installed version requires."""
    folder = _uninstalled_folder(plugin)
    for parent in folder.parents[:2] if folder else ():
        with contextlib.suppress(OSError, ValueError, KeyError):
            project = tomllib.loads((parent / "pyproject.toml").read_text("utf-8"))["project"]
            if canonicalize_name(project["name"]) == canonicalize_name(plugin):
                return list(project["dependencies"])
    return importlib.metadata.requires(plugin) or []


def _git(folder: Path, *arguments: str) -> str:
    """Return git's answer, or "" if it has none. In a container, another user often owns the clone."""
    command = ["git", "-c", "safe.directory=*", "-C", str(folder), *arguments]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.strip()
    return ""
