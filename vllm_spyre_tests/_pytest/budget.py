"""`--budget`: no test starts once the time is up."""

import pytest

from vllm_spyre_tests._pytest.run import Run


class Budget:
    """A process always runs its first test, so that a run gets on with each `--resume`."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._began = False

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self) -> bool | None:
        """True tells pytest that the test is dealt with, so it has neither report nor case."""
        if self._began and self._run.time_is_up:
            return True
        self._began = True
        return None
