"""After a test fails, the kit runs it again, locates the fault, and writes the files of `repro/`.

Failures that look alike share a cause. By default the kit reruns only the first failure of each
cause, and only where an engine starts in a second or two. That is on CPU, unless the engine has
environment variables of its own, or `-s` or `--pdb` was given. A failure over HTTP is run again
offline.

To locate a fault, a rerun hooks the model's modules, without CUDA graphs, and compares each with
the reference, which is Hugging Face's model. The run that decides a test never has hooks.

`--diagnose` looks into every failure on any hardware, crashes too. It also shrinks a decoder's
failure to the fewest requests and the shortest prompt. Then it tries the run's other batching modes,
or leaves out the switch (an environment variable of the plugin) that the test had set.

`repro/` gets a plain vLLM script, which makes the calls that the kit's offline engine made. There
is one for wrong logprobs, tokens, text, endings, prompts, embeddings, scores and refusals, and for
a crash, a hang or a failed start. It works for decoders with or without images, for embedding and
scoring models, and for encoder-decoders. Its images and generated models lie in a folder beside it.
For a decoder, `repro/` also gets a scenario file, which holds the requests for the kit to replay.

There is no script for an error that shows only in the mean of many tokens, nor for scheduler steps,
KV blocks, metrics, compilations, ranks, unseeded draws, grammars, beam search, truncation, Ray,
several engines, control calls such as sleep, memory and processor time, or what happens only over
HTTP. [Secrets](configuration.md#secrets) are left out of both files.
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
from vllm_spyre_tests._judge.overflow import describe_likely_overflow, up_to_the_first_nan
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
from vllm_spyre_tests._triage.shrink import Shrinker, describe_isolation, describe_size

_DEFAULT_TRIES, _DIAGNOSE_TRIES = 3, 20
"""The search for the shortest wrong prompt may start this many fresh engines."""
_KINDS_NOT_RERUN = (*CRASHES, "distribution", "memory", "work")
_AREAS_NOT_RERUN = ("deployment", "control calls")
"""A finding of these kinds or areas shows by chance, or already says all that a rerun would.

A finding is one thing that a check found wrong, and its area is the part of the engine to blame.
"distribution" is a statistical test of sampling, and "work" is a step with too much processor time.
"""


@dataclass(frozen=True)
class Triager:
    """This class follows up on failed tests. Each process of a run has one."""

    session: Session
    run_id: str
    """This id is the same in every worker, so that only one of them takes up each cause."""
    diagnose: bool
    writes_repro_files: bool
    """True if the run has a report folder, which gets the files that reproduce a failure."""

    def follow_up(
        self,
        recorder: EngineRecorder,
        recording: Recording,
        verdict: Verdict,
        stop: Callable[[], None],
    ) -> tuple[Recording, Repro | None]:
        """Investigate the first failure of each cause, or every failure with `diagnose`.

        Return the test's stored record with what was learned, and the files for `repro/`. Ctrl-C
        ends the experiments and calls `stop`, so that the failure itself is still reported.
        """
        failure = verdict.failure
        if not (failure and verdict.outcome == "failed"):
            return recording, None
        obstacle = _why_not_locatable(recorder, recording, failure)
        may_experiment = self._may_experiment(recorder, failure)
        # These two are in the key, so that a failure which allows more experiments still gets them.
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
        if not triage.errors:  # No hooks have looked inside the engine.
            triage = _with_evidence(
                triage, *_overflow_by_the_reference(recorder, recording, failure)
            )
        repro = None
        if is_first and self.writes_repro_files:
            repro = repro_of(recorder, recording, failure)
            triage = triage.but(files=repro.files)
        return recording.but(triage=triage, isolation=isolation), repro

    def _may_experiment(self, recorder: EngineRecorder, failure: Judgement) -> bool:
        """Return whether to rerun this failure.

        Without `diagnose`, a start must be cheap, and nobody may be waiting at a breakpoint.
        """
        spec, kind = recorder.spec, failure.findings[0].kind
        if not spec.starts or kind in NOT_STARTED or not failure.transcript.requests:
            return False
        # A direction is how the logits would move if one part of the model were scaled. Such a
        # finding rests on the errors of many tests, so one rerun is too little to show it again.
        if failure.findings[0].code in DIRECTIONS:
            return False
        # Experiments run offline, so they cannot recreate a server's other kinds of parallelism.
        if spec.server and spec.ranks > spec.setup.tensor_parallel:
            return False
        shows_offline = not spec.server or kind in ("logprob", "token", "vector")
        cheap = spec.forks and not spec.backend.costly_starts and shows_offline
        unwatched = not self.session.engines.starter.debugging
        is_futile = (
            kind in _KINDS_NOT_RERUN or area_of(failure.findings[0].code) in _AREAS_NOT_RERUN
        )
        return self.diagnose or (cheap and unwatched and not is_futile)

    def _experiment(
        self, experiments: Experiments, verdict: Verdict, obstacle: str | None
    ) -> tuple[Judgement, Triage, str]:
        """Return the smallest failure, what is known of it, and which other requests it needs."""
        assert verdict.failure
        if verdict.failure.findings[0].code.endswith(".noise"):  # No one request is to blame.
            return verdict.failure, Triage() if obstacle else experiments.locate_noise(), ""
        has_wrong_logprobs = any(finding.kind == "logprob" for finding in verdict.failure.findings)
        if has_wrong_logprobs and not obstacle and not verdict.failure.transcript.crash:
            reproduced, triage = experiments.locate()
        else:
            reproduced = experiments.reproduce()
            triage = Triage(
                evidence=[f"not located: {obstacle}"] if has_wrong_logprobs and obstacle else []
            )
        if not reproduced:
            return verdict.failure, triage, "on a fresh engine, offline, it did not go wrong again"
        has_no_area = verdict.diagnosis and verdict.diagnosis.area == "cannot tell"
        if has_no_area and not has_wrong_logprobs and reproduced.findings[0].kind == "token":
            reproduced, triage = _triage_wrong_token(experiments, reproduced, obstacle)
        if reproduced.findings[0].kind == "logprob":
            reproduced, triage = self._with_shortest_prompt(experiments, reproduced, triage)
        elif self.diagnose:
            reproduced = _shrunk(experiments, reproduced)
        requests = reproduced.transcript.requests
        if has_wrong_logprobs and experiments.is_right_from_the_usual_files(requests):
            because = "from the model's usual files it is right, so look at how these are loaded"
            triage = _with_evidence(triage, because).but(area="start-up")
        if self.diagnose:
            triage = _with_evidence(
                triage, describe_size(requests), *experiments.on_other_engines(requests)
            )
        return reproduced, triage, describe_isolation(requests)

    def _with_shortest_prompt(
        self, experiments: Experiments, reproduced: Judgement, triage: Triage
    ) -> tuple[Judgement, Triage]:
        """Look for the shortest prompt with wrong logprobs, and add it to the evidence."""
        location = triage.location
        tries = _DIAGNOSE_TRIES if self.diagnose else _DEFAULT_TRIES
        boundary = experiments.shortest_wrong_prompt(
            reproduced, location.position if location else None, tries
        )
        if boundary and boundary.failure:
            return boundary.failure, _with_evidence(triage, str(boundary)).but(
                area="model arithmetic"
            )
        if boundary and triage.in_every_layer:
            because = (
                f"it first differs at {location}, and in every other layer's attention too. But "
                f"{boundary}, so look at its inputs, the mask and the cache, "
                "and then at the decode kernel"
            )
            triage = triage.but(location=None, evidence=[because])
        elif boundary:
            triage = _with_evidence(triage, str(boundary))
        return _shrunk(experiments, reproduced) if self.diagnose else reproduced, triage

    def _is_first(self, cause: str) -> bool:
        """Return True only for the first call with this cause, among all workers of the run.

        The marker file is in the folder of the reference's service, which every worker can see.
        """
        self.session.services.reference().close()  # This starts the service if it is not running.
        name = hashlib.sha256(f"{self.run_id} {cause}".encode()).hexdigest()
        try:
            Path(self.session.services.addresses["reference"], name).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True


def _with_evidence(triage: Triage, *lines: str) -> Triage:
    return triage.but(evidence=(*triage.evidence, *lines))


def _shrunk(experiments: Experiments, reproduced: Judgement) -> Judgement:
    """Return the smallest failure. Only a decoder's requests are shrunk."""
    if experiments.spec.setup.kind != "decoder":
        return reproduced
    return Shrinker(experiments.run, experiments.spec).shrink(reproduced, []) or reproduced


