"""The plan changes only on purpose. `frozen.py` says how to store a new one."""

from tests import frozen


def test_the_default_run_has_the_frozen_tests():
    assert set(frozen.planned()) == frozen.stored()[0].keys()


def test_the_slow_tests_are_the_frozen_ones():
    assert frozen.digests(frozen.planned("-m", "slow")) == frozen.stored()[1]
