"""What a test calls."""

import contextlib
from collections.abc import Iterator

import pytest

from vllm_spyre_tests._data.terms import Capability
from vllm_spyre_tests._data.transcripts import Transcript
from vllm_spyre_tests._runs.verdicts import Judge, describe

_examiners: list[Judge | None] = []


@contextlib.contextmanager
def judging_with(examiner: Judge | None) -> Iterator[None]:
    _examiners.append(examiner)
    try:
        yield
    finally:
        _examiners.pop()


def requires(*capabilities: Capability) -> pytest.MarkDecorator:
    """Run a test only in modes that have these, and skip it on backends that lack them."""
    return pytest.mark.vllm_requires(*map(Capability, capabilities))


def assert_matches_reference(transcript: Transcript) -> None:
    """Judge every token now. Under `--record-only` that is left to `judge`."""
    __tracebackhide__ = True
    if not _examiners:
        raise RuntimeError(
            "assert_matches_reference works in a test that takes the `engine` fixture"
        )
    if (examiner := _examiners[-1]) and (findings := examiner.judge(transcript).findings):
        raise AssertionError(describe(findings))
