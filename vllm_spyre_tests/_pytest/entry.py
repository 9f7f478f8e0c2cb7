"""What pytest loads in every run once the kit is installed: options, and two lazy fixtures.

The rest of the kit's pytest plugin loads only when one of the options is used, or the kit's own
tests are collected.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import pytest

from vllm_spyre_tests._pytest.options import OPTIONS


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("vllm-spyre-tests")
    for name, settings in OPTIONS.items():
        group.addoption(f"--vllm-{name}", **settings)
    # The command `check` passes the addresses of its helper processes, which start engines and
    # hold Hugging Face's models, in this private option.
    group.addoption("--vllm-front", dest="vllm_front", help=argparse.SUPPRESS)


def pytest_configure(config: pytest.Config) -> None:
    if any(config.getoption(f"--vllm-{name}") for name in OPTIONS):
        config.pluginmanager.import_plugin("vllm_spyre_tests.plugin")


@pytest.fixture(scope="session")
def _vllm_runners(pytestconfig: pytest.Config) -> Iterator[Any]:
    from vllm_spyre_tests._pytest.run import settings_of, usage_errors
    from vllm_spyre_tests._session.runners import Runners

    with usage_errors():
        runners = Runners(settings_of(pytestconfig))
    yield runners
    runners.close()


@pytest.fixture(scope="session")
def hf_runner(_vllm_runners: Any) -> Any:
    """Run Hugging Face's model, in the style of vLLM's own tests."""
    return _vllm_runners.hf


@pytest.fixture(scope="session")
def vllm_runner(_vllm_runners: Any) -> Any:
    """Run vLLM in a child process, in the style of vLLM's own tests."""
    return _vllm_runners.vllm
