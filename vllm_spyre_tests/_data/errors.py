"""The one error type for bad usage, configuration and input."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """The user can fix this. It is shown without a traceback, and the exit code is 4."""


def suggest(word: str, valid: Iterable[str]) -> str:
    """Name the valid word nearest to `word`, and list them all."""
    choices = sorted(set(valid))
    nearest = difflib.get_close_matches(word, choices, n=1, cutoff=0.3)
    hint = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{hint}Valid: {', '.join(choices)}"


def choose(word: str, valid: Iterable[str], what: str, origin: str) -> str:
    """Return `word` if it is valid, else raise an error that says where it came from."""
    choices = list(valid)
    if word not in choices:
        raise UsageError(f"{origin}: unknown {what} {word!r}. {suggest(word, choices)}")
    return word
