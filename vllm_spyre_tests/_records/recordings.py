"""A recording is all that one test ran and saw. It can be judged later, on another machine."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from packaging.utils import canonicalize_name
from pydantic import Field, model_validator

from vllm_spyre_tests._base.files import RECORDING_FORMAT
from vllm_spyre_tests._base.options import Drafter, EngineOptions
from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._base.terms import (
    Capability,
    Counted,
    Dtype,
    Figure,
    Kind,
    Mode,
    Precision,
    Reading,
    Shapes,
    Tolerance,
)
from vllm_spyre_tests._records import migrations
from vllm_spyre_tests._records.findings import Inspection
from vllm_spyre_tests._records.known_failures import KnownFailure, KnownFailures
from vllm_spyre_tests._records.locations import Triage
from vllm_spyre_tests._records.measurements import Measurement
from vllm_spyre_tests._records.requests import Request
from vllm_spyre_tests._records.scenarios import Scenario
from vllm_spyre_tests._records.support import State, Support
from vllm_spyre_tests._records.transcripts import EngineFacts, Transcript

PLUGIN_MODE = "plugin"
"""A test that reads the plugin's source has this in place of a mode."""
SkipCause = Literal["unsupported architecture", "unusable model"]
"""The backend does not run the model's architecture, or the kit could not generate the model."""
LIBRARIES = ("torch", "transformers", "tokenizers", "sentence-transformers", "peft", "numpy")
"""The answers of the reference, Hugging Face's model, depend on these libraries."""


class Weights(Record):
    """The model that a recording is judged against."""

    source: str
    """A Hub id, a folder or a built-in name."""
    revision: str | None = None
    fingerprint: str
    kind: Kind
    architecture: str = ""
    """The `model_type` in the model's `config.json`."""
    trust_remote_code: bool = False


class Claims(Record):
    """What the backend and the user claim about an engine. The judge holds the engine to this."""

    dtype: Dtype
    """The dtype that the backend says it computes in."""
    precision: Precision | None = None
    """The format that the engine really rounds to, if that is not `dtype`."""
    precision_by_user: bool = False
    capabilities: tuple[Capability, ...] = ()
    backend_probability: float | None = None
    """The vendor's limit on the probability of a greedy token. It holds beside the kit's limits."""
    backend_pooling: float | None = None
    """The vendor's limit on the error of an embedding or a score."""
    backend_noise: float | None = None
    """How many times noisier than its number format the vendor allows the engine to be."""
    tolerance: Tolerance = Tolerance()
    job_probability: float | None = None
    """The user's limit from an environment variable, which replaces `backend_probability`."""
    min_p_last: bool = False
    """If true, min-p cuts after top-k and top-p, as in vLLM's V0 engine."""
    own_weights: bool = True
    """False if the engine is compared with another checkpoint than the one that it runs."""
    quantized: bool = False
    liveness_only: bool = False
    """If true, the engine only has to answer, and nothing is compared with Hugging Face."""
    drafter: Drafter | None = None
    """The engine's drafter, if it is one of the kit's own, which the reference can build too."""
    checks: dict[str, str] = {}
    """The checks that apply beside the kit's own, each with the package that it is from."""
    own_metrics: dict[str, Counted] = {}
    own_figures: dict[str, Figure] = {}
    support: Support = Support()
    may_refuse: tuple[str, ...] | None = None
    """The features that the engine may refuse. Any other refusal fails, and None allows all."""
    unreadable: tuple[Reading, ...] = ()
    """The kit is excused from reading these things in the engine, such as its scheduler."""

    @property
    def computes_in(self) -> Precision:
        return self.precision or self.dtype


class Subject(Record):
    """What a test ran on."""

    format: int = RECORDING_FORMAT
    id: str
    backend: str
    hardware: str = ""
    """The configuration's `[hardware.NAME]` of this name applies. It is stored since format 4."""
    mode: str
    model: str
    planned_model: str = ""
    """This is the name to give to `--model`, if that is not `model`."""
    architecture: str = ""
    """This is the `model_type`, if planning read it. `weights` has it once the model is fetched."""
    weights: Weights | None = None
    variant: str = ""
    """This is the end of the engine's id, with its dtype, its tensor parallelism and the like."""
    server: bool | None = None
    """Before format 3 this is None, and only `variant` tells."""
    shapes: Shapes
    options: EngineOptions = EngineOptions()
    """The test asked this of its engine. Before format 3 only `shapes` tells."""
    started_with: tuple[str, ...] = ()
    """The engine was asked to have these features, which are rows of the support matrix."""
    switches: dict[str, bool] = {}
    """This says of each of the plugin's switches, such as its variables, whether the kit set it."""
    combination: dict[str, str] = {}
    """If the test is one of the covering array's, its engine had these values."""
    facts: EngineFacts | None = None
    versions: dict[str, str] = {}
    unmet_requirement: str = ""
    """If the plugin's requirements exclude the vLLM that ran, this says so."""
    distribution: str = ""
    """The package under test. Before format 3 it is the one in `versions` that is not the kit's."""


