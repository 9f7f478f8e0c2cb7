"""The fuzzer chooses engines, and runs workloads (random lists of requests) on each of them.

A transcript is a workload with what came back. The judge compares it with Hugging Face's model, and
a finding is one thing that was wrong. A recording is the form in which transcripts are stored.
"""

import random
import time
from collections.abc import Iterator
from typing import Any

from vllm_spyre_tests._base.log import log
from vllm_spyre_tests._base.options import EngineOptions
from vllm_spyre_tests._base.terms import Mode
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._fuzz.workloads import Workloads
from vllm_spyre_tests._judge.verdict import verdict_of
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._plan.variations import with_options
from vllm_spyre_tests._records.findings import NOT_STARTED
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.transcripts import Transcript
from vllm_spyre_tests._records.verdicts import Judgement, Verdict
from vllm_spyre_tests._session.engines import Engines
from vllm_spyre_tests._session.session import Session
from vllm_spyre_tests._triage.shrink import Shrinker, describe_isolation
from vllm_spyre_tests._vllm.base import NoAnswer

_WORKLOADS_PER_ENGINE = 40
"""A forked offline engine restarts after this many workloads, so that few earlier ones can be to
blame for a finding.
"""
_SERVER_WORKLOADS_AT_ONCE, _PROGRESS_SECONDS = 3, 5
_DRAWN_VARIANTS = 3
"""The fuzzer draws this many variants of an engine, beside those that the features add."""


class Search:
    """The fuzzer's work on one engine."""

    def __init__(self, session: Session, spec: EngineSpec, seed: int, steer: bool) -> None:
        """If `steer` is true, the workloads avoid the known failures."""
        self._engines, self._spec = session.engines, spec
        self.recorder = session.recorder(spec, f"fuzz[{spec.id}-seed{seed}]")
        assert self.recorder.judge
        self.judge = self.recorder.judge
        avoided = spec.failures_to_avoid if steer else ()
        self._workloads = Workloads(spec, self.recorder.reference, seed, avoided)
        self._count = self._passed = self._tokens = 0
        self._max_error: float | None = None

    def findings(self, seconds: float) -> Iterator[Recording]:
        """Run workloads for `seconds`, and yield a recording of each that goes wrong.

        Shrinking (cutting a failed workload down) does not count against `seconds`. Nor does the
        first workload, which may include the engine's start.
        """
        spent, last_logged = 0.0, 0.0
        calibration = self.recorder.calibrate()  # This measures the engine's rounding noise.
        if calibration and self.recorder.judgement(calibration).findings:
            yield self.recorder.recording().but(transcripts=[calibration])
            return
        while spent < seconds:
            needs_restart = len(self._engines.history) >= _WORKLOADS_PER_ENGINE
            if needs_restart and self._spec.forks and not self._spec.server:
                self._engines.stop()
            began = time.monotonic()
            transcript = self._run(self._next())
            judgement = self.recorder.judgement(transcript)
            if self._count:
                spent += time.monotonic() - began
            self._count += 1
            if judgement.findings:
                yield self._finding(transcript, judgement)
                if judgement.findings[0].kind in NOT_STARTED:
                    return
                continue
            self._workloads.learn(transcript)  # Later prompts may continue these answers.
            self._passed += 1
            self._tokens += judgement.tokens_checked
            self._max_error = max(self._max_error or 0.0, *judgement.errors, 0.0)
            if spent - last_logged > _PROGRESS_SECONDS:
                last_logged = spent
                done = f"{self._count} workloads, {self._tokens} tokens"
                log.info(f"{self._spec.id}: {done}, {spent:.0f} of {seconds:.0f} s")

    def summary(self) -> tuple[Recording, Verdict]:
        """Return one recording and one verdict for all the workloads that passed."""
        recording = self.recorder.recording()
        verdict = verdict_of(recording, None, FEATURES)
        if self._passed:
            verdict = verdict.but(
                outcome="passed",
                checked="liveness" if recording.claims.liveness_only else "compared",
                message=f"{self._passed} workloads",
                tokens_checked=self._tokens,
                max_error=self._max_error,
                limits=self.judge.limits,
            )
        return recording, verdict

    def _run(self, requests: list[Request]) -> Transcript:
        try:
            return self._engines.run(self._spec, requests)
        except NoAnswer as no_answer:
            if no_answer.transcript and self.recorder.judgement(no_answer.transcript).findings:
                return no_answer.transcript
            raise

    def _next(self) -> list[Request]:
        """Draw requests. A server gets several workloads at once, so that clients must queue."""
        count = _SERVER_WORKLOADS_AT_ONCE if self._spec.server else 1
        requests = [request for _ in range(count) for request in self._workloads.next()]
        if self._spec.server:
            return [request.but(stream=index % 2 == 0) for index, request in enumerate(requests)]
        return requests

    def _finding(self, transcript: Transcript, judgement: Judgement) -> Recording:
        """Return the recording of a failed workload, which is shrunk first if it ran offline."""
        recording = self.recorder.recording()
        unclosed_id = recording.id[:-1]  # without its "]"
        recording = recording.but(id=f"{unclosed_id}-workload{self._count}]")
        if judgement.findings[0].kind in NOT_STARTED:
            return recording.but(transcripts=[transcript])
        if self._spec.server:
            return recording.but(transcripts=[transcript], isolation="over HTTP it is not shrunk")
        log.info(
            f"workload {self._count} went wrong; confirming it on a fresh engine, and shrinking"
        )
        shrinker = Shrinker(self.recorder.rerun, self._spec)
        if smallest := shrinker.shrink(judgement, list(self._engines.history)):
            transcript = smallest.transcript
            return recording.but(
                transcripts=[transcript], isolation=describe_isolation(transcript.requests)
            )
        return recording.but(
            transcripts=[transcript], isolation="on a fresh engine it did not go wrong again"
        )


