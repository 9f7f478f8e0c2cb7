"""Tests made from the user's prompt file and scenario files."""

import re
from collections.abc import Iterator
from pathlib import Path

import pytest

from vllm_spyre_tests._pytest import scenario_fit
from vllm_spyre_tests._pytest.items import PROMPTS_MARKER, SCENARIOS_MARKER, input_of, target_of
from vllm_spyre_tests._pytest.run import Run

_PROMPTS_PER_TEST = 16


class OwnInputs:
    """Gives marked tests their input. Without any, the parameter is None and the test is dropped."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if metafunc.definition.get_closest_marker(PROMPTS_MARKER):
            metafunc.parametrize("own_prompts", list(self._prompts()) or [None])
        elif metafunc.definition.get_closest_marker(SCENARIOS_MARKER):
            metafunc.parametrize("scenario", list(self._scenarios()) or [None])

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        target, path = target_of(item), input_of(item)
        if not (target and path and item.get_closest_marker(SCENARIOS_MARKER)):
            return
        scenario = self._run.settings.scenarios[Path(path)]
        if reason := scenario_fit.why_skip(self._run.host, target, scenario):
            pytest.skip(reason)

    def _prompts(self) -> Iterator[object]:
        settings = self._run.settings
        mark = getattr(pytest.mark, PROMPTS_MARKER)(file=str(settings.prompt_file))
        for start in range(0, len(settings.prompts), _PROMPTS_PER_TEST):
            part = settings.prompts[start : start + _PROMPTS_PER_TEST]
            yield pytest.param(part, id=f"{start + 1}to{start + len(part)}", marks=mark)

    def _scenarios(self) -> Iterator[object]:
        for path, scenario in self._run.settings.scenarios.items():
            name = re.sub(r"[^\w.-]", "_", path.stem, flags=re.ASCII)
            mark = getattr(pytest.mark, SCENARIOS_MARKER)(file=str(path))
            yield pytest.param(scenario, id=name, marks=mark)
