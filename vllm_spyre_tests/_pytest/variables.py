"""Lets `monkeypatch.setenv`, in a test or in any of its fixtures, reach the engine."""

import os
from collections.abc import Generator

import pytest

from vllm_spyre_tests._pytest.run import Run
from vllm_spyre_tests._runs.own_engines import changed_since


class Variables:
    """Keeps track of which of this process's variables are the usual ones."""

    def __init__(self, run: Run) -> None:
        self._engines = run.host.own_engines
        self._before: dict[str, str] = {}
        """No local, because `--showlocals` would print the secrets in it."""
        self._by_the_body: dict[str, str | None] = {}

    def pytest_collection_finish(self) -> None:
        self._engines.usual_variables = dict(os.environ)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        self._before = dict(os.environ)
        try:
            return (yield)
        finally:
            self._by_the_body = changed_since(self._before)

    def pytest_runtest_logfinish(self) -> None:
        """What a test's body set and nobody undid, as an import does, is not meant for later ones."""
        usual, changes, self._by_the_body = self._engines.usual_variables, self._by_the_body, {}
        if usual is not None:
            usual |= {name: new for name, new in changes.items() if os.environ.get(name) == new}
