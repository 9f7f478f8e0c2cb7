"""The marker `vllm_engine`: the engines that a test wants in place of a planned one."""

from collections.abc import Iterator
from typing import Any

import pytest

from vllm_spyre_tests._data.base import validate
from vllm_spyre_tests._data.errors import UsageError
from vllm_spyre_tests._data.options import EngineOptions
from vllm_spyre_tests._pytest.items import ENGINE_MARKER
from vllm_spyre_tests._pytest.run import Run
from vllm_spyre_tests._runs.targets import Target


def engines_for(run: Run, test: pytest.Item, planned: Target) -> Iterator[Target]:
    origin = f"{test.nodeid}: {ENGINE_MARKER}"
    given = _merged(test, origin)
    switches = list(planned.backend.switches(planned.setup)) if given.pop("switches", False) else []
    options = validate(EngineOptions, given, origin)
    try:
        options.compact()
    except ValueError:
        raise UsageError(f"{origin}: engine_args must be values that JSON can hold") from None
    for wish in (options, *(options.but(switch=name) for name in switches)):
        target = run.host.own_engines.with_options(planned, wish)
        others = (*run.targets, *run.host.own_engines.of(planned))
        if any(other.id == target.id and other is not target for other in others):
            raise UsageError(f"{origin}: another engine is already called {wish.label!r}")
        yield target


def _merged(test: pytest.Item, origin: str) -> dict[str, Any]:
    """The nearest marker wins, and tables merge key by key."""
    merged: dict[str, Any] = {}
    for mark in reversed(list(test.iter_markers(ENGINE_MARKER))):
        if mark.args:
            raise UsageError(f"{origin} takes only keywords, such as env={{...}}")
        for key, value in mark.kwargs.items():
            tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
            merged[key] = merged[key] | value if tables else value
    return merged
