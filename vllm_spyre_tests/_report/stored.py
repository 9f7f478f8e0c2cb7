"""The parts of a report folder that `compare` reads back.

A scenario is a list of requests with their timing, and a transcript records a run of one. A
recording holds all of one test's transcripts. An error is a measured difference from Hugging Face.
"""

import itertools
import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, PositiveFloat

from vllm_spyre_tests._base import files
from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.intervals import Estimate
from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._records.locations import Location
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._records.transcripts import Transcript
from vllm_spyre_tests._records.verdicts import Outcome
from vllm_spyre_tests._report.ownership import transcripts_in
from vllm_spyre_tests._report.qualification import Decision

_ROUND = re.compile(r"(qualify\[.*)-(quality|speed|invariance)\d+\]")


class Entry(Record):
    """One test's entry in the `cases` of `report.json`."""

    model_config = ConfigDict(extra="ignore")

    id: str
    outcome: Outcome
    inconclusive: bool = False
    checked: str = "nothing"
    findings: tuple[str, ...] = ()
    """The kinds of thing that the checks found wrong, such as `logprob`."""
    message: str = ""
    known_failure: str | None = None
    location: Location | None = None
    max_error: float | None = None
    tolerance: float | None = None

    @property
    def state(self) -> str:
        if self.outcome == "failed" and not self.findings:
            return "fixed"  # it failed only because a known failure did not show
        if self.outcome == "passed" and self.checked == "liveness":
            return "not compared"  # the engine only had to answer
        return "inconclusive" if self.inconclusive else self.outcome.replace("_", " ")

    @property
    def first_line(self) -> str:
        """This is the first line that has a finding, or else the very first."""
        lines = self.message.split("\n")
        return next((line for line in lines if line.startswith("[")), lines[0])[:200]


class _Measured(Record):
    """The figures of one engine, which are under the keys that no field names."""

    model_config = ConfigDict(extra="allow")

    engine: str


class _Qualified(_Measured):
    """An entry of `quality` in `report.json`."""

    inputs: str
    verdict: Decision


class _Timed(_Measured):
    """An entry of `speed` in `report.json`."""

    load: int
    requests: str
    machine: str
    yardstick_seconds: PositiveFloat | None
    tokens_per_second: Estimate


class _Report(Record):
    """The fields of `report.json` that a comparison needs."""

    model_config = ConfigDict(extra="ignore")

    format: int = files.FORMAT
    complete: bool = True
    versions: dict[str, str] = {}
    left: tuple[str, ...] = ()
    quality: tuple[_Qualified, ...] = ()
    speed: tuple[_Timed, ...] = ()
    cases: tuple[Entry, ...]


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """How the engine went through a test's scenarios."""

    steps: int
    largest_batch: int
    cache_hits: int
    """This many prompt tokens came from the prefix cache."""
    order: int
    """This is a hash of which request ran in which step."""


@dataclass(frozen=True, kw_only=True)
class StoredTest:
    """What one test did. Whatever varies between identical runs is left out."""

    entry: Entry
    requests: int = 0
    """This is a hash of the test's requests, or 0 if it ran no scenario."""
    tokens: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """These are the generated ids, under keys such as "request 2, sample 1"."""
    schedule: Schedule | None = None
    has_unseeded_draws: bool = False
    """True if a request samples without a seed. The test's later requests may then vary too."""
    is_repeatable: bool = False
    """True if the whole test comes out the same each time, so that its error does too."""


@dataclass(frozen=True, kw_only=True)
class StoredRun:
    """The results of one run. A test's key is its file and its name."""

    folder: Path
    versions: dict[str, str]
    tests: dict[str, StoredTest]
    left: set[str]
    """The run planned these tests, and did not get to them."""
    gaps: list[str]
    """These are the reasons why the run is incomplete."""
    quality: list[dict[str, Any]]
    speed: list[dict[str, Any]]


