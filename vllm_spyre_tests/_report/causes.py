"""Failures are grouped by what seems to have caused them.

Each cause is printed once, as one failure in full and a count of the others. The cause with the
smallest failure comes first. `-v` prints every failure, and `report.json` and `--junitxml` have
them all.

Failed starts, crashes, hangs, refusals and errors share a cause if they have the same message,
numbers aside. Assertions must also come from the same test function. Wrongly picked or sampled
tokens are grouped by their request's sampling settings, and a request with more settings joins one
that fails with fewer. All other failures are grouped by the kind of their first finding (the thing
that a check found wrong), so two bugs in the arithmetic read as one until the first is fixed.
"""

import re
from dataclasses import dataclass, field

from vllm_spyre_tests._records.verdicts import Verdict

_KINDS_BY_MESSAGE = ("start", "mode", "crash", "hang", "error", "assertion", "refusal")
"""These kinds of finding are told apart by the engine's message (`words`), or else the kit's.
"mode" means that the engine which started is not the one that was asked for.
"""
_SAMPLER_KINDS = ("token", "distribution")
_NUMBERS = re.compile(r"0x[0-9a-f]+|\d+(\.\d+)?")
_MAX_TESTS_NAMED = 4


@dataclass(frozen=True)
class _Key:
    """What the failures of one cause share."""

    plugin: str
    kind: str
    detail: str = ""
    settings: frozenset[str] = frozenset()
    """These are the sampling settings of the request that got a wrong token."""

    def __str__(self) -> str:
        return f"{self.plugin} {self.kind} {self.detail} {sorted(self.settings)}"

    def covers(self, other: "_Key") -> bool:
        """Say whether `other` is this key with more settings, and so taken to share its cause."""
        same = (self.plugin, self.kind, self.detail) == (other.plugin, other.kind, other.detail)
        return same and bool(self.settings) and self.settings < other.settings


@dataclass
class Cause:
    """The ids of all the tests that failed in one way, and the one failure that is shown in full.

    The failure that is shown is one that was traced to a part of the model or rerun for diagnosis
    (triaged), or else the smallest.
    """

    shown: Verdict
    ids: list[str] = field(default_factory=list)

    def others(self) -> str:
        """Return a line that names the other tests, or "" if there are none."""
        names = [name.rpartition("::")[2] for name in self.ids]
        names.remove(self.shown.id.rpartition("::")[2])
        if not names:
            return ""
        shown = [*names[:_MAX_TESTS_NAMED], "..."] if len(names) > _MAX_TESTS_NAMED else names
        return f"{len(self.ids)} tests failed in this way. The others: {', '.join(shown)}"


class Causes:
    """The causes of a run's failures. Only one verdict is kept for each cause."""

    def __init__(self) -> None:
        self._found: dict[_Key, Cause] = {}

    def add(self, verdict: Verdict) -> None:
        _merge_into(self._found, key_of(verdict), Cause(verdict, [verdict.id]))

    def smallest_first(self) -> list[Cause]:
        merged: dict[_Key, Cause] = {}
        for key in sorted(self._found, key=lambda key: len(key.settings)):
            covering = next((other for other in merged if other.covers(key)), key)
            _merge_into(merged, covering, self._found[key])
        return sorted(merged.values(), key=lambda cause: _size(cause.shown))


def without_numbers(text: str) -> str:
    return _NUMBERS.sub("N", text)


def _merge_into(causes: dict[_Key, Cause], key: _Key, new: Cause) -> None:
    cause = causes.setdefault(key, Cause(new.shown))
    cause.shown = min(
        cause.shown, new.shown, key=lambda v: (not v.location, not v.triage, _size(v))
    )
    cause.ids += new.ids


def key_of(verdict: Verdict) -> _Key:
    """Return the key by which a failed test is grouped. The module's docstring has the rules."""
    if not verdict.findings:
        # The test failed only because a known failure no longer shows.
        return _Key(verdict.plugin, "fixed", " ".join(verdict.fixed))
    first = verdict.failure.findings[0] if verdict.failure else None
    # A leak is a wrong answer to the kit's own plain requests after the test.
    kind = "leak" if verdict.findings == ("leak",) else verdict.findings[0]
    if not first and kind not in _KINDS_BY_MESSAGE:
        # The test only read the plugin or a log. Each distinct message is then a cause.
        return _Key(verdict.plugin, kind, without_numbers(verdict.message.partition("\n")[0]))
    if kind in _KINDS_BY_MESSAGE:
        text = (first.words or first.message) if first else verdict.message
        words = without_numbers(text.partition("\n")[0])
        test = verdict.id.partition("[")[0] if kind == "assertion" else ""
        return _Key(verdict.plugin, kind, test + words)
    if kind in _SAMPLER_KINDS and "logprob" in verdict.findings:
        kind = "logprob"  # wrong logits give wrong picks
    if kind in _SAMPLER_KINDS and verdict.failure and first and first.request is not None:
        request = verdict.failure.transcript.requests[first.request]
        settings = {*request.settings, *(["constraint"] if request.constraint else [])}
        # A seed counts as a setting only if the request has no other.
        return _Key(verdict.plugin, "token", settings=frozenset(settings - {"seed"} or settings))
    return _Key(verdict.plugin, kind)


def _size(verdict: Verdict) -> tuple[bool, int, int]:
    """Return a sort key that puts small failures first.

    All failed starts tie, so the first one is shown. Only that one has the log.
    """
    if not verdict.failure or verdict.findings[0] in ("start", "mode"):
        return False, 0, 0
    transcript = verdict.failure.transcript
    tokens = sum(len(request.prompt) + request.max_tokens for request in transcript.requests)
    # The test's own requests (the "scenario") come before those that the kit adds.
    return transcript.role != "scenario", len(transcript.requests), tokens
