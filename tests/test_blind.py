"""Drawing mutants, and choosing their tests."""

import math

import pytest

from faultbank import blind, mutants
from faultbank.reach import Reach

_SCHEDULER = """
LIMIT = 4

def admits(count: int | None, waiting):
    logger.debug("%d", count + 1)
    if count < LIMIT:
        return True
    return not waiting
"""


@pytest.fixture
def tiny_plugin(tmp_path):
    (tmp_path / "__init__.py").write_text("from . import scheduler, envs\n")
    (tmp_path / "scheduler.py").write_text(_SCHEDULER)
    (tmp_path / "envs.py").write_text("DEBUG = False\n")
    (tmp_path / "worker_for_tests.py").write_text("SLOW = True\n")
    return tmp_path


def test_mutants_change_one_line_of_the_engines_logic(tiny_plugin):
    drawn = mutants.draw(tiny_plugin, 100, seed=1)
    assert {(m.file, m.line, m.statement) for m in drawn} == {
        ("scheduler.py", line, line if line > 2 else None) for line in (2, 6, 7, 8)
    }
    for mutant in drawn:
        ((before, after),) = mutant.edits
        assert sum(map(str.__ne__, before.splitlines(), after.splitlines())) == 1


def test_a_seed_decides_the_mutants(tiny_plugin):
    first, again, other = (mutants.draw(tiny_plugin, 3, seed) for seed in (1, 1, 2))
    assert first == again != other


def reach(name, seconds, *statements):
    fields = {"engine": "one", "backend": "eager", "start_seconds": 1, "at_start": frozenset()}
    return Reach(test=name, seconds=seconds, statements=frozenset(statements), **fields)


def test_cheap_tests_of_new_code_go_first_and_none_is_lost():
    tests = [reach("slow", 100, 1, 2, 3), reach("twin", 2, 1, 2), reach("quick", 1, 1, 2)]
    tests += [reach(f"long{n}", 200, 1) for n in range(3)]
    order = [test.test for tests in blind.rounds_of(tests, math.inf) for test in tests]
    assert order[:2] == ["quick", "slow"]
    assert sorted(order) == sorted(test.test for test in tests)
    assert blind.rounds_of(tests, seconds=1) == [[tests[2]]]
