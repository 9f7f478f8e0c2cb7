"""Runs on fresh engines, which show what a failure depends on. None is part of a recording."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_spyre_tests._judge.known import KnownFailureMatcher
from vllm_spyre_tests._judge.location import located
from vllm_spyre_tests._records.expected import Query
from vllm_spyre_tests._records.findings import family_of
from vllm_spyre_tests._records.locations import Triage
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.scenarios import one_after_another
from vllm_spyre_tests._records.traits import Trait
from vllm_spyre_tests._records.verdicts import Judgement
from vllm_spyre_tests._session.recorder import EngineRecorder, EngineStopped
from vllm_spyre_tests._session.refused_starts import EngineRefused
from vllm_spyre_tests._session.session import Session
from vllm_spyre_tests._triage.shrink import capped

_EAGER = {"enforce_eager": True}
_UNHOOKABLE = (
    "not located: the model does not run uncompiled and with hooks ({}). Try a backend with no "
    "compiler: if the test passes there, that points at the compiler"
)
_VANISHED = (
    "it goes away when the model runs uncompiled and with hooks, which points at the compiler"
)


@dataclass(frozen=True)
class Edge:
    """Where prompts that are cut from one sequence begin to go wrong."""

    failure: Judgement | None
    """That of the shortest wrong one."""
    right: int
    """The length of the longest that was seen to be right."""

    def __str__(self) -> str:
        if not self.failure:
            return "as one prompt, alone, the same tokens are right"
        length = len(self.failure.transcript.requests[0].prompt)
        shorter = f", and one of its first {self.right} does not" if self.right else ""
        return f"a prompt of {length} token(s) shows it{shorter}"


class Experiments:
    """For one failure. They run offline, also for a failure over HTTP."""

    def __init__(
        self, session: Session, recorder: EngineRecorder, recording: Recording, failure: Judgement
    ) -> None:
        self._session, self._recorder, self._recording = session, recorder, recording
        self._history = list(session.engines.history)
        self._failure = failure
        self.spec = replace(recorder.spec, server=False)

    def run(
        self, requests: Sequence[Request], capture: tuple[int, Path] | None = None
    ) -> Judgement:
        """It has findings only if it goes wrong in the same way."""
        judgement = self._judged(requests, capture)
        is_alike = judgement.findings and self._is_alike(judgement)
        return judgement if is_alike else Judgement(transcript=judgement.transcript)

    def again(self) -> Judgement | None:
        """The failure on a fresh engine, with as little company as it needs."""
        return next((j for r, _ in self._widening() if (j := self.run(r)).findings), None)

    def locate(self) -> tuple[Judgement | None, Triage]:
        """The same, with hooks in the model."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "capture.pt")
            for requests, index in self._widening():
                hooked = self.run(requests, (index, path))
                if hooked.findings:
                    return hooked, self._compared(hooked, index, path)
                if hooked.transcript.crash:
                    return self.again(), self._compared(hooked, index, path)
        again = self.again()
        return again, Triage(evidence=[_VANISHED] if again else [])

    def shortest(self, shown: Judgement, guess: int | None, tries: int) -> Edge | None:
        """Sends what the model had read as a lone prompt. It may be wrong from position `guess`."""
        first = shown.findings[0]
        index = first.request or 0
        request = shown.transcript.requests[index]
        answer = shown.transcript.samples(index)[first.sample].tokens[: first.position or 0]
        sequence = [*request.prompt, *answer][: first.prompt_position]
        if request.images or first.request is None or self.spec.room(len(sequence)) < 1:
            return None
        fields = {"max_tokens": 1, "logprobs": self.spec.logprobs, **request.given(Trait.WEIGHTS)}
        good, bad, failure = 0, len(sequence) + 1, None
        guesses = [] if guess is None else [guess + 1, guess]
        for _ in range(tries):
            halfway = (good + bad) // 2 if failure else len(sequence)
            if (length := next((n for n in guesses if good < n < bad), halfway)) <= good:
                break
            if (tried := self.run([Request(sequence[:length], **fields)])).findings:
                failure, bad = tried, length
            elif tried.transcript.crash:
                return None
            else:
                good = length
        return Edge(failure, good)

    def without_settings(self, requests: Sequence[Request]) -> Judgement:
        """With logprobs, which show the arithmetic."""
        logprobs = self.spec.logprobs
        plain = [request.without(*request.settings).but(logprobs=logprobs) for request in requests]
        return self._judged(plain)

    def turn_to(self, failure: Judgement) -> None:
        """One that an experiment has shown, and that so needs no earlier request."""
        self._failure, self._history = failure, []

    def locate_noise(self) -> Triage:
        """Too much of it is no finding of any one request, so the longest stands for all."""
        requests = self._failure.transcript.requests
        longest = max(requests, key=lambda request: len(request.prompt)).without("phase")
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "capture.pt")
            return self._compared(self._judged([longest], (0, path)), 0, path)

    def on_other_engines(self, requests: Sequence[Request]) -> Iterator[str]:
        """In the plan's other modes, and without what the test asked of its engine."""
        own = self.spec
        others = {
            f"in {spec.setup.mode} mode": spec
            for spec in self._session.specs
            if spec.is_least_parallel and spec.starts and not (spec.server or spec.parent)
            if (spec.backend, spec.model, spec.setup.dtype)
            == (own.backend, own.planned.model, own.setup.dtype)
        }
        if own.parent or own.executor:
            plain = others.get(f"in {own.setup.mode} mode")
            others = {f"without {own.variant}": plain} if plain else {}
        for name, spec in others.items():
            if spec != own and all(r.max_tokens <= spec.room(len(r.prompt)) for r in requests):
                recorder = self._session.recorder(spec, self._recording.id)
                with contextlib.suppress(EngineStopped, EngineRefused):
                    judgement = recorder.judgement(recorder.run(requests))
                    if not judgement.findings:
                        yield f"{name} it is right"
                    elif self._is_alike(judgement):
                        yield f"{name} it is wrong too"
                self._session.engines.stop()

    def _judged(
        self, requests: Sequence[Request], capture: tuple[int, Path] | None = None
    ) -> Judgement:
        """If it shows only known failures, it shows nothing."""
        spec = self.spec
        if capture:  # a CUDA graph would replay the model and call no hook
            spec = replace(spec, model=spec.model.but(engine_args=spec.model.engine_args | _EAGER))
        transcript = self._session.engines.run_afresh(spec, requests, capture)
        judgement = self._recorder.judgement(transcript)
        # A fresh engine has run nothing else, which the conditions of known failures may ask about.
        own = self._recording.model_copy(update={"transcripts": [transcript], "calibration": None})
        new, _ = KnownFailureMatcher(own, self._recorder.judge).split(judgement)
        if judgement.findings and not new:
            return Judgement(transcript=transcript)
        return judgement.but(findings=new)

    def _is_alike(self, other: Judgement) -> bool:
        return family_of(other.findings[0].kind) == family_of(self._failure.findings[0].kind)

    def _widening(self) -> Iterator[tuple[list[Request], int]]:
        """Alone, in its batch, in its scenario, and after all that its engine ran; with its index."""
        requests, first = list(self._failure.transcript.requests), self._failure.findings[0]
        worst = max(self._failure.traces, key=lambda t: max(t.errors, default=0), default=None)
        index = first.request if first.request is not None else worst.request if worst else 0
        suspect = requests[index]
        alone = suspect.without("phase", "arrives_at", "aborted_at")
        batch = [n for n, request in enumerate(requests) if request.phase == suspect.phase]
        ran = [tuple(scenario) for scenario in self._history]
        earlier = one_after_another(
            ran[: ran.index(tuple(requests))] if (*requests,) in ran else []
        )
        is_cut = first.kind in ("logprob", "token") and first.position is not None
        candidates = [
            ([capped(alone, (first.position or 0) + 1) if is_cut else alone], 0),
            ([requests[n] for n in batch], batch.index(index)),
            (requests, index),
            (one_after_another([earlier, requests]), len(earlier) + index),
        ]
        most = 0
        for scenario, place in candidates:
            if len(scenario) > most:
                most = len(scenario)
                yield scenario, place

    def _compared(self, hooked: Judgement, index: int, path: Path) -> Triage:
        if crash := hooked.transcript.crash:
            return Triage(evidence=[_UNHOOKABLE.format(crash.cause.partition("\n")[0][:200])])
        sample = next((f.sample for f in hooked.findings if f.request == index), 0)
        request, output = (
            hooked.transcript.requests[index],
            hooked.transcript.samples(index)[sample],
        )
        if not (output.tokens and path.exists()):
            return Triage(evidence=["not located: with hooks, the request got no token"])
        is_raw = not (request.changes_logits or request.temperature)
        reported = list(output.logprobs or ()) if is_raw else []
        query = Query(
            request=Request(request.prompt, **request.given(Trait.WEIGHTS)), tokens=output.tokens
        )
        precision = self._recording.claims.computes_in
        return located(self._recorder.reference.compare(query, precision, path, reported))
