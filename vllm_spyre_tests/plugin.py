"""The pytest plugin. To use its fixtures in tests of your own, name it in `pytest_plugins`."""

import os
from collections.abc import Iterator

import pytest

from vllm_spyre_tests._backends import cards
from vllm_spyre_tests._plan.targets import Target
from vllm_spyre_tests._processes import machine
from vllm_spyre_tests._pytest.collection import MARKERS, Collection
from vllm_spyre_tests._pytest.debugging import Debugging
from vllm_spyre_tests._pytest.execution import Execution
from vllm_spyre_tests._pytest.fixture import Engine, with_an_engine
from vllm_spyre_tests._pytest.items import test_of
from vllm_spyre_tests._pytest.options import SUITE
from vllm_spyre_tests._pytest.progress import Progress
from vllm_spyre_tests._pytest.reporting import Reporting
from vllm_spyre_tests._pytest.run import Run, usage_errors
from vllm_spyre_tests._pytest.variables import ChangedVariables
from vllm_spyre_tests._pytest.workers import Worker, Workers, fix_pytest_forked
from vllm_spyre_tests._session.prompts import Prompts
from vllm_spyre_tests._session.recorder import Recorder

__all__ = ["engine", "prompts"]

pytest_plugins = ["vllm_spyre_tests._pytest.entry"]
_EXECUTION = pytest.StashKey[Execution]()


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    """Make `vllm-spyre-tests check` without a path run the kit's suite, and load no conftest of the
    working directory. The command passes `--vllm-front`, which plain pytest does not.
    """
    given = early_config.known_args_namespace
    if given.vllm_front and not given.file_or_dir:
        given.file_or_dir = [str(SUITE)]
        args.extend(given.file_or_dir)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers() -> int | None:
    """Make `-n auto` start no workers with Spyre cards, where they would wait for each other."""
    if os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS"):
        return None  # xdist reads it
    has_cards = not cards.why_none()
    return 0 if has_cards else machine.cores()


def pytest_configure(config: pytest.Config) -> None:
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if config.getoption("help") or config.getoption("markers"):
        return
    if config.getoption("vllm_explain") is not None:
        config.option.collectonly, config.option.verbose = True, -1
    fix_pytest_forked()
    with usage_errors():
        run, variables = Run(config), ChangedVariables()
    config.stash[_EXECUTION] = execution = Execution(run, variables)
    process_hooks = (
        [Worker(run)] if run.is_worker else [Reporting(run), Workers(run), Progress(run)]
    )
    for part in (run, Collection(run), execution, Debugging(run), variables, *process_hooks):
        config.pluginmanager.register(part)


@pytest.fixture
def _vllm_recorder(request: pytest.FixtureRequest, _vllm_spec: Target) -> Iterator[Recorder]:
    """Give the recorder, which keeps all that the test runs on its target: an engine, or the
    plugin's source.
    """
    execution = request.config.stash[_EXECUTION]
    with execution.recording(request.node, _vllm_spec) as recorder:
        yield recorder


@pytest.fixture
def engine(_vllm_recorder: Recorder) -> Engine:
    """The fixture for the `Engine` under test.

    A test that takes it runs for each backend, mode and model.
    """
    return Engine(_vllm_recorder)


@pytest.fixture
def prompts(request: pytest.FixtureRequest, _vllm_recorder: Recorder) -> Prompts:
    """The fixture for `Prompts`, which makes token ids for the model under test."""
    return Prompts(with_an_engine(_vllm_recorder).reference, test_of(request.node).name)
