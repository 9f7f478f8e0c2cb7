"""The order of the tests. A start is dear, so an engine's tests stay together."""

from collections.abc import Sequence

import pytest

from vllm_spyre_tests._pytest.items import known_failures_of, needs, takes_input, target_of
from vllm_spyre_tests._pytest.options import SUITE
from vllm_spyre_tests._pytest.run import Run
from vllm_spyre_tests._runs.targets import Target

Groups = dict[Target | None, list[pytest.Item]]
_LIKELY_CATCHERS = ("test_natural_prompts", "test_random_workload", "test_crossed")
"""Between them they take seconds, and catch most of the fault bank."""


def in_order(run: Run, items: Sequence[pytest.Item]) -> list[pytest.Item]:
    groups = _by_engine(run, items)
    if run.deadline is None:
        return [item for group in groups.values() for item in group]
    return _most_valuable_first(groups)


def last_sound_tests(run: Run, items: Sequence[pytest.Item]) -> set[pytest.Item]:
    """For each engine, the last that has no known failure and lacks no capability."""
    last: dict[Target, pytest.Item] = {}
    for item in reversed(items):
        target = target_of(item)
        if not target or target in last:
            continue
        if needs(item) <= target.capabilities and not known_failures_of(item, run.settings):
            last[target] = item
    return set(last.values())


def _by_engine(run: Run, items: Sequence[pytest.Item]) -> Groups:
    """In the order of the plan. What a known failure leaves behind meets no sound test."""
    groups: Groups = {None: []}
    for planned in run.targets:
        groups |= {target: [] for target in (planned, *run.host.own_engines.of(planned))}
    for item in sorted(items, key=lambda i: (bool(known_failures_of(i, run.settings)), _rank(i))):
        groups[target_of(item)].append(item)
    return {target: group for target, group in groups.items() if group}


def _rank(item: pytest.Item) -> int:
    """A user's own tests keep their order."""
    name = item.name.partition("[")[0]
    if item.path.parent == SUITE and name in _LIKELY_CATCHERS:
        return _LIKELY_CATCHERS.index(name)
    return len(_LIKELY_CATCHERS)


def _most_valuable_first(groups: Groups) -> list[pytest.Item]:
    """Two rounds: the essentials on each engine, then breadth. No engine has a third turn."""
    first = {target: list(filter(_is_essential, group)) for target, group in groups.items()}
    rest = {target: [i for i in group if not _is_essential(i)] for target, group in groups.items()}
    unseen = [target for target in groups if not first[target]]
    done = [target for target in groups if not rest[target]]
    twice = [target for target in groups if first[target] and rest[target]]
    # The engine that ends the first round is still running, so it begins the second.
    rounds = [
        *(first[target] for target in [*done, *reversed(twice)]),
        *(rest[target] for target in [*twice[:1], *unseen, *twice[1:]]),
    ]
    return [item for group in rounds for item in group]


def _is_essential(item: pytest.Item) -> bool:
    """A basic test, or one of the user's own input. A skip costs nothing, and can wait."""
    target = target_of(item)
    if not target or target.skip_reason:
        return False
    return bool(item.get_closest_marker("basic")) or takes_input(item)
