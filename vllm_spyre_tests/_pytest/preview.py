"""The plan in words: the engines that a run would start, and the tests of each."""

from collections import Counter
from collections.abc import Iterator, Sequence

import pytest

from vllm_spyre_tests._pytest.items import needs, target_of
from vllm_spyre_tests._pytest.options import PLAN_PREFIX
from vllm_spyre_tests._pytest.run import Run
from vllm_spyre_tests._report.text import harmless
from vllm_spyre_tests._runs.targets import Target


class Preview:
    """Ends the output of `check --collect-only`, which is where `doctor` reads it."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._lines: list[str] = []

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._lines = [*_describe(session.items), *(f"NOTICE: {n}" for n in self._run.notices)]

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for line in self._lines:
            terminalreporter.line(PLAN_PREFIX + harmless(line))


def _describe(items: Sequence[pytest.Item]) -> Iterator[str]:
    tests: Counter[Target] = Counter()
    skips = 0
    for item in items:
        if not (target := target_of(item)):
            continue
        if target.skip_reason or needs(item) - target.capabilities:
            skips += 1
        else:
            tests[target] += 1
    starts = sum(not target.url for target in tests)
    yield f"{starts} engine(s) to start, for {tests.total()} test(s); {skips} more will skip"
    for target, count in tests.items():
        yield f"{target.id}: {count} test(s)"
