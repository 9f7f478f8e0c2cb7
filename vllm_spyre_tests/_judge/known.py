"""Which findings the known failures account for. Each covers one behaviour, and nothing else."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._judge.moments import History, Moment, engine_of, outputs_of
from vllm_spyre_tests._judge.transcript import Judge, first_picks
from vllm_spyre_tests._records.conditions import OF_A_FINDING, CannotEvaluate, evaluate, names_in
from vllm_spyre_tests._records.findings import CRASHES, LEAK, NOT_STARTED, Finding
from vllm_spyre_tests._records.known_failures import KnownFailure
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._records.requests import SETTINGS, Request
from vllm_spyre_tests._records.transcripts import EngineFacts, Output, Transcript
from vllm_spyre_tests._records.verdicts import Judgement

_MOST_NEIGHBOURS = 64
"""Each costs a question to the reference. Leaving one out can only make a finding count."""


class KnownFailureMatcher:
    """The known failures of one recording."""

    def __init__(self, recording: Recording, judge: Judge | None = None) -> None:
        self._recording, self._judge = recording, judge
        self.troubles: dict[str, None] = {}
        """Why an entry could not be applied."""
        self._outputs: dict[int, dict[tuple[int | None, int], Output]] = {}
        self._wrong_picks: dict[tuple[str, int], set[int]] = {}

    def split(self, judgement: Judgement) -> tuple[list[Finding], KnownFailure | None]:
        """The findings that are new, and the known failure that explains the first of the others."""
        findings = [*judgement.findings, *judgement.repeats]
        if not (findings and self._recording.known_failures):
            return list(judgement.findings), None
        spoilt = {(f.request, f.sample): f for f in reversed(findings) if f.kind == "logprob"}
        misread = self._misread(judgement)
        matches = [
            misread
            if misread and misread.shows.lists(f)
            else self.of(f, judgement.transcript, spoilt.get((f.request, f.sample)))
            for f in findings
        ]
        new = [finding for finding, match in zip(findings, matches, strict=True) if not match]
        return first_picks(new)[0], next(filter(None, matches), None)

    def of(
        self, finding: Finding, transcript: Transcript | None = None, after: Finding | None = None
    ) -> KnownFailure | None:
        """`after` is the first wrong logprob of the same output."""
        for known in self._recording.known_failures:
            try:
                if not known.shows.config and self._explains(known, finding, transcript, after):
                    return known
            except CannotEvaluate as error:
                self.troubles[f"The known failure {known.id} does not apply: {error}."] = None
        return None

    def _misread(self, judgement: Judgement) -> KnownFailure | None:
        """The entry whose `config` gives a model for which this transcript has nothing new."""
        rest = [known for known in self._recording.known_failures if not known.shows.config]
        for known in self._recording.known_failures:
            if not (known.shows.config and self._judge):
                continue
            try:
                changes = {key: evaluate(value, {}) for key, value in known.shows.config.items()}
            except CannotEvaluate as error:
                self.troubles[f"The known failure {known.id} does not apply: {error}."] = None
                continue
            if judge := self._judge.configured(changes):
                others = KnownFailureMatcher(
                    self._recording.model_copy(update={"known_failures": rest}), judge
                )
                if not others.split(judge.judge(judgement.transcript))[0]:
                    return known
        return None

    def _explains(
        self,
        known: KnownFailure,
        finding: Finding,
        transcript: Transcript | None,
        after: Finding | None,
    ) -> bool:
        if not _fits(known, finding, transcript.role if transcript else "scenario"):
            return False
        if not (transcript and transcript.requests):
            return not known.shows.as_if
        output = self._output_of(finding, transcript)
        if known.when and not self._was_due(known.when, finding, transcript, output, after):
            return False
        if known.shows.from_logprobs and output and finding.kind == "token":
            return self._follows(after, finding, transcript.requests[output.request], output)
        if not known.shows.as_if:
            return True
        if not (output and finding.code == "token.pick" and finding.position is not None):
            return False
        return self._is_as_if(known, transcript, output, finding.position)

    def _follows(
        self, after: Finding | None, pick: Finding, request: Request, output: Output
    ) -> bool:
        raw = Capability.RAW_LOGPROBS in self._recording.claims.capabilities
        if not (output.logprobs and (raw or not request.changes_logits)):
            return True
        return bool(after and (after.position or 0) <= (pick.position or 0))

    def _was_due(
        self,
        when: str,
        finding: Finding,
        transcript: Transcript,
        output: Output | None,
        after: Finding | None,
    ) -> bool:
        """A wrong pick is of its moment. A wrong number stays in the cache, and shows from then on."""
        history = self._history
        if not output:
            companies = (history.company(transcript, out) for out in outputs_of(transcript))
            return any(company.could_meet(when) for company in companies)
        if not output.tokens:
            return history.company(transcript, output).could_meet(when)
        positions = range(len(output.tokens))
        if finding.position is not None and finding.code != "logprob.mean":
            stays = after and (after.position or 0) <= finding.position
            positions = range(0 if stays else finding.position, finding.position + 1)
        return any(evaluate(when, history.moment(transcript, output, at)) for at in positions)

    def _is_as_if(
        self, known: KnownFailure, transcript: Transcript, output: Output, position: int
    ) -> bool:
        request, positions = transcript.requests[output.request], {position}
        moment = functools.partial(self._history.moment, transcript, output)
        if known.shows.always:
            every = range(len(output.tokens))
            positions |= {at for at in every if evaluate(known.when or "True", moment(at))}
        return all(
            any(
                at not in self._wrong_for(other, output)
                for other in self._as_if(known.shows.as_if, request, moment(at))
            )
            for at in positions
        )

    def _as_if(
        self, changes: dict[str, str], request: Request, moment: Moment
    ) -> Iterator[Request]:
        """The request with these settings, once for each value that `other` can give them."""
        names = {name for expression in changes.values() for name in names_in(expression)}
        facts: dict[str, Any] = {name: moment[name] for name in names & moment.keys()}
        for other in self._neighbours if "other" in names else [None]:
            values = {name: evaluate(v, facts | {"other": other}) for name, v in changes.items()}
            try:
                yield request.but(**values)
            except ValueError as error:
                raise CannotEvaluate(f"as_if gives no valid request: {error}") from None

    def _wrong_for(self, request: Request, output: Output) -> set[int]:
        assert self._judge
        key = request.model_dump_json(), id(output)
        if key not in self._wrong_picks:
            self._wrong_picks[key] = self._judge.wrong_picks(request, output)
        return self._wrong_picks[key]

    def _output_of(self, finding: Finding, transcript: Transcript) -> Output | None:
        if id(transcript) not in self._outputs:
            self._outputs[id(transcript)] = {
                (o.request, o.sample): o for o in outputs_of(transcript)
            }
        return self._outputs[id(transcript)].get((finding.request, finding.sample))

    @functools.cached_property
    def _history(self) -> History:
        recording = self._recording
        transcripts: Sequence[Transcript] = [
            *filter(None, [recording.calibration]),
            *recording.transcripts,
        ]
        return History(transcripts, engine_of(recording.shapes, recording.facts or EngineFacts()))

    @functools.cached_property
    def _neighbours(self) -> list[Any]:
        """One for each distinct set of settings in the test."""
        distinct = {repr([getattr(v, name) for name in SETTINGS]): v for v in self._history.views}
        return list(distinct.values())[:_MOST_NEIGHBOURS]


def _fits(known: KnownFailure, finding: Finding, role: str) -> bool:
    """By all of `shows` that needs no reference.

    Baselines, calibrations and probes are not meant to set a fault off. So an entry reaches them
    only if it says when it happens, or in what words the engine breaks down.
    """
    shows = known.shows
    leaks = role == "probe" and LEAK in shows.findings and finding.kind not in CRASHES
    if not (shows.lists(finding) or (leaks and shows.findings == (LEAK,))):
        return False
    worded = finding.kind in CRASHES and (shows.words or shows.message or role == "probe")
    if not (role == "scenario" or known.when or leaks or worded or finding.kind in NOT_STARTED):
        return False
    if shows.words and not any(text in finding.words for text in shows.words):
        return False
    if not all(text in finding.message for text in shows.message):
        return False
    facts = {name: getattr(finding, name) for name in OF_A_FINDING}
    return not shows.such_that or bool(evaluate(shows.such_that, facts))
