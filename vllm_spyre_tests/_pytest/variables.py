"""The hooks that let `monkeypatch.setenv`, in a test or any of its fixtures, reach the engine."""

import os
from collections.abc import Generator, Mapping

import pytest

_PYTESTS_OWN = ("PYTEST_CURRENT_TEST", "PYTEST_VERSION")


class ChangedVariables:
    """This keeps the usual environment, that at the end of collection, to show a test's changes."""

    def __init__(self) -> None:
        self._usual: dict[str, str | None] = {}
        self._before: dict[str, str] = {}
        """This is the environment before the test's body. If it were a local variable,
        `--showlocals` would print its secrets.
        """
        self._changed_by_test_body: dict[str, str | None] = {}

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
            self._changed_by_test_body = _changed_since(self._before)

    def pytest_runtest_logfinish(self) -> None:
        """Count as usual what a test's body set and nobody undid, as an import may do.

        Such a change is not meant for the engines of later tests.
        """
        changes, self._changed_by_test_body = self._changed_by_test_body, {}
        self._usual |= {name: new for name, new in changes.items() if os.environ.get(name) == new}


def _changed_since(before: Mapping[str, str | None]) -> dict[str, str | None]:
    """Return the variables that differ from `before`. A removed one has the value None."""
    names = {*before, *os.environ}.difference(_PYTESTS_OWN)
    return {n: os.environ.get(n) for n in names if os.environ.get(n) != before.get(n)}
