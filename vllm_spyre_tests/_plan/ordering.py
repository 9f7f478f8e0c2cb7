"""The order of the tests. A start is dear, so an engine's tests stay together.

On each engine the likeliest catchers come first, and the tests with a known failure last.

With `--budget`, the `basic` test and your own prompts and scenarios run first, on each engine. Then
come the other tests of the last of those, which is still running, then the engines that have had no
test yet, and then the rest, for which engines start a second time. The time counts from pytest's
start. A test that has begun is finished, and each process runs at least one. If tests are left, the
summary lists them, and the report says that it is not a whole run.
"""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from vllm_spyre_tests._plan.selection import Test
from vllm_spyre_tests._plan.spec import EngineSpec

T = TypeVar("T")
Planned = tuple[Test, EngineSpec]
_LIKELY_CATCHERS = ("test_natural_prompts", "test_random_workload", "test_crossed")
"""Between them they take seconds, and catch most of the fault bank."""
_NEEDS_A_NEW_ENGINE, _ENDS_ITS_ENGINE = "test_no_step_does_late_work", "test_clean_shutdown"


def in_order(tests: Mapping[T, Planned], plan: Sequence[EngineSpec], on_a_budget: bool) -> list[T]:
    """Each engine of the plan is followed by its variations."""
    groups: dict[EngineSpec, list[T]] = {spec: [] for _, spec in tests.values()}
    for key in sorted(tests, key=lambda key: _rank(*tests[key])):
        groups[tests[key][1]].append(key)
    places = {spec: number for number, spec in enumerate(plan)}
    engines = sorted(groups, key=lambda spec: (places[spec.planned], bool(spec.parent)))
    if not on_a_budget:
        return [key for spec in engines for key in groups[spec]]

    # Two rounds: the essentials on each engine, then breadth. No engine has a third turn.
    first = {s: [key for key in groups[s] if _is_essential(*tests[key])] for s in engines}
    rest = {s: [key for key in groups[s] if not _is_essential(*tests[key])] for s in engines}
    unseen = [spec for spec in engines if not first[spec]]
    done = [spec for spec in engines if not rest[spec]]
    twice = [spec for spec in engines if first[spec] and rest[spec]]
    # The engine that ends the first round is still running, so it begins the second.
    rounds = [
        *(first[spec] for spec in [*done, *reversed(twice)]),
        *(rest[spec] for spec in [*twice[:1], *unseen, *twice[1:]]),
    ]
    return [key for group in rounds for key in group]


def last_tests_expected_to_pass(tests: Mapping[T, Planned]) -> set[T]:
    """For each engine, the last that has no known failure and lacks no capability."""
    last = {
        spec: key
        for key, (test, spec) in tests.items()
        if test.needs <= spec.capabilities and not test.known_failures(spec)
    }
    return set(last.values())


def _rank(test: Test, spec: EngineSpec) -> tuple[bool, bool, bool, int]:
    """What a known failure leaves behind meets no other test. A user's own tests keep their order."""
    function = test.name.partition("[")[0] if test.suite_file else ""
    return (
        function != _NEEDS_A_NEW_ENGINE,
        bool(test.known_failures(spec)),
        function.startswith(_ENDS_ITS_ENGINE),
        (*_LIKELY_CATCHERS, function).index(function),
    )


def _is_essential(test: Test, spec: EngineSpec) -> bool:
    """A basic test, or one of the user's own input. A skip costs nothing, and can wait."""
    return not spec.skip_reason and ("basic" in test.marks or test.takes_input)
