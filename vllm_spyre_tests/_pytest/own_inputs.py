"""Tests made from the user's prompt file and scenario files."""

import re

import pytest

from vllm_spyre_tests._pytest.run import KEY

_PROMPTS_PER_TEST = 16


def parametrize(metafunc: pytest.Metafunc) -> None:
    """Without such input the parameter is None, and the test is dropped."""
    settings = metafunc.config.stash[KEY].settings
    params = []
    if "own_prompts" in metafunc.fixturenames:
        for start in range(0, len(settings.prompts), _PROMPTS_PER_TEST):
            part = settings.prompts[start : start + _PROMPTS_PER_TEST]
            params.append(pytest.param(part, id=f"{start + 1}to{start + len(part)}"))
        metafunc.parametrize("own_prompts", params or [None])
    elif "scenario" in metafunc.fixturenames:
        for path, scenario in settings.scenarios.items():
            params.append(
                pytest.param(scenario, id=re.sub(r"[^\w.-]", "_", path.stem, flags=re.ASCII))
            )
        metafunc.parametrize("scenario", params or [None])


def is_empty(item: pytest.Item) -> bool:
    params = getattr(getattr(item, "callspec", None), "params", {})
    return any(params.get(name, True) is None for name in ("own_prompts", "scenario"))
