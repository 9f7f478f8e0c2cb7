"""Experiments rerun a failure on fresh engines to show what it depends on. None is recorded.

A judgement is the result of comparing one run with the reference, which is Hugging Face's model.
Its findings are what was wrong, and findings of one family may come from the same fault. Hooks are
torch's, and `capture` has the index of the request whose hidden states they save, and the file.
A scenario is a list of requests that a test sends together.
"""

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
from vllm_spyre_tests._triage.shrink import with_max_tokens

_EAGER = {"enforce_eager": True}
_UNHOOKABLE = (
    "not located: the model does not run uncompiled and with hooks ({}). Try a backend with no "
    "compiler: if the test passes there, that points at the compiler"
)
_VANISHED = (
    "it goes away when the model runs uncompiled and with hooks, which points at the compiler"
)


@dataclass(frozen=True)
class LengthBoundary:
    """The length at which prompts that are cut from one sequence begin to go wrong."""

    failure: Judgement | None
    """This is the judgement of the shortest wrong prompt, or None if no prompt was wrong."""
    longest_right: int
    """This is the length of the longest prompt that was seen to be right."""

    def __str__(self) -> str:
        if not self.failure:
            return "as one prompt, alone, the same tokens are right"
        length = len(self.failure.transcript.requests[0].prompt)
        shorter = (
            f", and one of its first {self.longest_right} does not" if self.longest_right else ""
        )
        return f"a prompt of {length} token(s) shows it{shorter}"


