"""A server that keeps generating is waited for, and one that does not is given up."""

import itertools
import threading

import pytest

from vllm_spyre_tests._vllm import Calls


def test_an_answer_may_outlast_the_timeout_while_the_servers_count_rises():
    done, counts = threading.Event(), itertools.count()

    def generated():
        if (count := next(counts)) >= 4:  # two time-outs have gone by
            done.set()
        return count

    assert Calls(0.5, lambda: False, generated).result(done.wait)


def test_a_count_that_stands_still_is_a_hang():
    never = threading.Event()
    with pytest.raises(TimeoutError):
        Calls(0.5, lambda: False, lambda: 7).result(never.wait)
    never.set()