class Expectations(Record):
    """What a test is held to."""

    claims: Claims = Field(alias="standard")
    """A stored recording has these under the key `standard`."""
    needs: tuple[Capability, ...] = ()
    """The test is about these capabilities."""
    known_failures: KnownFailures = ()
    failures_of_other_versions: KnownFailures = ()
    """These excuse nothing. If a failure matches one of them, its message says so."""
    declined: dict[str, State] = {}
    """vLLM's platform class refused or ignored these features before any engine started."""


class HowItEnded(Record):
    """How the test's own code ended. If it ran to its end, no field is set."""

    skipped: str | None = None
    skip_cause: SkipCause | None = None
    refused: str | None = None
    """The engine would not start with this feature, and that is why the test skipped."""
    inconclusive: str | None = None
    """This says why the situation that the test is about did not arise, or could not be seen."""
    unreadable: Reading | None = None
    """The kit could not read this, such as the scheduler, and that is why the test is inconclusive.
    """
    assertion: str | None = None
    """This assertion of the test's own failed."""
    error: str | None = None
    """The test raised this exception."""

    @property
    def has_raised(self) -> bool:
        return bool(self.assertion or self.error)


class Recording(HowItEnded, Expectations, Subject):
    """One test on one engine. Its three base classes say what ran, against what, and how it ended."""

    transcripts: tuple[Transcript, ...] = ()
    """Each transcript is one list of requests that the test ran, with all that came back."""
    calibration: Transcript | None = None
    """The run of requests that measured the engine's noise."""
    inspections: tuple[Inspection, ...] = ()
    """What the kit found with no request, as by reading the plugin's source or the log."""
    notices: tuple[str, ...] = ()
    rerun: str = ""
    """This command runs the test again."""
    failed_with: str = ""
    """This is the kind of the first finding, as the run itself judged it."""
    isolation: str = ""
    """This says which other requests a failure needed when it was run again on fresh engines."""
    triage: Triage | None = None
    measurement: Measurement | None = None
    """This is set if the test is a round of the command `qualify`."""

    @model_validator(mode="before")
    @classmethod
    def _from_an_earlier_format(cls, given: Any) -> Any:
        return migrations.with_skip_cause(given) if isinstance(given, dict) else given

    def with_ending(self, ending: HowItEnded) -> Self:
        return self.but(**ending.compact())

    def scenario(self, requests: Sequence[Request]) -> Scenario:
        """Return a scenario file's content that runs these requests on this recording's engine."""
        # A bare engine is given no sizes or dtype, and chooses its own.
        shapes = {} if self.options.bare else self.shapes.model_dump(mode="json", exclude_none=True)
        scenario = Scenario(
            requests=tuple(requests),
            model=self.planned_model or self.model,
            fails_with=self.failed_with,
        )
        if self.mode not in tuple(Mode):  # a server that someone else started has no known mode
            return scenario
        return scenario.but(
            backend=self.backend,
            mode=self.mode,
            dtype=None if self.options.bare else self.claims.dtype,
            engine=self.options.but(shapes=shapes),
            tensor_parallel=self.facts.tensor_parallel if self.facts else 1,
            server=self.over_http,
        )

    @property
    def kind(self) -> Kind:
        """The kind of the model. A test that did not get as far as its model counts as a decoder's."""
        return self.weights.kind if self.weights else "decoder"

    @property
    def all_transcripts(self) -> list[Transcript]:
        """The calibration, if there is one, and then the test's own transcripts."""
        return [*filter(None, [self.calibration]), *self.transcripts]

    @property
    def plugin(self) -> str:
        """The distribution under test, with its version. It is empty if that was not installed."""
        others = {"python", "vllm-spyre-tests", "vllm", *LIBRARIES}
        name = self.distribution or min(self.versions.keys() - others, default="vllm")
        return f"{name} {self.versions[name]}" if name in self.versions else ""

    @property
    def engine(self) -> str:
        """A name that the tests of one engine share."""
        return f"{self.plugin} {self.backend} {self.mode} {self.model} {self.variant}"

    @property
    def section(self) -> str:
        """The hardware's section of the configuration, inferred if the recording lacks it."""
        return self.hardware or ("spyre" if self.backend == "sendnn" else "cpu")

    @property
    def over_http(self) -> bool:
        return "server" in self.variant.split("-") if self.server is None else self.server

    @property
    def carried_failures(self) -> list[KnownFailure]:
        """The known failures that applied although they list another version than the one run."""
        versions = [(known, self.version_of(known.where.plugin)) for known in self.known_failures]
        return [known for known, ran in versions if ran and not known.where.is_listed_for(ran)]

    def version_of(self, distribution: str) -> str:
        """Return the version of a distribution by its normalised name, or "" if it was absent."""
        return {str(canonicalize_name(n)): v for n, v in self.versions.items()}.get(
            distribution, ""
        )