def read(folder: Path) -> StoredRun:
    if not (folder / "report.json").is_file():
        raise UsageError(
            f"{folder}: there is no report.json here. Give what --report wrote; for a run that was "
            "killed, `judge DIR --report DIR` writes it"
        )
    report = files.load(_Report, folder / "report.json", "report")
    if any(entry.checked == "recorded" for entry in report.cases):
        raise UsageError(
            f"{folder} is recorded, and not judged. Run `judge DIR --report DIR` on it"
        )
    names = Counter[str]()
    entries = {_name(entry.id, names): entry for entry in report.cases}
    tests, names = dict[str, StoredTest](), Counter[str]()
    for path in transcripts_in(folder):
        recording = files.load(Recording, path, "transcript")
        if entry := entries.get(name := _name(recording.id, names)):
            tests[name] = _result(entry, recording)
    gaps = [] if report.complete else [f"the run in {folder} is not whole"]
    if lost := entries.keys() - tests.keys():
        gaps.append(f"{len(lost)} transcript(s) are missing from {folder}")
    # The rounds of `qualify` vary in number, so an engine's worst one stands for them all.
    rounds = defaultdict[str, list[Entry]](list)
    for found in filter(None, map(_ROUND.fullmatch, list(entries))):
        rounds[f"{found[1]}]"].append(entries.pop(found[0]))
    entries |= {name: min(own, key=_badness) for name, own in rounds.items()}
    return StoredRun(
        folder=folder,
        versions=report.versions,
        tests={name: tests.get(name) or StoredTest(entry=entry) for name, entry in entries.items()},
        left={_name(case_id, Counter()) for case_id in report.left},
        gaps=gaps,
        quality=[entry.model_dump() for entry in report.quality],
        speed=[entry.model_dump() for entry in report.speed],
    )


def _badness(entry: Entry) -> int:
    return ("failed", "known_failure", "passed", "skipped").index(entry.outcome)


def _name(case_id: str, seen: Counter[str]) -> str:
    """Return a test's key, and count it in `seen`.

    The key omits the folder, which depends on how pytest was started. A repeated id gets a number,
    since a merged run may have one twice.
    """
    file, separator, test = case_id.partition("::")
    name = file.rpartition("/")[2] + separator + test
    seen[name] += 1
    return name if seen[name] == 1 else f"{name} ({seen[name]})"


def _result(entry: Entry, recording: Recording) -> StoredTest:
    # The other roles are for runs that only prepare the test, or check the engine around it.
    scenarios = [t for t in recording.transcripts if t.role == "scenario"]
    has_fixed_schedule = [_has_a_fixed_schedule(transcript) for transcript in scenarios]
    with_fixed_schedule = list(itertools.compress(scenarios, has_fixed_schedule))
    tokens, unseeded = {}, 0
    for number, transcript in enumerate(scenarios):
        requests = dict(enumerate(transcript.requests))
        for output in transcript.outputs:
            request = requests.get(output.request)
            if not request or request.is_unseeded:
                unseeded += 1
            elif request.aborted_at is None or has_fixed_schedule[number]:
                where = f"scenario {number + 1}, " if number else ""
                sample = f", sample {output.sample}" if output.sample else ""
                tokens[f"{where}request {output.request}{sample}"] = output.tokens
    asked = [[request.compact() for request in t.requests] for t in scenarios]
    return StoredTest(
        entry=entry,
        requests=hash(json.dumps(asked, sort_keys=True)) if scenarios else 0,
        tokens=tokens,
        schedule=_schedule(with_fixed_schedule) if with_fixed_schedule else None,
        has_unseeded_draws=bool(unseeded),
        is_repeatable=not unseeded
        and (all(has_fixed_schedule) or all(map(_is_offline_pooling, scenarios))),
    )


def _is_offline_pooling(transcript: Transcript) -> bool:
    # Only a server reports `usage`.
    return all(output.vector and not output.usage for output in transcript.outputs)


def _has_a_fixed_schedule(transcript: Transcript) -> bool:
    """Return True if the scenario takes the same engine steps in every run.

    HTTP has no steps. Grammars and images are prepared in the background. An unseeded request may
    stop, or accept drafts, by chance.
    """
    drafted = any(output.drafts for output in transcript.outputs)
    for request in transcript.requests:
        may_stop = request.stop or request.stop_token_ids or not request.ignore_eos
        length_is_random = request.is_unseeded and (may_stop or drafted)
        if request.constraint or request.images or length_is_random:
            return False
    return any(output.token_steps for output in transcript.outputs)


def _schedule(transcripts: list[Transcript]) -> Schedule:
    steps = [[(o.prefill_steps, o.token_steps) for o in t.outputs] for t in transcripts]
    return Schedule(
        steps=sum(
            len({n for prefill, tokens in outputs for n in (*prefill, *tokens)})
            for outputs in steps
        ),
        largest_batch=max(t.largest_batch for t in transcripts),
        cache_hits=sum(output.cached_tokens for t in transcripts for output in t.outputs),
        order=hash(tuple(map(tuple, steps))),
    )