def engines_to_search(
    engines: Engines, planned: EngineSpec, seed: int
) -> list[tuple[EngineSpec, float]]:
    """Return the engines, each with its share of the time. The configured engine comes first.

    Where a start is cheap, randomly drawn variants of that engine get half of the time.
    """
    if planned.is_external:
        return [(engines.fitted_to_a_running_server(planned), 1.0)]
    if planned.backend.costly_starts or planned.server or planned.setup.mode is Mode.STATIC:
        return [(planned, 1.0)]
    rng = random.Random(f"{seed} {planned.id}")
    tight = [*planned.backend.tight_shapes(planned.setup), None, None, None][:_DRAWN_VARIANTS]
    variants = [_random_options(planned, kind, rng) for kind in tight]
    variants += [
        options for feature in FEATURES for options in feature.engines_to_fuzz(planned, rng)
    ]
    if planned.is_generated:
        variants.append(EngineOptions(distinct=rng.randrange(1, 10**6)))
    drawn = (with_options(planned, options) for options in variants)
    others = [spec for spec in dict.fromkeys(drawn) if not spec.skip_reason]
    return [(planned, 0.5 if others else 1.0), *((spec, 0.5 / len(others)) for spec in others)]


def _random_options(planned: EngineSpec, tight: str | None, rng: random.Random) -> EngineOptions:
    """Draw the options of one variant. `tight` names the limit that is to run out, if any.

    That is "pool" (KV cache blocks) or "volume" (batch times length). "slots" is `max_num_seqs`,
    and "chunk" is `max_num_batched_tokens`. A switch is an environment variable of the plugin.
    """
    block = planned.setup.shapes.block
    shapes: dict[str, Any] = {} if tight else {"slots": rng.choice([2, 3, 8, 16])}
    if planned.setup.chunks_prefill:
        shapes["chunk"] = block * rng.choice([1, 2, 3, 4])
    switch = rng.choice([None, *planned.backend.switches(planned.setup)])
    name = "_".join(f"{key}{size}" for key, size in shapes.items()) or None
    return EngineOptions.model_validate(
        {"name": name, "tight": tight, "switch": switch, "shapes": shapes}
    )
