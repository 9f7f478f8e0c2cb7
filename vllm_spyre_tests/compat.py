"""Tests in vLLM's style use these comparisons. They are weaker than `assert_matches_reference`,
which checks every token against Hugging Face.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

__all__ = ["check_logprobs_close", "check_outputs_equal"]
_IDS, _TEXT, _LOGPROBS = range(3)


def check_outputs_equal(
    *, outputs_0_lst: Sequence[Any], outputs_1_lst: Sequence[Any], name_0: str, name_1: str
) -> None:
    """Fail unless each `(ids, text)` of one list equals its partner in the other."""
    __tracebackhide__ = True
    for index, first, second in _pairs(outputs_0_lst, outputs_1_lst):
        if list(first[_IDS]) != list(second[_IDS]) or first[_TEXT] != second[_TEXT]:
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
    """Fail unless two lists of `(ids, text, logprobs)` agree as far as near ties allow.

    Where two outputs first differ, each one's token must be among the other's top logprobs.

    Nothing after that point is compared. The first `num_outputs_0_skip_tokens` tokens of each
    output in `outputs_0_lst` are left out, for a token that only that side emits.
    """
    __tracebackhide__ = True
    if (skip := num_outputs_0_skip_tokens) < 0:
        raise ValueError("num_outputs_0_skip_tokens must not be negative")
    for index, first, second in _pairs(outputs_0_lst, outputs_1_lst):
        ids, other_ids = first[_IDS][skip:], second[_IDS]
        if bool(len(ids)) != bool(len(other_ids)):
            raise AssertionError(
                f"prompt {index}: only one of {name_0} and {name_1} has any tokens"
            )
        for at, (token, other) in enumerate(zip(ids, other_ids, strict=False)):
            if token == other and not always_check_logprobs:
                continue
            top = first[_LOGPROBS][skip + at] if first[_LOGPROBS] else {}
            other_top = second[_LOGPROBS][at] if second[_LOGPROBS] else {}
            message = (
                f"prompt {index}, token {at}\n{name_0}: {token} of {top} in {first[_TEXT]!r}\n"
                f"{name_1}: {other} of {other_top} in {second[_TEXT]!r}"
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
