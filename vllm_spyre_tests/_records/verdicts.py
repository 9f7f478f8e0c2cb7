"""What the judge concluded.

A finding is one thing that a check found wrong, and a transcript is some requests with all that
came back. An error is a measured difference from the reference, which is Hugging Face's model.
"""

from typing import Literal

from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._base.terms import Reading
from vllm_spyre_tests._records.findings import Finding
from vllm_spyre_tests._records.locations import Area, Location, Triage
from vllm_spyre_tests._records.measurements import Sample
from vllm_spyre_tests._records.support import Use
from vllm_spyre_tests._records.transcripts import Transcript

Outcome = Literal["passed", "failed", "skipped", "known_failure"]


class Limits(Record):
    """The limits on an engine's errors. See `Tolerance` for the plain ones. None is no limit."""

    logprob: float | None = None
    mean_logprob: float | None = None
    probability: float | None = None
    greedy_probability: float | None = None
    """The vendor's limit on the probability of the token that a greedy request picks."""
    pooling: float | None = None
    outer_pooling: float | None = None
    """The vendor's limit on a pooled result. For a score above 1 it is relative."""
    slope: float | None = None
    """The limit on the fraction by which all logits are too large."""
    downward_slope: float | None = None
    """The limit on the fraction by which all logits are too small."""
    relative: bool = False
    """If true, the limits are those of a typical token, and each token's own noise widens them.

    Noise is the error that rounding causes.
    """
    by_length: bool = False
    """If true, the limit on a logprob grows along the context, as the rotary angles may drift."""
    noise: float | None = None
    """The engine's measured error on a typical token."""
    noise_ratio: float | None = None
    """The engine's noise, divided by the noise of its number format alone."""
    origin: str = ""
    """Where the limits come from, in words."""

    @property
    def effective_logprob_limit(self) -> float:
        """The limit on a logprob, or else 4 times the limit on a probability, since a probability
        near 0.5 moves a quarter as far as its logit.
        """
        return self.logprob or 4 * (self.probability or 0.0)

    @property
    def on_probability(self) -> bool:
        """True if errors are shown as probabilities, since only that limit was given."""
        return bool(self.probability) and not self.logprob

    @property
    def headline(self) -> float | None:
        """The limit that a test's largest error is shown beside."""
        if self.on_probability:
            return self.probability
        return self.pooling or self.outer_pooling or self.logprob


class CheckOutcome(Record):
    """What one named check saw."""

    name: str
    answer: Literal["holds", "fails", "cannot tell"]
    tokens: int = 0
    """The number of tokens that the check could have failed, or of requests that have no tokens."""
    share: float | None = None
    """The worst value that the check saw, as a share of its limit."""
    reason: str = ""
    """Why the check cannot tell, if there is more to say."""
    ignored: tuple[str, ...] = ()
    """The features that the engine took, and did not act on."""
    unreadable: Reading | None = None
    """What the check could not read, if that is why it cannot tell."""


class Trace(Record):
    """One output's errors, token by token, and both models' texts up to the first wrong token."""

    request: int
    sample: int = 0
    errors: tuple[float, ...] = ()
    engine_text: str = ""
    reference_text: str = ""


class Judgement(Record):
    """What the checks made of one transcript. The earliest finding comes first."""

    transcript: Transcript
    checks: tuple[CheckOutcome, ...] = ()
    findings: tuple[Finding, ...] = ()
    repeats: tuple[Finding, ...] = ()
    """An output's later wrong tokens. They count if a known failure explains its first one."""
    tokens_checked: int = 0
    traces: tuple[Trace, ...] = ()
    worst_of_prompts: float | None = None
    """The largest error in a prompt's logprobs."""

    @property
    def errors(self) -> list[float]:
        """Every measured difference from the reference, whether or not it is over a limit."""
        return [error for trace in self.traces for error in trace.errors]


class Diagnosis(Record):
    """Where the fault is, and what shows that."""

    area: Area
    evidence: tuple[str, ...] = ()


class Verdict(Record):
    """The outcome of one test."""

    id: str
    outcome: Outcome
    backend: str
    mode: str
    model: str
    variant: str = ""
    plugin: str = ""
    """The plugin's distribution and version."""
    tokens_checked: int = 0
    max_error: float | None = None
    mean_error: float | None = None
    limits: Limits = Limits()
    message: str = ""
    reason: str = ""
    """Why the test is inconclusive, or what its known failure is."""
    findings: tuple[str, ...] = ()
    """The kinds of the findings. A kind is a code up to its dot, as in `logprob.mean`."""
    codes: tuple[str, ...] = ()
    known_failure: str | None = None
    fixed: tuple[str, ...] = ()
    """The known failures that this test should have shown, and did not."""
    inconclusive: bool = False
    """True if nothing was seen to be wrong, or to be right. The outcome is then "skipped"."""
    unreadable: tuple[Reading, ...] = ()
    """What could not be read in an inconclusive test, unless the backend or the user accepts that.
    """
    checked: Literal["compared", "inspected", "liveness", "recorded", "nothing"] = "nothing"
    """How far the test was checked. With "inspected" it needed no request, with "liveness" the
    engine only had to answer, and with "recorded" it is yet to be judged.
    """
    checks: tuple[CheckOutcome, ...] = ()
    failure: Judgement | None = None
    """The judgement of the transcript that failed the test."""
    diagnosis: Diagnosis | None = None
    location: Location | None = None
    smallest_fault: float | None = None
    """The least fraction by which a typical layer's attention or MLP must be off to be detected."""
    triage: Triage | None = None
    uses: tuple[Use, ...] = ()
    """What the test showed about each feature, for the support matrix."""
    samples: tuple[Sample, ...] = ()
    """What a round of `qualify` adds to its figures."""
