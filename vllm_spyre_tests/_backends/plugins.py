"""Find the installed platform plugins, and the libraries under them, without importing any."""

import functools
import importlib.metadata
from collections.abc import Mapping

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from vllm_spyre_tests._base.packages import installed_version

_GROUP = "vllm.platform_plugins"
_OPTIONAL_LIBRARIES = {"vllm": ["zentorch"], "spyre-inference": ["torch-spyre"]}
"""These count as under a distribution if installed, whether or not it requires them."""
_CARDS_COMPILER = "torch-sendnn"  # it compiles for Spyre cards


def installed() -> list[tuple[str, importlib.metadata.EntryPoint]]:
    """Return the distribution's name and the entry point of each platform plugin."""
    points = importlib.metadata.entry_points(group=_GROUP)
    return [(point.dist.name if point.dist else point.name, point) for point in points]


@functools.cache
def import_names() -> frozenset[str]:
    return frozenset(point.module.partition(".")[0] for _, point in installed())


@functools.cache
def packages() -> frozenset[str]:
    """Return the import names of vLLM, transformers, the plugins and the libraries under those."""
    libraries = {library for name, _ in installed() for library in libraries_under(name)}
    found = {"vllm", "transformers", *import_names()}
    for package, owners in importlib.metadata.packages_distributions().items():
        if libraries.intersection(map(canonicalize_name, owners)):
            found.add(package)
    return frozenset(found)


def is_for_spyre(distribution: str) -> bool:
    return canonicalize_name(distribution) in ("spyre-inference", "sendnn-inference", "vllm-spyre")


def was_passed_over(distribution: str, platform: str) -> bool:
    """Say whether this is a platform plugin, and the class `platform` is one of vLLM's own."""
    return platform.startswith("vllm.") and any(
        canonicalize_name(name) == canonicalize_name(distribution) for name, _ in installed()
    )


def not_loaded(causes: Mapping[str, str]) -> list[str]:
    return [f"{name} is installed, and did not load: {cause}" for name, cause in causes.items()]


def libraries_under(plugin: str) -> list[str]:
    """Return the installed libraries that the plugin needs and vLLM does not, such as ibm-fms."""
    names = _requirements(plugin) - _requirements("vllm") - {"vllm"}
    names.update(_OPTIONAL_LIBRARIES.get(canonicalize_name(plugin), ()))
    names.update([_CARDS_COMPILER] if is_for_spyre(plugin) else ())
    return sorted(filter(installed_version, names))


def _requirements(distribution: str) -> set[str]:
    listed = importlib.metadata.requires(distribution) if installed_version(distribution) else None
    needs = map(Requirement, listed or ())
    return {
        canonicalize_name(need.name)
        for need in needs
        if not need.marker or need.marker.evaluate({"extra": ""})
    }
