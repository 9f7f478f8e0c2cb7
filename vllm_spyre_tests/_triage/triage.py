"""What follows a failed test: experiments, its location, and the files of `repro/`.

The first failure of each cause is run again by itself where a start takes a second or two. That is
on CPU, unless the engine has variables of its own, or `-s` or `--pdb` was given. `--diagnose` looks
into every failure anywhere, crashes too. It also shrinks it to the fewest requests and the exact
length, and tries it in the run's other modes, or without the switch that its test turned. A failure
over HTTP is run again offline. A run that is judged is never hooked.

There is a script for wrong logprobs, tokens, text, endings and refusals, and for a crash, a hang or
a failed start. There is only a scenario for steps, blocks, metrics, compilations, ranks, unseeded
draws, images, grammars, Ray, several engines, control calls, resources, and what happens only over HTTP.
[Secrets](configuration.md#secrets) are left out of both. Hooked engines run without CUDA graphs.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from vllm_spyre_tests._base.errors import NoReference
from vllm_spyre_tests._base.log import log
from vllm_spyre_tests._features import FEATURES
from vllm_spyre_tests._judge.declaring import area_of
from vllm_spyre_tests._records.findings import CRASHES, DIRECTIONS, NOT_STARTED
from vllm_spyre_tests._records.locations import Triage
from vllm_spyre_tests._records.recordings import Recording
from vllm_spyre_tests._records.verdicts import Judgement, Verdict
from vllm_spyre_tests._report.causes import key_of
from vllm_spyre_tests._report.repro import Repro
from vllm_spyre_tests._session.recorder import EngineRecorder
from vllm_spyre_tests._session.refused_starts import EngineRefused
from vllm_spyre_tests._session.session import Session
from vllm_spyre_tests._triage.experiments import Experiments
from vllm_spyre_tests._triage.repro import repro_of
from vllm_spyre_tests._triage.shrink import Shrinker, company_of, size_of

_QUICK_TRIES, _ALL_TRIES = 3, 20
"""Fresh engines for the search of the shortest prompt."""
_KINDS_NOT_RERUN = (*CRASHES, "distribution", "memory", "work")
_AREAS_NOT_RERUN = ("deployment", "control calls")
"""Such a finding shows by chance, or it already says all that a rerun would."""


@dataclass(frozen=True)
class Triager:
    """One for each process of a run."""

    session: Session
    run_id: str
    """The same in every worker, so that only one of them takes up each cause."""
    diagnose: bool
    hands_over: bool

    def follow_up(
        self,
        recorder: EngineRecorder,
        recording: Recording,
        verdict: Verdict,
        stop: Callable[[], None],
    ) -> tuple[Recording, Repro | None]:
        """For the first failure of each cause, and with `diagnose` for every one.

        Ctrl-C ends the experiments and calls `stop`, so that the failure itself is still told.
        """
        failure, spec = verdict.failure, recorder.spec
        if not (failure and verdict.outcome == "failed" and spec.setup.kind == "decoder"):
            return recording, None
        obstacle = _obstacle(recorder, recording, failure)
        may_experiment = self._experiments_on(recorder, failure)
        # A failure that allows less must not use up its cause's turn.
        is_first = self._is_first(f"{key_of(verdict)} {obstacle} {may_experiment}")
        if not (is_first or self.diagnose):
            return recording, None
        triage, isolation = Triage(), ""
        if may_experiment:
            log.info(f"looking into {recording.id.rpartition('::')[2]} on fresh engines")
            experiments = Experiments(self.session, recorder, recording, failure)
            try:
                with self.session.engines.logs.aside():
                    failure, triage, isolation = self._experiment(experiments, verdict, obstacle)
            except (NoReference, EngineRefused, ValidationError) as error:
                triage = Triage(evidence=[f"the experiments were given up: {error}"])
            except KeyboardInterrupt:
                triage = Triage(evidence=["the experiments were interrupted"])
                stop()
        repro = None
        if is_first and self.hands_over:
            repro = repro_of(recorder, recording, failure)
            triage = triage.but(files=repro.files)
        return recording.but(triage=triage, isolation=isolation), repro

    def _experiments_on(self, recorder: EngineRecorder, failure: Judgement) -> bool:
        """By itself only where a start is cheap, and nobody waits at a breakpoint."""
        spec, kind = recorder.spec, failure.findings[0].kind
        if not spec.starts or kind in NOT_STARTED or not failure.transcript.requests:
            return False
        if failure.findings[0].code in DIRECTIONS:  # one scenario is too little to show it again
            return False
        if spec.server and spec.ranks > spec.setup.tensor_parallel:  # only a server has its ranks
            return False
        shows_offline = not spec.server or kind in ("logprob", "token")
        cheap = spec.forks and not spec.backend.costly_starts and shows_offline
        unwatched = not self.session.engines.starter.debugging
        is_futile = (
            kind in _KINDS_NOT_RERUN or area_of(failure.findings[0].code) in _AREAS_NOT_RERUN
        )
        return self.diagnose or (cheap and unwatched and not is_futile)

    def _experiment(
        self, experiments: Experiments, verdict: Verdict, obstacle: str | None
    ) -> tuple[Judgement, Triage, str]:
        """The smallest failure that was seen, what is known of it, and what company it needs."""
        assert verdict.failure
        if verdict.failure.findings[0].code == "logprob.noise":
            return verdict.failure, Triage() if obstacle else experiments.locate_noise(), ""
        is_of_logprobs = any(finding.kind == "logprob" for finding in verdict.failure.findings)
        if is_of_logprobs and not obstacle and not verdict.failure.transcript.crash:
            shown, triage = experiments.locate()
        else:
            shown = experiments.again()
            triage = Triage(
                evidence=[f"not located: {obstacle}"] if is_of_logprobs and obstacle else []
            )
        if not shown:
            return verdict.failure, triage, "on a fresh engine, offline, it did not go wrong again"
        has_no_area = verdict.diagnosis and verdict.diagnosis.area == "cannot tell"
        if has_no_area and not is_of_logprobs and shown.findings[0].kind == "token":
            shown, triage = _by_its_logprobs(experiments, shown, obstacle)
        if shown.findings[0].kind == "logprob":
            shown, triage = self._at_its_edge(experiments, shown, triage)
        elif self.diagnose:
            shown = _shrunk(experiments, shown)
        requests = shown.transcript.requests
        if self.diagnose:
            triage = _adding(triage, size_of(requests), *experiments.on_other_engines(requests))
        return shown, triage, company_of(requests)

    def _at_its_edge(
        self, experiments: Experiments, shown: Judgement, triage: Triage
    ) -> tuple[Judgement, Triage]:
        location = triage.location
        tries = _ALL_TRIES if self.diagnose else _QUICK_TRIES
        edge = experiments.shortest(shown, location.position if location else None, tries)
        if edge and edge.failure:
            return edge.failure, _adding(triage, str(edge)).but(area="model arithmetic")
        if edge and triage.in_every_layer:
            because = (
                f"it first differs at {location}, and in every other layer's attention too. But "
                f"{edge}, so look at its inputs, the mask and the cache, and then at the decode kernel"
            )
            triage = triage.but(location=None, evidence=[because])
        elif edge:
            triage = _adding(triage, str(edge))
        return _shrunk(experiments, shown) if self.diagnose else shown, triage

    def _is_first(self, cause: str) -> bool:
        """Every worker can see the folder of the reference's service."""
        self.session.services.reference().close()
        name = hashlib.sha256(f"{self.run_id} {cause}".encode()).hexdigest()
        try:
            Path(self.session.services.addresses["reference"], name).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True