class Experiments:
    """The experiments on one failure. They use `vllm.LLM`, even for a failure over HTTP."""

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
        """Run requests on a fresh engine. Keep the findings only if they fail the same way."""
        judgement = self._judged(requests, capture)
        is_same_family = judgement.findings and self._is_same_family(judgement)
        return judgement if is_same_family else Judgement(transcript=judgement.transcript)

    def reproduce(self) -> Judgement | None:
        """Reproduce the failure with as few other requests as it needs, or return None."""
        return next((j for r, _ in self._growing_scenarios() if (j := self.run(r)).findings), None)

    def locate(self) -> tuple[Judgement | None, Triage]:
        """Reproduce the failure with hooks, and compare each model part with the reference."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "capture.pt")
            for requests, index in self._growing_scenarios():
                hooked = self.run(requests, (index, path))
                if hooked.findings:
                    return hooked, self._compared(hooked, index, path)
                if hooked.transcript.crash:
                    return self.reproduce(), self._compared(hooked, index, path)
        unhooked = self.reproduce()
        return unhooked, Triage(evidence=[_VANISHED] if unhooked else [])

    def shortest_wrong_prompt(
        self, reproduced: Judgement, guess: int | None, tries: int
    ) -> LengthBoundary | None:
        """Send the tokens that the model had read as one lone prompt, and bisect its length.

        `guess` is a position from which the prompt may be wrong, and `tries` limits the runs.
        """
        first = reproduced.findings[0]
        index = first.request or 0
        request = reproduced.transcript.requests[index]
        answer = reproduced.transcript.samples(index)[first.sample].tokens[: first.position or 0]
        sequence = [*request.prompt, *answer][: first.prompt_position]
        has_other_inputs = request.images or request.encoder_prompt
        if has_other_inputs or first.request is None or self.spec.room(len(sequence)) < 1:
            return None
        # The fields with `Trait.WEIGHTS`, such as a LoRA adapter, change the model itself.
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
        return LengthBoundary(failure, good)

    def without_settings(self, requests: Sequence[Request]) -> Judgement:
        """Run the requests with no sampling settings, and with logprobs to show the arithmetic."""
        logprobs = self.spec.logprobs
        plain = [request.without(*request.settings).but(logprobs=logprobs) for request in requests]
        return self._judged(plain)

    def is_right_from_the_usual_files(self, requests: Sequence[Request]) -> bool:
        """Say whether the requests are right once the model is no longer saved in another way."""
        if not self.spec.options.saved_as:
            return False
        usual = replace(self.spec, options=self.spec.options.but(saved_as=None))
        transcript = self._session.engines.run_on_fresh_engine(usual, requests)
        return not self._recorder.judgement(transcript).findings

    def switch_to_failure(self, failure: Judgement) -> None:
        """Go on with a failure that an experiment has shown, which needs no earlier scenario."""
        self._failure, self._history = failure, []

    def locate_noise(self) -> Triage:
        """Locate excess rounding error in the longest request, since no one request is to blame."""
        requests = self._failure.transcript.requests
        longest = max(requests, key=lambda request: len(request.prompt)).without("phase")
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "capture.pt")
            return self._compared(self._judged([longest], (0, path)), 0, path)

    def on_other_engines(self, requests: Sequence[Request]) -> Iterator[str]:
        """Yield a line on how the requests fare in each of the run's other batching modes.

        If the test changed its planned engine (the `parent`) or ran it with an executor for tensor
        parallelism, try only the plain engine of the same mode.
        """
        failed_spec = self.spec
        others = {
            f"in {spec.setup.mode} mode": spec
            for spec in self._session.specs
            if spec.is_least_parallel and spec.starts and not (spec.server or spec.parent)
            if (spec.backend, spec.model, spec.setup.dtype)
            == (failed_spec.backend, failed_spec.planned.model, failed_spec.setup.dtype)
        }
        if failed_spec.parent or failed_spec.executor:
            plain = others.get(f"in {failed_spec.setup.mode} mode")
            others = {f"without {failed_spec.variant}": plain} if plain else {}
        for name, spec in others.items():
            if spec != failed_spec and all(
                r.max_tokens <= spec.room(len(r.prompt)) for r in requests
            ):
                recorder = self._session.recorder(spec, self._recording.id)
                with contextlib.suppress(EngineStopped, EngineRefused):
                    judgement = recorder.judgement(recorder.run(requests))
                    if not judgement.findings:
                        yield f"{name} it is right"
                    elif self._is_same_family(judgement):
                        yield f"{name} it is wrong too"
                self._session.engines.stop()

    def _judged(
        self, requests: Sequence[Request], capture: tuple[int, Path] | None = None
    ) -> Judgement:
        """Run and judge requests on a fresh engine, and drop the findings of known failures."""
        spec = self.spec
        if capture:  # A CUDA graph would replay the model and call no hook.
            spec = replace(spec, model=spec.model.but(engine_args=spec.model.engine_args | _EAGER))
        transcript = self._session.engines.run_on_fresh_engine(spec, requests, capture)
        judgement = self._recorder.judgement(transcript)
        # A fresh engine has run nothing else, which the conditions of known failures may ask about.
        fresh_recording = self._recording.model_copy(
            update={"transcripts": [transcript], "calibration": None}
        )
        new, _ = KnownFailureMatcher(fresh_recording, self._recorder.judge).split(judgement)
        if judgement.findings and not new:
            return Judgement(transcript=transcript)
        return judgement.but(findings=new)

    def _is_same_family(self, other: Judgement) -> bool:
        return family_of(other.findings[0].kind) == family_of(self._failure.findings[0].kind)

    def _growing_scenarios(self) -> Iterator[tuple[list[Request], int]]:
        """Yield ever larger scenarios around the failing request, each with that request's index.

        The request runs alone, in its batch, in its scenario, and after all that its engine ran.
        """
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
        stops_at_wrong_token = first.kind in ("logprob", "token") and first.position is not None
        candidates = [
            (
                [
                    with_max_tokens(alone, (first.position or 0) + 1)
                    if stops_at_wrong_token
                    else alone
                ],
                0,
            ),
            ([requests[n] for n in batch], batch.index(index)),
            (requests, index),
            (one_after_another([earlier, requests]), len(earlier) + index),
        ]
        largest = 0
        for scenario, suspect_index in candidates:
            if len(scenario) > largest:
                largest = len(scenario)
                yield scenario, suspect_index

    def _compared(self, hooked: Judgement, index: int, path: Path) -> Triage:
        """Compare the hidden states that were captured in `path` with the reference's."""
        if crash := hooked.transcript.crash:
            return Triage(evidence=[_UNHOOKABLE.format(crash.cause.partition("\n")[0][:200])])
        sample = next((f.sample for f in hooked.findings if f.request == index), 0)
        request, output = (
            hooked.transcript.requests[index],
            hooked.transcript.samples(index)[sample],
        )
        if not (output.tokens and path.exists()):
            return Triage(evidence=["not located: with hooks, the request got no token"])
        has_model_logprobs = not (request.changes_logits or request.temperature)
        reported = list(output.logprobs or ()) if has_model_logprobs else []
        query = Query(
            request=Request(request.prompt, **request.given(Trait.WEIGHTS)), tokens=output.tokens
        )
        precision = self._recording.claims.computes_in
        return located(self._recorder.reference.compare(query, precision, path, reported))
