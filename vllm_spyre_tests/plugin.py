"""The pytest plugin. To use its fixtures in tests of your own, name it in `pytest_plugins`."""

import os as _os
from collections.abc import Iterator as _Iterator

import pytest

from vllm_spyre_tests._backends import cards as _cards
from vllm_spyre_tests._processes import machine as _machine
from vllm_spyre_tests._pytest import collection as _collection
from vllm_spyre_tests._pytest import execution as _execution
from vllm_spyre_tests._pytest import run as _run
from vllm_spyre_tests._pytest.budget import Budget as _Budget
from vllm_spyre_tests._pytest.debugging import Debugging as _Debugging
from vllm_spyre_tests._pytest.forking import mend_pytest_forked as _mend_pytest_forked
from vllm_spyre_tests._pytest.items import test_name as _test_name
from vllm_spyre_tests._pytest.options import SUITE as _SUITE
from vllm_spyre_tests._pytest.own_inputs import OwnInputs as _OwnInputs
from vllm_spyre_tests._pytest.preview import Preview as _Preview
from vllm_spyre_tests._pytest.reporting import Reporting as _Reporting
from vllm_spyre_tests._pytest.variables import Variables as _Variables
from vllm_spyre_tests._pytest.workers import Worker as _Worker
from vllm_spyre_tests._pytest.workers import Workers as _Workers
from vllm_spyre_tests._runs.engine import Engine as _Engine
from vllm_spyre_tests._runs.prompts import Prompts as _Prompts
from vllm_spyre_tests._runs.recording import Recording as _Recording

__all__ = ["engine", "prompts"]

pytest_plugins = ["vllm_spyre_tests._pytest.entry"]


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    """`check` without a path means the suite, and none of the working directory's conftests."""
    given = early_config.known_args_namespace
    if given.vllm_front and not given.file_or_dir:
        given.file_or_dir = [str(_SUITE)]
        args.extend(given.file_or_dir)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers() -> int | None:
    """With cards, `-n auto` means no workers: they would only wait for one another."""
    if _os.environ.get("PYTEST_XDIST_AUTO_NUM_WORKERS"):
        return None  # xdist reads it
    return _machine.cores() if _cards.why_none() else 0


def pytest_configure(config: pytest.Config) -> None:
    for name, meaning in _collection.MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if config.getoption("help") or config.getoption("markers"):
        return
    _mend_pytest_forked()
    with _run.usage_errors():
        run = config.stash[_run.KEY] = _run.Run(config)
    parts: list[object] = [
        run,
        _collection.Collection(run),
        _OwnInputs(run),
        _execution.Execution(run),
        _Debugging(run),
        _Variables(run),
        _Budget(run),
    ]
    parts += [_Worker(run)] if run.is_worker else [_Reporting(run), _Workers(run)]
    if run.from_front and config.option.collectonly:
        parts.append(_Preview(run))
    for part in parts:
        config.pluginmanager.register(part)


@pytest.fixture
def _vllm_recording(request: pytest.FixtureRequest, _vllm_target: object) -> _Iterator[_Recording]:
    yield (recording := _execution.open_recording(request.node))
    _execution.judge_the_teardown(request.node, recording)


@pytest.fixture
def engine(_vllm_recording: _Recording) -> _Engine:
    """The engine under test. A test that takes it runs for each backend, mode and model."""
    return _Engine(_vllm_recording)


@pytest.fixture
def prompts(request: pytest.FixtureRequest, _vllm_recording: _Recording) -> _Prompts:
    """Token ids for the model under test."""
    return _Prompts(_vllm_recording.reference, _test_name(request.node))
