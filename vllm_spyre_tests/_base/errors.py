"""The errors that cross from one part of the kit to another."""

import difflib
from collections.abc import Iterable


class UsageError(Exception):
    """An error that the user can fix. It is shown without a traceback, and the exit code is 4."""


class NoReference(Exception):
    """The reference (Hugging Face's model) gave no answer, so nothing can be judged."""


class NoRoom(NoReference):
    """The reference does not fit in the memory that is free now."""


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """Return a question, with a space before it, about the nearest choice. It is empty if none is near."""
    nearest = difflib.get_close_matches(word, sorted(choices), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def suggest(word: str, valid: Iterable[str]) -> str:
    """Name the valid word nearest to `word`, and list them all."""
    choices = sorted(set(valid))
    return f"{did_you_mean(word, choices, cutoff=0.3)} Valid: {', '.join(choices)}".lstrip()


def choose(word: str, valid: Iterable[str], what: str, origin: str) -> str:
    """Return `word` if it is valid, else raise an error that starts with `origin`."""
    choices = list(valid)
    if word not in choices:
        raise UsageError(f"{origin}: unknown {what} {word!r}. {suggest(word, choices)}")
    return word
