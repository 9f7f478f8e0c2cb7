"""What a test calls."""

import contextlib
from collections.abc import Iterator

import pytest

from vllm_spyre_tests._data.terms import Capability
from vllm_spyre_tests._data.transcripts import Transcript
from vllm_spyre_tests._judge.transcript import Judge
from vllm_spyre_tests._runs.verdicts import describe

_judges: list[Judge | None] = []


@contextlib.contextmanager
def judging_with(judge: Judge | None) -> Iterator[None]:
    _judges.append(judge)
    try:
        yield
    finally:
        _judges.pop()


def requires(*capabilities: Capability) -> pytest.MarkDecorator:
    """Run a test only in modes that have these, and skip it on backends that lack them."""
    return pytest.mark.vllm_requires(*map(Capability, capabilities))


def assert_matches_reference(transcript: Transcript) -> None:
    """Judge every token now. Under `--record-only` that is left to `judge`."""
    __tracebackhide__ = True
    if not _judges:
        raise RuntimeError(
            "assert_matches_reference works in a test that takes the `engine` fixture"
        )
    if (judge := _judges[-1]) and (findings := judge.judge(transcript).findings):
        raise AssertionError(describe(findings))
