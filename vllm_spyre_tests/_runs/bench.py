"""The `engine` fixture: one test's use of an engine, all of it recorded."""

import functools
import math
import platform
from collections.abc import Iterable, Sequence

from vllm_spyre_tests._backends.base import installed_version
from vllm_spyre_tests._data.cases import Case, KnownFailure, Standard
from vllm_spyre_tests._data.scenarios import Request
from vllm_spyre_tests._data.terms import Capability, Mode, Shapes
from vllm_spyre_tests._data.transcripts import EngineFacts, Transcript
from vllm_spyre_tests._engines.base import StartFailed
from vllm_spyre_tests._reference.client import LIBRARIES
from vllm_spyre_tests._runs.lab import Lab
from vllm_spyre_tests._runs.prompts import Prompts
from vllm_spyre_tests._runs.targets import Target
from vllm_spyre_tests._runs.verdicts import Examiner

_PROBE_TOKENS = 3


class EngineStopped(Exception):
    """Ends the test. The transcript with the fault is on record."""


@functools.cache
def versions(plugin: str) -> dict[str, str]:
    names = dict.fromkeys(["vllm-spyre-tests", plugin, "vllm", *LIBRARIES])
    found = {name: version for name in names if (version := installed_version(name))}
    return {"python": platform.python_version(), **found}


def blank_case(lab: Lab, target: Target, case_id: str) -> Case:
    model, backend = target.model, target.backend
    return Case(
        id=case_id,
        backend=backend.name,
        mode=target.mode_name,
        model=model.id,
        variant=target.variant,
        shapes=target.setup.shapes,
        versions=versions(backend.plugin),
        notices=() if target.skip_reason or target.url else tuple(backend._notices()),
        standard=Standard(
            dtype=target.setup.dtype,
            capabilities=tuple(sorted(target.capabilities)),
            backend_probability=backend._probability_limit(target.quantized),
            tolerance=model.tolerance,
            job_probability=lab.settings.job_limits[target.quantized],
            min_p_last=backend._min_p_last,
            own_weights=model.reference is None,
            liveness_only=model.liveness_only,
        ),
    )


class Bench:
    def __init__(self, lab: Lab, target: Target, case_id: str) -> None:
        self._lab, self._target = lab, target
        lab.prepare(target)
        self._reference = lab.reference(target)
        self._blank = blank_case(lab, target, case_id).but(weights=self._reference.weights)
        self._examiner = (
            None if lab.record_only else Examiner(self._blank.standard, self._reference)
        )
        self._transcripts: list[Transcript] = []
        lab.last_look = self._probe

    @property
    def shapes(self) -> Shapes:
        return self._target.setup.shapes

    @property
    def slots(self) -> int:
        """The most requests that run at once."""
        if self._target.setup.mode is Mode.STATIC:
            return max(batch for _, _, batch in self.shapes.warmup)
        return self.shapes.slots

    def has(self, capability: Capability) -> bool:
        return capability in self._target.capabilities

    def room(self, prompt_length: int) -> int:
        """The most tokens that can follow a prompt of this length."""
        return self._target.backend.room(self._target.setup, prompt_length)

    def longest_prompt(self, max_tokens: int = 1) -> int:
        """The longest prompt that leaves room for `max_tokens`."""
        limit = max(self.shapes.context, *(length for length, _, _ in self.shapes.warmup))
        return next((n for n in range(limit, 0, -1) if self.room(n) >= max_tokens), 0)

    def run(self, requests: Iterable[Request]) -> Transcript:
        """Run a scenario. It is judged when the test ends, whether or not the test asks."""
        if not (requests := tuple(requests)):
            raise ValueError("a scenario needs at least one request")
        return self._keep(self._lab.run(self._target, requests))

    @property
    def _rounds(self) -> bool:
        """Rounding is coarse enough that a near-tie may fall differently in another batch."""
        return self._target.setup.dtype != "float32"

    def _baseline(self, requests: Sequence[Request]) -> Transcript:
        """Run requests only to learn what they give. Each engine configuration does it once."""
        key = (self._target, *(request.model_dump_json() for request in requests))
        if not (transcript := self._lab.baselines.get(key)):
            transcript = self._lab.run(self._target, requests).but(role="baseline")
        self._keep(transcript)
        self._lab.baselines[key] = transcript
        return transcript

    def _probe(self) -> None:
        """Fill every slot with a plain request."""
        due = self._transcripts and self._transcripts[-1].role != "probe"
        if due and self._target.setup.kind == "decoder":
            transcript = self._lab.run(self._target, self._probe_requests())
            self._transcripts.append(transcript.but(role="probe"))

    def _probe_requests(self) -> list[Request]:
        """A leaked setting shows best on the prompt that it was chosen for, so those go first."""
        used = [r for t in self._transcripts if t.role == "scenario" for r in t.requests]
        fit = [r.prompt for r in used if r.changes_logits and len(r.prompt) < self.shapes.block]
        fixed = self._prompts("probe")
        prompts = [*dict.fromkeys(fit), *(fixed.of_length(9) for _ in range(self.slots))]
        return [
            Request(p, max_tokens=min(_PROBE_TOKENS, self.room(len(p))))
            for p in prompts[: self.slots]
        ]

    def _start(self) -> EngineFacts:
        try:
            return self._lab.start(self._target).facts
        except StartFailed:
            self._keep(self._lab.run(self._target, self._probe_requests()))
            raise

    def _room_for_own(self, prompt_length: int) -> int:
        """A running server tells its context and no more, so a prompt counts in whole blocks."""
        if self._target.url and (context := self._start().context):
            return context - math.ceil(prompt_length / self.shapes.block) * self.shapes.block
        return self.room(prompt_length)

    def _known_failures(self) -> list[KnownFailure]:
        """None for a running server, whose plugin need not be the one installed here."""
        target = self._target
        known = self._lab.settings.known_failures(
            target.backend, target.setup.mode, target.model.id
        )
        return [] if target.url else known

    def _prompts(self, seed: str) -> Prompts:
        return Prompts(self._reference, seed)

    def _case(self) -> Case:
        facts = self._lab.facts if self._transcripts else None
        return self._blank.but(transcripts=tuple(self._transcripts), facts=facts)

    def _keep(self, transcript: Transcript) -> Transcript:
        self._transcripts.append(transcript)
        if transcript.fault:
            raise EngineStopped(transcript.fault.cause)
        return transcript
