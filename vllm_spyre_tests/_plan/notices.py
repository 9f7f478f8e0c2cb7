"""Describe the planned engines, and point out the user's known failures that match no test.

A known failure is a configured, expected fault, with patterns for the names of its tests.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from vllm_spyre_tests._base.errors import did_you_mean
from vllm_spyre_tests._config.settings import Settings
from vllm_spyre_tests._plan.finding_switches import switches_of
from vllm_spyre_tests._plan.planning import engines_among
from vllm_spyre_tests._plan.selection import Test, why_skip
from vllm_spyre_tests._plan.targets import Target
from vllm_spyre_tests._records.known_failures import matches


def describe(tests: Iterable[tuple[Test, Target]]) -> Iterator[str]:
    counts = Counter(None if why_skip(test, spec) else spec for test, spec in tests)
    skips = counts.pop(None, 0)
    engines = {spec: count for spec, count in counts.items() if spec}
    starts = sum(spec.starts for spec in engines)
    yield f"{starts} engine(s) to start, for {counts.total()} test(s); {skips} more will skip"
    yield from (f"{spec.id}: {count} test(s)" for spec, count in engines.items())


def untested_switches(tests: Iterable[tuple[Test, Target]]) -> Iterator[str]:
    """Yield a notice of the plugin's switches that no engine sets."""
    specs = engines_among({spec for test, spec in tests if spec.starts})
    found = {name for spec in specs for name in switches_of(spec.backend.plugin)}
    found = found.difference(*(spec.environment for spec in specs))
    if names := sorted(name for name in found if not any(spec.sets(name) for spec in specs)):
        yield f"switches that no test turns: {', '.join(names)}"


def unmatched_patterns(settings: Settings, collected: Sequence[Test], suite: Path) -> Iterator[str]:
    """Yield a notice for each pattern in the user's known failures that matches no test.

    `collected` has the tests before any were deselected. A pattern gets no notice if it names a
    test that is in the suite's source and was not collected.
    """
    if not (users_entries := settings.known_failures.own):
        return
    names = {test.name for test in collected}
    sources = "".join(path.read_text("utf-8") for path in suite.glob("test_*.py"))
    # A test that `takes_input` runs the user's prompts or scenarios, so its cases vary by run.
    seen = {test.name.partition("[")[0] for test in collected if not test.takes_input}
    unseen = set(re.findall(r"def (test_\w+)", sources)) - seen
    for known in users_entries:
        for pattern in (*known.tests, *known.sometimes):
            if any(matches(pattern, name) for name in names):
                continue
            meant = {name for name in seen | unseen if matches(pattern.partition("[")[0], name)}
            if meant & unseen and not meant & seen:
                continue
            hint = did_you_mean(pattern, names | unseen)
            yield f"{settings.file}: in the known failure {known.id}, {pattern!r} matches no test.{hint}"