def _overflow_by_the_reference(
    recorder: EngineRecorder, recording: Recording, failure: Judgement
) -> list[str]:
    """Return a line if a result in float16 is NaN or infinite, and the reference shows why."""
    first, claims = failure.findings[0], recording.claims
    if claims.computes_in != "float16" or not claims.own_weights or first.request is None:
        return []
    if not first.code.endswith(".invalid"):
        return []
    output = failure.transcript.samples(first.request)[first.sample]
    if not (query := up_to_the_first_nan(failure.transcript.requests[first.request], output)):
        return []
    try:
        overflow = recorder.reference.overflow(query)
    except NoReference:
        return []
    return [describe_likely_overflow(overflow)] if overflow else []


def _triage_wrong_token(
    experiments: Experiments, reproduced: Judgement, obstacle: str | None
) -> tuple[Judgement, Triage]:
    """Rerun a wrong token with logprobs, to tell the sampler's fault from the model's."""
    plain = experiments.without_settings(reproduced.transcript.requests)
    because = "with logprobs and without their settings, the same requests are"
    # `errors` are the measured logprob differences, so any at all mean that logprobs were compared.
    if plain.errors and not plain.findings:
        return reproduced, Triage(area="sampler", evidence=[f"{because} right"])
    if not plain.findings or plain.findings[0].kind != "logprob":
        return reproduced, Triage()
    experiments.switch_to_failure(plain)
    located, triage = (None, Triage()) if obstacle else experiments.locate()
    evidence = (f"{because} wrong", *triage.evidence)
    return located or plain, triage.but(area="model arithmetic", evidence=evidence)


def _why_not_locatable(
    recorder: EngineRecorder, recording: Recording, failure: Judgement
) -> str | None:
    """Return why the model cannot be compared with the reference part by part, or None."""
    claims = recording.claims
    if recorder.spec.setup.kind != "decoder":
        return "the kit can follow a request only through a decoder"
    for feature in FEATURES:
        if reason := feature.why_not_locatable(recorder.spec, failure.transcript.requests):
            return reason
    # `own_weights` is false if the configuration names another model as the reference.
    if not claims.own_weights or (claims.quantized and not recorder.spec.checkpoint.rounds_to):
        return "the reference has other weights than the engine"
    return None