def _adding(triage: Triage, *lines: str) -> Triage:
    return triage.but(evidence=(*triage.evidence, *lines))


def _shrunk(experiments: Experiments, shown: Judgement) -> Judgement:
    return Shrinker(experiments.run, experiments.spec).shrink(shown, []) or shown


def _by_its_logprobs(
    experiments: Experiments, shown: Judgement, obstacle: str | None
) -> tuple[Judgement, Triage]:
    """A wrong pick that came with no logprobs may be the sampler's fault, or the model's."""
    plain = experiments.without_settings(shown.transcript.requests)
    because = "with logprobs and without their settings, the same requests are"
    if plain.errors and not plain.findings:
        return shown, Triage(area="sampler", evidence=[f"{because} right"])
    if not plain.findings or plain.findings[0].kind != "logprob":
        return shown, Triage()
    experiments.turn_to(plain)
    located, triage = (None, Triage()) if obstacle else experiments.locate()
    evidence = (f"{because} wrong", *triage.evidence)
    return located or plain, triage.but(area="model arithmetic", evidence=evidence)


def _obstacle(recorder: EngineRecorder, recording: Recording, failure: Judgement) -> str | None:
    """Why its model could not be compared part by part."""
    claims = recording.claims
    for feature in FEATURES:
        if reason := feature.why_not_locatable(recorder.spec, failure.transcript.requests):
            return reason
    if not claims.own_weights or (claims.quantized and not recorder.spec.checkpoint.fp8):
        return "the reference has other weights than the engine"
    return None
