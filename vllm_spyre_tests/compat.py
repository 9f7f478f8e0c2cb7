"""Tests in vLLM's style use these comparisons. They are weaker than `assert_matches_reference`,
which checks every token against Hugging Face.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

__all__ = ["check_logprobs_close", "check_outputs_equal"]


def check_outputs_equal(
    *, outputs_0_lst: Sequence[Any], outputs_1_lst: Sequence[Any], name_0: str, name_1: str
) -> None:
    """Each pair of `(ids, text)` must be identical."""
    __tracebackhide__ = True
    for index, first, second in _pairs(outputs_0_lst, outputs_1_lst):
        if list(first[0]) != list(second[0]) or first[1] != second[1]:
            raise AssertionError(
                f"prompt {index} differs\n{name_0}: {first!r}\n{name_1}: {second!r}"
            )


def check_logprobs_close(
    *,
    outputs_0_lst: Sequence[Any],
    outputs_1_lst: Sequence[Any],
    name_0: str,
    name_1: str,
    num_outputs_0_skip_tokens: int = 0,
    warn_on_mismatch: bool = True,
    always_check_logprobs: bool = False,
) -> None:
    """Where two `(ids, text, logprobs)` first differ, each one's token must be among the other's
    top logprobs.

    Nothing after that point is compared. The first `num_outputs_0_skip_tokens` tokens of each
    output in `outputs_0_lst` are left out, for a token that only that side emits.
    """
    __tracebackhide__ = True
    if (skip := num_outputs_0_skip_tokens) < 0:
        raise ValueError("num_outputs_0_skip_tokens must not be negative")
    for index, first, second in _pairs(outputs_0_lst, outputs_1_lst):
        ids, other_ids = first[0][skip:], second[0]
        if bool(len(ids)) != bool(len(other_ids)):
            raise AssertionError(
                f"prompt {index}: only one of {name_0} and {name_1} has any tokens"
            )
        for at, (token, other) in enumerate(zip(ids, other_ids, strict=False)):
            if token == other and not always_check_logprobs:
                continue
            top = first[2][skip + at] if first[2] else {}
            other_top = second[2][at] if second[2] else {}
            message = (
                f"prompt {index}, token {at}\n{name_0}: {token} of {top} in {first[1]!r}\n"
                f"{name_1}: {other} of {other_top} in {second[1]!r}"
            )
            if token not in other_top or other not in top:
                raise AssertionError(message)
            if token != other:
                if warn_on_mismatch:
                    warnings.warn(message, stacklevel=2)
                break


def _pairs(first: Sequence[Any], second: Sequence[Any]) -> Iterator[tuple[int, Any, Any]]:
    if len(first) != len(second):
        raise AssertionError(
            f"there are {len(first)} outputs on one side and {len(second)} on the other"
        )
    return ((index, a, b) for index, (a, b) in enumerate(zip(first, second, strict=True)))
