"""Failures, gathered by what seems to have caused them.

Each cause is told once, the smallest first: one case in full, and then a count. `-v` prints every
failure, and `report.json` and `--junitxml` have them all.

Failed starts, crashes, hangs, refusals and errors share a cause if they have the same message,
numbers aside. Assertions need the same test function too. Wrong picks and draws go by their
settings, and a request with more settings joins one that fails with fewer. All others go by their
kind of finding, so two bugs in the arithmetic read as one until the first is fixed.
"""

import re
from dataclasses import dataclass, field

from vllm_spyre_tests._records.verdicts import Verdict

_WORDED = ("start", "mode", "crash", "hang", "error", "assertion", "refusal")
"""The kinds of finding whose cause is in their words: the engine's, or else the kit's."""
_OF_THE_SAMPLER = ("token", "distribution")
_PARTICULARS = re.compile(r"0x[0-9a-f]+|\d+(\.\d+)?")
_NAMED = 4


@dataclass(frozen=True)
class _Key:
    """What the failures of one cause share."""

    plugin: str
    kind: str
    detail: str = ""
    settings: frozenset[str] = frozenset()
    """Of the request that picked wrongly."""

    def __str__(self) -> str:
        return f"{self.plugin} {self.kind} {self.detail} {sorted(self.settings)}"

    def covers(self, other: "_Key") -> bool:
        """If a setting goes wrong by itself, it also does in company."""
        same = (self.plugin, self.kind, self.detail) == (other.plugin, other.kind, other.detail)
        return same and bool(self.settings) and self.settings < other.settings


@dataclass
class Cause:
    """The failure that was looked into, or else the smallest, in full, and the ids of all."""

    shown: Verdict
    ids: list[str] = field(default_factory=list)

    def others(self) -> str:
        """A line about the rest, if there are any."""
        names = [name.rpartition("::")[2] for name in self.ids]
        names.remove(self.shown.id.rpartition("::")[2])
        if not names:
            return ""
        shown = [*names[:_NAMED], "..."] if len(names) > _NAMED else names
        return f"{len(self.ids)} tests failed in this way. The others: {', '.join(shown)}"


class Causes:
    """Keeps one verdict for each cause."""

    def __init__(self) -> None:
        self._found: dict[_Key, Cause] = {}

    def add(self, verdict: Verdict) -> None:
        _join(self._found, key_of(verdict), Cause(verdict, [verdict.id]))

    def smallest_first(self) -> list[Cause]:
        merged: dict[_Key, Cause] = {}
        for key in sorted(self._found, key=lambda key: len(key.settings)):
            wider = next((other for other in merged if other.covers(key)), key)
            _join(merged, wider, self._found[key])
        return sorted(merged.values(), key=lambda cause: _size(cause.shown))


def without_numbers(text: str) -> str:
    return _PARTICULARS.sub("N", text)


def _join(causes: dict[_Key, Cause], key: _Key, new: Cause) -> None:
    cause = causes.setdefault(key, Cause(new.shown))
    cause.shown = min(
        cause.shown, new.shown, key=lambda v: (not v.location, not v.triage, _size(v))
    )
    cause.ids += new.ids


def key_of(verdict: Verdict) -> _Key:
    if not verdict.findings:
        return _Key(verdict.plugin, "fixed", " ".join(verdict.fixed))
    first = verdict.failure.findings[0] if verdict.failure else None
    kind = "leak" if verdict.findings == ("leak",) else verdict.findings[0]
    if not first and kind not in _WORDED:  # an inspection, whose findings all need showing
        return _Key(verdict.plugin, kind, without_numbers(verdict.message.partition("\n")[0]))
    if kind in _WORDED:
        text = (first.words or first.message) if first else verdict.message
        words = without_numbers(text.partition("\n")[0])
        test = verdict.id.partition("[")[0] if kind == "assertion" else ""
        return _Key(verdict.plugin, kind, test + words)
    if kind in _OF_THE_SAMPLER and "logprob" in verdict.findings:
        kind = "logprob"  # wrong logits give wrong picks
    if kind in _OF_THE_SAMPLER and verdict.failure and first and first.request is not None:
        request = verdict.failure.transcript.requests[first.request]
        settings = {*request.settings, *(["constraint"] if request.constraint else [])}
        return _Key(verdict.plugin, "token", settings=frozenset(settings - {"seed"} or settings))
    return _Key(verdict.plugin, kind)


def _size(verdict: Verdict) -> tuple[bool, int, int]:
    """Of a failed start, the first is the smallest, since only that one has the log."""
    if not verdict.failure or verdict.findings[0] in ("start", "mode"):
        return False, 0, 0
    transcript = verdict.failure.transcript
    tokens = sum(len(request.prompt) + request.max_tokens for request in transcript.requests)
    return transcript.role != "scenario", len(transcript.requests), tokens
