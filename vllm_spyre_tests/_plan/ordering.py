"""An engine's tests run together, because a start is costly, and those that are likeliest to find a
fault come first.

With `--budget`, the kit runs the most valuable tests first:

1. The `basic` test and your own prompts and scenarios, on each engine.
2. The other tests of the engine that is still running.
3. The engines that have had no test yet.
4. The rest, for which engines start a second time.

The time counts from pytest's start. A test that has begun is finished, and each pytest process runs
at least one test. If tests are left, the summary lists them, and the report says that it is not a
whole run.
"""

# Tests with a known failure come last. On CPU, a default run begins with a short round of the
# likeliest tests on the engines that run the whole suite, so that most faults show in the first
# minute.

from collections.abc import Mapping, Sequence
from typing import TypeVar

from vllm_spyre_tests._base.terms import Mode
from vllm_spyre_tests._plan.planning import engines_among
from vllm_spyre_tests._plan.selection import Test
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._plan.targets import Target

T = TypeVar("T")
Planned = tuple[Test, Target]
_Groups = Mapping[Target, list[T]]
ORDER_MARKER = "vllm_order"
_FIRST, _EARLY, _LAST = (f"{ORDER_MARKER}:{place}" for place in ("first", "early", "last"))
"""A test's marks have one of these if it needs a new engine, if it catches many of the planted faults
for the time that it takes, or if it ends its engine.
"""
_ALIKE_IN_EVERY_MODE = {"sampling", "server"}
_TOO_FEW_FOR_A_RESTART = 5
"""If no more than this many of an engine's tests would be left, they join its first round."""


def in_order(tests: Mapping[T, Planned], plan: Sequence[Target], on_a_budget: bool) -> list[T]:
    """Return the keys of the tests in the order to run them.

    The rounds start from the plan's order. Each engine is followed by those that tests derive from
    it with `vllm_engine`.
    """
    groups: dict[Target, list[T]] = {spec: [] for _, spec in tests.values()}
    for key in sorted(tests, key=lambda key: _sort_key(*tests[key])):
        groups[tests[key][1]].append(key)
    places = {spec: number for number, spec in enumerate(plan)}
    engines = sorted(
        groups, key=lambda s: (places[s], False) if s in places else (places[s.planned], True)
    )
    groups = {spec: groups[spec] for spec in engines}
    rounds = (
        _essentials_first(tests, groups) if on_a_budget else _fault_finders_first(tests, groups)
    )
    return [key for group in rounds for key in group]


def _fault_finders_first(tests: Mapping[T, Planned], groups: _Groups[T]) -> list[list[T]]:
    """Return a short first round for each main engine, and then each engine's other tests."""
    first = {s: [key for key in groups[s] if _is_worth_a_start(*tests[key])] for s in groups}
    first = {
        spec: keys if len(groups[spec]) - len(keys) > _TOO_FEW_FOR_A_RESTART else groups[spec]
        for spec, keys in first.items()
        if keys
    }
    # The engine that compiles from nothing and the rehearsals (a Spyre card's code path on CPU) begin
    # the second round, or they would run alone at its end. In this order, only one worker waits for
    # the rehearsals' import of vLLM.
    engines = sorted(groups, key=lambda spec: (not _compiles_anew(spec), not spec.is_rehearsal))
    rest = [[key for key in groups[s] if key not in first.get(s, ())] for s in engines]
    likeliest = sorted(
        engines_among(first), key=lambda spec: (bool(spec.parent), spec.server, -len(first[spec]))
    )
    return [*(first[spec] for spec in likeliest), *rest]


def _is_worth_a_start(test: Test, spec: Target) -> bool:
    """Say whether the test is in the first round, for which its engine may start an extra time.

    Chunked mode can wait, since prefix mode runs the same code. A model that gets only `basic` is a
    large one. In this round it meets no engine that has its own import of vLLM, which saves memory.
    """
    if not isinstance(spec, EngineSpec):
        return False
    is_cheap = spec.forks and not spec.backend.costly_starts
    is_main = spec.is_default and spec.model.tests in ("all", "basic") and not spec.in_extra_dtype
    # The last mode builds on the others, so it gets the tests that are alike in every mode.
    adds_coverage = spec.in_last_mode or not (
        spec.setup.mode is Mode.CHUNKED or test.marks & _ALIKE_IN_EVERY_MODE
    )
    return is_cheap and is_main and adds_coverage and _EARLY in test.marks


def _compiles_anew(spec: Target) -> bool:
    return isinstance(spec, EngineSpec) and spec.options.no_speedups


def _essentials_first(tests: Mapping[T, Planned], groups: _Groups[T]) -> list[list[T]]:
    """Return the rounds for `--budget`: the essential tests of each engine, and then the rest.

    Engines that have had no test come before those that must start again. None starts a third time.
    """
    engines = list(groups)
    first = {s: [key for key in groups[s] if _is_essential(*tests[key])] for s in engines}
    rest = {s: [key for key in groups[s] if not _is_essential(*tests[key])] for s in engines}
    unseen = [spec for spec in engines if not first[spec]]
    done = [spec for spec in engines if not rest[spec]]
    twice = [spec for spec in engines if first[spec] and rest[spec]]
    # The engine that ends the first round is still running, so it begins the second.
    return [
        *(first[spec] for spec in [*done, *reversed(twice)]),
        *(rest[spec] for spec in [*twice[:1], *unseen, *twice[1:]]),
    ]


def last_tests_expected_to_pass(tests: Mapping[T, Planned]) -> set[T]:
    """Return each engine's last test that has no known failure and lacks no capability."""
    last = {
        spec: key
        for key, (test, spec) in tests.items()
        if test.needs <= spec.capabilities and not test.known_failures(spec)
    }
    return set(last.values())


def _sort_key(test: Test, spec: Target) -> tuple[bool, ...]:
    """Place a test among those of its engine. A user's own tests keep their order.

    Tests with a known failure come last, so that what they leave behind meets no other test.
    """
    return (
        _FIRST not in test.marks,
        bool(test.known_failures(spec)),
        _LAST in test.marks,
        "basic" not in test.marks or not test.suite_file,
        _EARLY not in test.marks,
    )


def _is_essential(test: Test, spec: Target) -> bool:
    """Say whether the test is basic or runs the user's input.

    The tests of an engine that is skipped are never essential.
    """
    return not spec.skip_reason and ("basic" in test.marks or test.takes_input)
