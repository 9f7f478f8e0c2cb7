"""Matches findings with known failures. Each entry covers one wrong behaviour, and nothing else.

A finding is one thing that a check found wrong, and a pick is the token that the engine chose. An
entry has a condition, `when`, and a description of the wrong behaviour, `shows`. Both are defined
in `_records/known_failures.py`.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._judge.moments import History, Moment, engine_facts, outputs_of
from vllm_spyre_tests._judge.transcript import Judge, first_picks
from vllm_spyre_tests._records.conditions import FINDING_FACTS, CannotEvaluate, evaluate, names_in
from vllm_spyre_tests._records.findings import CRASHES, LEAK, NOT_STARTED, Finding
from vllm_spyre_tests._records.known_failures import KnownFailure
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._records.requests import SETTINGS, Request
from vllm_spyre_tests._records.transcripts import EngineFacts, Output, Transcript
from vllm_spyre_tests._records.verdicts import Judgement

_MAX_NEIGHBOURS = 64
"""An entry's `as_if` gives the settings under which a wrong pick would be right, and may take them
from `other`, any request of the test. This many are tried, since each needs Hugging Face's model.
Leaving one out can only make a finding count as new.
"""


class KnownFailureMatcher:
    """Matches findings with the known failures of one test's recording."""

    def __init__(self, recording: Recording, judge: Judge | None = None) -> None:
        self._recording, self._judge = recording, judge
        self.troubles: dict[str, None] = {}
        """A message for each entry that could not be evaluated. The dict serves as an ordered set.
        """
        self._outputs: dict[int, dict[tuple[int | None, int], Output]] = {}
        self._wrong_picks: dict[tuple[str, int], set[int]] = {}

    def split(self, judgement: Judgement) -> tuple[list[Finding], KnownFailure | None]:
        """Return the new findings, and the known failure that explains the first of the others."""
        # `repeats` are the wrong picks after an output's first.
        findings = [*judgement.findings, *judgement.repeats]
        if not (findings and self._recording.known_failures):
            return list(judgement.findings), None
        first_wrong_logprobs = {
            (f.request, f.sample): f for f in reversed(findings) if f.kind == "logprob"
        }
        config_entry = self._matching_config(judgement)
        matches = [
            config_entry
            if config_entry and config_entry.shows.lists(f)
            else self.of(f, judgement.transcript, first_wrong_logprobs.get((f.request, f.sample)))
            for f in findings
        ]
        new = [finding for finding, match in zip(findings, matches, strict=True) if not match]
        without_repeats, _ = first_picks(new)
        return without_repeats, next(filter(None, matches), None)

    def of(
        self,
        finding: Finding,
        transcript: Transcript | None = None,
        wrong_logprob: Finding | None = None,
    ) -> KnownFailure | None:
        """Return the known failure that explains the finding, if there is one.

        `wrong_logprob` is the first finding of a wrong logprob in the same output.
        """
        for known in self._recording.known_failures:
            try:
                if not known.shows.config and self._explains(
                    known, finding, transcript, wrong_logprob
                ):
                    return known
            except CannotEvaluate as error:
                self.troubles[f"The known failure {known.id} does not apply: {error}."] = None
        return None

    def _matching_config(self, judgement: Judgement) -> KnownFailure | None:
        """Return an entry if its changes to the reference's `config.json` leave no new finding."""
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
                new, _ = others.split(judge.judge(judgement.transcript))
                if not new:
                    return known
        return None

    def _explains(
        self,
        known: KnownFailure,
        finding: Finding,
        transcript: Transcript | None,
        wrong_logprob: Finding | None,
    ) -> bool:
        if not _fits_shows(known, finding, transcript.role if transcript else "scenario"):
            return False
        if not (transcript and transcript.requests):
            return not known.shows.as_if
        output = self._output_of(finding, transcript)
        if known.when and not self._condition_held(
            known.when, finding, transcript, output, wrong_logprob
        ):
            return False
        if known.shows.from_logprobs and output and finding.kind == "token":
            return self._follows_wrong_logprob(
                wrong_logprob, finding, transcript.requests[output.request], output
            )
        if not known.shows.as_if:
            return True
        if not (output and finding.code == "token.pick" and finding.position is not None):
            return False
        return self._is_as_if(known, transcript, output, finding.position)

    def _follows_wrong_logprob(
        self, wrong_logprob: Finding | None, pick: Finding, request: Request, output: Output
    ) -> bool:
        """Return whether a logprob was wrong by the time of the pick, or that cannot be told."""
        raw = Capability.RAW_LOGPROBS in self._recording.claims.capabilities
        if not (output.logprobs and (raw or not request.changes_logits)):
            return True
        return bool(wrong_logprob and (wrong_logprob.position or 0) <= (pick.position or 0))

    def _condition_held(
        self,
        when: str,
        finding: Finding,
        transcript: Transcript,
        output: Output | None,
        wrong_logprob: Finding | None,
    ) -> bool:
        """Return whether `when` held at a token that could have caused the finding.

        A wrong pick is caused at its own token. A wrong number stays in the KV cache and shows from
        then on, so for a wrong logprob the earlier tokens count too.
        """
        history = self._history
        if not output:
            contexts = (history.context_of(transcript, out) for out in outputs_of(transcript))
            return any(context.could_satisfy(when) for context in contexts)
        if not output.tokens:
            return history.context_of(transcript, output).could_satisfy(when)
        positions = range(len(output.tokens))
        if finding.position is not None and finding.code != "logprob.mean":
            is_from_cache = wrong_logprob and (wrong_logprob.position or 0) <= finding.position
            positions = range(0 if is_from_cache else finding.position, finding.position + 1)
        return any(evaluate(when, history.moment(transcript, output, at)) for at in positions)

    def _is_as_if(
        self, known: KnownFailure, transcript: Transcript, output: Output, position: int
    ) -> bool:
        """Return whether the wrong token is right for a request with the settings of `as_if`."""
        request, positions = transcript.requests[output.request], {position}
        moment = functools.partial(self._history.moment, transcript, output)
        if known.shows.always:  # Every token at which `when` holds must fit, not only this one.
            every = range(len(output.tokens))
            positions |= {at for at in every if evaluate(known.when or "True", moment(at))}
        return all(
            any(
                at not in self._wrong_positions(other, output)
                for other in self._as_if(known.shows.as_if, request, moment(at))
            )
            for at in positions
        )

    def _as_if(
        self, changes: dict[str, str], request: Request, moment: Moment
    ) -> Iterator[Request]:
        """Yield the request with these settings, once for each value that `other` can give them."""
        names = {name for expression in changes.values() for name in names_in(expression)}
        facts: dict[str, Any] = {name: moment[name] for name in names & moment.keys()}
        for other in self._neighbours if "other" in names else [None]:
            values = {name: evaluate(v, facts | {"other": other}) for name, v in changes.items()}
            try:
                yield request.but(**values)
            except ValueError as error:
                raise CannotEvaluate(f"as_if gives no valid request: {error}") from None

    def _wrong_positions(self, request: Request, output: Output) -> set[int]:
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
            *recording.all_transcripts,
        ]
        return History(
            transcripts, engine_facts(recording.shapes, recording.facts or EngineFacts())
        )

    @functools.cached_property
    def _neighbours(self) -> list[Any]:
        """One request for each distinct set of settings in the test."""
        distinct = {repr([getattr(v, name) for name in SETTINGS]): v for v in self._history.views}
        return list(distinct.values())[:_MAX_NEIGHBOURS]


def _fits_shows(known: KnownFailure, finding: Finding, role: str) -> bool:
    """Return whether the finding fits every key of the entry's `shows` that needs no reference.

    Baselines, calibrations and probes are the plain requests that the kit sends around a test, and
    are not meant to set a fault off. So an entry reaches them only if it says when it happens, or
    in what words the engine breaks down.
    """
    shows = known.shows
    # A leak is a fault that outlasts its test, and so shows in the probe that follows the test.
    leaks = role == "probe" and LEAK in shows.findings and finding.kind not in CRASHES
    if not (shows.lists(finding) or (leaks and shows.findings == (LEAK,))):
        return False
    is_described_crash = finding.kind in CRASHES and (
        shows.words or shows.message or role == "probe"
    )
    if not (
        role == "scenario"
        or known.when
        or leaks
        or is_described_crash
        or finding.kind in NOT_STARTED
    ):
        return False
    if shows.words and not any(text in finding.words for text in shows.words):
        return False
    if not all(text in finding.message for text in shows.message):
        return False
    facts = {name: getattr(finding, name) for name in FINDING_FACTS}
    return not shows.such_that or bool(evaluate(shows.such_that, facts))
