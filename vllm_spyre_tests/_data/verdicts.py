"""What the judge concluded."""

from typing import Literal

from vllm_spyre_tests._data.base import Record
from vllm_spyre_tests._data.cases import FindingKind
from vllm_spyre_tests._data.transcripts import Transcript

Outcome = Literal["passed", "failed", "skipped", "known_failure"]
Area = Literal["model arithmetic", "sampler", "detokeniser", "cannot tell"]


class Limits(Record):
    """The limits in force. One that is None does not apply."""

    logprob: float | None = None
    mean_logprob: float | None = None
    probability: float | None = None
    pooling: float | None = None
    relative: bool = False
    """Each logprob's error is divided by its `coarseness`."""
    origin: str = ""

    @property
    def headline(self) -> float | None:
        """The limit that a case's largest error is shown beside."""
        return self.pooling or self.logprob or self.probability

    @property
    def noise(self) -> float:
        """How far one logit may be off. Near one half, a probability moves a quarter as far."""
        return self.logprob or 4 * (self.probability or 0.0)


class Finding(Record):
    kind: FindingKind
    message: str
    request: int | None = None
    sample: int = 0
    position: int | None = None
    """The index of the generated token."""


class Trace(Record):
    """One output's errors, token by token, and the two texts up to the first wrong token."""

    request: int
    sample: int = 0
    errors: tuple[float, ...] = ()
    engine_text: str = ""
    reference_text: str = ""


class Judgement(Record):
    """The judge's view of one transcript."""

    findings: tuple[Finding, ...] = ()
    tokens_checked: int = 0
    max_error: float | None = None
    mean_error: float | None = None
    traces: tuple[Trace, ...] = ()


class Diagnosis(Record):
    area: Area
    evidence: tuple[str, ...] = ()


class Failure(Record):
    """The first transcript of a case that went wrong."""

    transcript: Transcript
    judgement: Judgement
    diagnosis: Diagnosis


class Verdict(Record):
    id: str
    outcome: Outcome
    backend: str
    mode: str
    model: str
    variant: str = ""
    tokens_checked: int = 0
    max_error: float | None = None
    mean_error: float | None = None
    limits: Limits = Limits()
    message: str = ""
    findings: tuple[FindingKind, ...] = ()
    known_failure: str | None = None
    inconclusive: bool = False
    """Nothing was seen to be wrong, nor to be right. The outcome is then "skipped"."""
    checked: Literal["compared", "liveness", "recorded", "nothing"] = "nothing"
    failure: Failure | None = None
