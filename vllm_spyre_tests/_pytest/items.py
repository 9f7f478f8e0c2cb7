"""What the kit reads from a collected test."""

import pytest

from vllm_spyre_tests._config.settings import Settings
from vllm_spyre_tests._data.known_failures import KnownFailure
from vllm_spyre_tests._data.scenarios import Scenario
from vllm_spyre_tests._data.terms import Capability
from vllm_spyre_tests._runs.recording import known_failures_on
from vllm_spyre_tests._runs.targets import Target

TARGET_PARAMETER = "_vllm_target"
NO_ENGINE = "none"
"""Stands in the id of a test that no planned engine suits, until that is dropped."""
ENGINE_MARKER = "vllm_engine"
PROMPTS_MARKER, SCENARIOS_MARKER = "vllm_prompts", "vllm_scenarios"
KINDS_FOUND = pytest.StashKey[tuple[str, ...]]()
"""Those of a test's findings, the first one's first."""


def target_of(item: pytest.Item) -> Target | None:
    callspec = getattr(item, "callspec", None)
    return callspec.params.get(TARGET_PARAMETER) if callspec else None


def scenario_of(item: pytest.Item) -> Scenario | None:
    callspec = getattr(item, "callspec", None)
    marked = callspec and item.get_closest_marker(SCENARIOS_MARKER)
    return callspec.params.get("scenario") if callspec and marked else None


def test_name(item: pytest.Item) -> str:
    """The name and the test's own parameters, the same on every engine."""
    target = target_of(item)
    prefix = f"[{target.id if target else NO_ENGINE}"
    return item.name.replace(f"{prefix}]", "").replace(f"{prefix}-", "[")


def needs(node: pytest.Item) -> set[Capability]:
    return {need for mark in node.iter_markers("vllm_requires") for need in mark.args}


def takes_input(item: pytest.Item) -> bool:
    """Whether it runs the user's prompts or scenarios."""
    return any(map(item.get_closest_marker, (PROMPTS_MARKER, SCENARIOS_MARKER)))


def input_of(item: pytest.Item) -> str | None:
    """The path of the file that it got them from."""
    for mark in item.iter_markers():
        if mark.name in (PROMPTS_MARKER, SCENARIOS_MARKER) and "file" in mark.kwargs:
            return str(mark.kwargs["file"])
    return None


def known_failures_of(item: pytest.Item, settings: Settings) -> list[KnownFailure]:
    target = target_of(item)
    known = known_failures_on(target, settings) if target else []
    return list(filter(None, (failure.narrowed_to(test_name(item)) for failure in known)))
