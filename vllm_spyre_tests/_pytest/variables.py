"""Lets `monkeypatch.setenv`, in a test or in any of its fixtures, reach the engine."""

import os
from collections.abc import Generator, Mapping

import pytest

_PYTESTS_OWN = ("PYTEST_CURRENT_TEST", "PYTEST_VERSION")


class ChangedVariables:
    """Keeps track of which of this process's variables are the usual ones."""

    def __init__(self) -> None:
        self._usual: dict[str, str | None] = {}
        self._before: dict[str, str] = {}
        """No local, because `--showlocals` would print the secrets in it."""
        self._by_the_body: dict[str, str | None] = {}

    def changed(self) -> dict[str, str | None]:
        return _changed_since(self._usual)

    def pytest_collection_finish(self) -> None:
        self._usual = dict(os.environ)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        self._before = dict(os.environ)
        try:
            return (yield)
        finally:
            self._by_the_body = _changed_since(self._before)

    def pytest_runtest_logfinish(self) -> None:
        """What a test's body set and nobody undid, as an import does, is not meant for later ones."""
        changes, self._by_the_body = self._by_the_body, {}
        self._usual |= {name: new for name, new in changes.items() if os.environ.get(name) == new}


def _changed_since(before: Mapping[str, str | None]) -> dict[str, str | None]:
    """None is one that has been removed."""
    names = {*before, *os.environ}.difference(_PYTESTS_OWN)
    return {n: os.environ.get(n) for n in names if os.environ.get(n) != before.get(n)}
