"""One test's use of an engine, all of it kept for the verdict."""

import functools
import platform
from collections.abc import Sequence

from vllm_spyre_tests._backends.base import installed_version
from vllm_spyre_tests._data.cases import Case, Criteria, KnownFailure
from vllm_spyre_tests._data.scenarios import Request
from vllm_spyre_tests._data.transcripts import EngineFacts, Transcript
from vllm_spyre_tests._engines.base import StartFailed
from vllm_spyre_tests._reference.client import LIBRARIES
from vllm_spyre_tests._runs.host import EngineHost
from vllm_spyre_tests._runs.prompts import Prompts
from vllm_spyre_tests._runs.targets import Target
from vllm_spyre_tests._runs.verdicts import Judge

_PROBE_TOKENS = 3


class EngineStopped(Exception):
    """Ends the test. The transcript with the breakdown is on record."""


@functools.cache
def versions(plugin: str) -> dict[str, str]:
    names = dict.fromkeys(["vllm-spyre-tests", plugin, "vllm", *LIBRARIES])
    found = {name: version for name in names if (version := installed_version(name))}
    return {"python": platform.python_version(), **found}


def blank_case(host: EngineHost, target: Target, case_id: str) -> Case:
    model, backend = target.model, target.backend
    return Case(
        id=case_id,
        backend=backend.name,
        mode=target.mode_name,
        model=model.id,
        variant=target.variant,
        shapes=target.setup.shapes,
        versions=versions(backend.plugin),
        notices=() if target.skip_reason or target.url else tuple(backend.notices()),
        criteria=Criteria(
            dtype=target.setup.dtype,
            capabilities=tuple(sorted(target.capabilities)),
            backend_probability=outer.probability
            if (outer := backend.tolerance(target.setup, target.quantized))
            else None,
            tolerance=model.tolerance,
            job_probability=host.settings.job_limits[target.quantized],
            min_p_last=backend.min_p_last,
            own_weights=model.reference is None,
            liveness_only=model.liveness_only,
        ),
    )


class Recording:
    """Runs a test's scenarios, and keeps their transcripts."""

    def __init__(self, host: EngineHost, target: Target, case_id: str) -> None:
        self._host, self.target = host, target
        host.prepare(target)
        self.reference = host.reference(target)
        self._blank = blank_case(host, target, case_id).but(weights=self.reference.weights)
        self.judge = None if host.record_only else Judge(self._blank.criteria, self.reference)
        self.transcripts: list[Transcript] = []
        host.before_giving_way = self.probe

    def run(self, requests: Sequence[Request]) -> Transcript:
        return self._keep(self._host.run(self.target, requests))

    def baseline(self, requests: Sequence[Request]) -> Transcript:
        key = (self.target, *(request.model_dump_json() for request in requests))
        if not (transcript := self._host.baselines.get(key)):
            transcript = self._host.run(self.target, requests).but(role="baseline")
        self._keep(transcript)
        self._host.baselines[key] = transcript
        return transcript

    def probe(self) -> None:
        """Fill every slot with a plain request."""
        due = self.transcripts and self.transcripts[-1].role != "probe"
        if due and self.target.setup.kind == "decoder":
            transcript = self._host.run(self.target, self._probe_requests())
            self.transcripts.append(transcript.but(role="probe"))

    def start(self) -> EngineFacts:
        try:
            return self._host.start(self.target).facts
        except StartFailed:
            self._keep(self._host.run(self.target, self._probe_requests()))
            raise

    def known_failures(self) -> list[KnownFailure]:
        """None for a running server, whose plugin need not be the one installed here."""
        target = self.target
        if target.url:
            return []
        return self._host.settings.known_failures(
            target.backend, target.setup.mode, target.model.id
        )

    def case(self) -> Case:
        facts = self._host.facts if self.transcripts else None
        return self._blank.but(transcripts=tuple(self.transcripts), facts=facts)

    def _probe_requests(self) -> list[Request]:
        """A leaked setting shows best on the prompt that it was chosen for, so those go first."""
        target = self.target
        used = [r for t in self.transcripts if t.role == "scenario" for r in t.requests]
        block = target.setup.shapes.block
        fit = [r.prompt for r in used if r.changes_logits and len(r.prompt) < block]
        fixed = Prompts(self.reference, "probe")
        prompts = [*dict.fromkeys(fit), *(fixed.of_length(9) for _ in range(target.slots))]
        return [
            Request(p, max_tokens=min(_PROBE_TOKENS, target.room(len(p))))
            for p in prompts[: target.slots]
        ]

    def _keep(self, transcript: Transcript) -> Transcript:
        self.transcripts.append(transcript)
        if transcript.breakdown:
            raise EngineStopped(transcript.breakdown.cause)
        return transcript
