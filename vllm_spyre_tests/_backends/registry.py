"""Load backends by name, from their entry points."""

import functools
import importlib.metadata

from vllm_spyre_tests._backends.base import Backend
from vllm_spyre_tests._base.errors import UsageError

GROUP = "vllm_spyre_tests.backends"


@functools.cache
def _entry_points() -> dict[str, importlib.metadata.EntryPoint]:
    return {point.name: point for point in importlib.metadata.entry_points(group=GROUP)}


def names() -> list[str]:
    return sorted(_entry_points())


@functools.cache
def load(name: str) -> Backend:
    point = _entry_points()[name]
    try:
        backend = point.load()()
    except Exception as error:
        raise UsageError(f"backend {name!r} ({point.value}) failed to load: {error!r}") from error
    if not isinstance(backend, Backend):
        raise UsageError(f"backend {name!r} ({point.value}) is not a vllm_spyre_tests.Backend")
    backend.name = name
    return backend


def defaults() -> list[Backend]:
    """Return the default backends that can run here.

    If none can, return all the default ones, so that their tests skip and say why.
    """
    candidates = [backend for backend in map(load, names()) if backend.runs_by_default]
    return [backend for backend in candidates if not backend.unavailable()] or candidates
