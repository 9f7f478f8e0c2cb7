"""Tests made from the user's prompt file and scenario files."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import pytest

from vllm_spyre_tests._pytest import scenario_fit
from vllm_spyre_tests._pytest.items import PROMPTS_MARKER, SCENARIOS_MARKER, input_of, target_of
from vllm_spyre_tests._pytest.run import Run
from vllm_spyre_tests._runs.planning import most_tokens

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
        for numbers in self._batches():
            part = tuple(settings.prompts[number] for number in numbers)
            yield pytest.param(part, id=f"{numbers[0] + 1}to{numbers[-1] + 1}", marks=mark)

    def _batches(self) -> Iterator[list[int]]:
        """A prompt that may be too long for some model is alone, so that the others get a verdict."""
        prompts = self._run.settings.prompts
        takers = (t for t in self._run.targets if t.setup.kind == "decoder" and not t.skip_reason)
        roomiest: dict[str, int] = {}
        for target in takers if prompts else ():
            name = f"{target.backend.name} {target.setup.mode} {target.short_name}"
            roomiest[name] = max(roomiest.get(name, 0), target.longest_prompt())
        surely_fits = min(roomiest.values(), default=0)
        for fits, group in itertools.groupby(
            range(len(prompts)), lambda number: most_tokens(prompts[number]) <= surely_fits
        ):
            numbers, size = list(group), _PROMPTS_PER_TEST if fits else 1
            yield from (numbers[start : start + size] for start in range(0, len(numbers), size))

    def _scenarios(self) -> Iterator[object]:
        for path, scenario in self._run.settings.scenarios.items():
            name = re.sub(r"[^\w.-]", "_", path.stem, flags=re.ASCII)
            mark = getattr(pytest.mark, SCENARIOS_MARKER)(file=str(path))
            yield pytest.param(scenario, id=name, marks=mark)
