"""A test's whole record: enough to judge it later, on another machine."""

from collections.abc import Sequence

from packaging.utils import canonicalize_name
from pydantic import Field

from vllm_spyre_tests._base.files import RECORDING_FORMAT
from vllm_spyre_tests._base.options import Drafter, EngineOptions
from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._base.terms import Capability, Dtype, Kind, Mode, Precision, Shapes, Tolerance
from vllm_spyre_tests._records.findings import Inspection
from vllm_spyre_tests._records.known_failures import KnownFailure, KnownFailures
from vllm_spyre_tests._records.locations import Triage
from vllm_spyre_tests._records.scenarios import Request, Scenario
from vllm_spyre_tests._records.support import State, Support
from vllm_spyre_tests._records.transcripts import EngineFacts, Transcript

UNSUPPORTED = "does not support the architecture"
"""Part of the reason of a test that skips for that."""
UNUSABLE = "the kit could not make this model"
"""The same."""
LIBRARIES = ("torch", "transformers", "tokenizers", "sentence-transformers", "peft", "numpy")
"""Those that the reference's answers depend on."""


class Weights(Record):
    """The model that a recording is judged against."""

    source: str
    """A Hub id, a folder or a built-in name."""
    revision: str | None = None
    fingerprint: str
    kind: Kind
    architecture: str = ""
    """The `model_type` of its `config.json`."""
    trust_remote_code: bool = False


class Claims(Record):
    """What the backend and the user claim of an engine, and so what it is held to."""

    dtype: Dtype
    """What the backend declares that it computes in."""
    precision: Precision | None = None
    """The format that it really rounds to, if that is another."""
    precision_by_user: bool = False
    capabilities: tuple[Capability, ...] = ()
    backend_probability: float | None = None
    """The vendor's limit on a token's probability, which is the outer bound."""
    backend_pooling: float | None = None
    tolerance: Tolerance = Tolerance()
    job_probability: float | None = None
    """From the environment. It never loosens float32 on the model's own weights."""
    min_p_last: bool = False
    """Min-p cuts after top-k and top-p, as in vLLM's V0 engine."""
    own_weights: bool = True
    quantized: bool = False
    liveness_only: bool = False
    drafter: Drafter | None = None
    """One of the kit's own, which the reference has too."""
    checks: dict[str, str] = {}
    """Those that apply beside the kit's own, each with the package that it is from."""
    support: Support = Support()

    @property
    def computes_in(self) -> Precision:
        return self.precision or self.dtype


class Recording(Record):
    """One test on one engine: what ran, what it is held to, and how the test ended."""

    format: int = RECORDING_FORMAT
    id: str
    backend: str
    mode: str
    model: str
    architecture: str = ""
    """As planned. `weights` has it for a test that got as far as its model."""
    variant: str = ""
    """What else sets the engine apart: dtype, tensor parallelism, server."""
    shapes: Shapes
    claims: Claims = Field(alias="standard")
    weights: Weights | None = None
    known_failures: KnownFailures = ()
    rerun: str = ""
    versions: dict[str, str] = {}
    distribution: str = ""
    """The one under test. Before format 3 it is the one in `versions` that is not the kit's."""
    notices: tuple[str, ...] = ()
    facts: EngineFacts | None = None
    started_with: tuple[str, ...] = ()
    """What the engine was asked to have, by the rows of the support matrix."""
    server: bool | None = None
    """Before format 3, only `variant` tells."""
    options: EngineOptions = EngineOptions()
    """What the test asked of its engine. Before format 3 only `shapes` tells."""
    planned_model: str = ""
    """Its name for `--model`, if that is not `model`."""
    declined: dict[str, State] = {}
    """What the platform's checks did with the features that no engine has."""
    switches: dict[str, bool] = {}
    """Each of the plugin's own variables, and whether the kit set it for this engine."""

    inspections: tuple[Inspection, ...] = ()
    transcripts: tuple[Transcript, ...] = ()
    calibration: Transcript | None = None
    skipped: str | None = None
    refused: str | None = None
    """The feature with which the engine would not start, if that is why the test skipped."""
    inconclusive: str | None = None
    """Why the test could not see what it is there to see."""
    assertion: str | None = None
    """An assertion of the test's own that failed."""
    error: str | None = None
    """Any other exception."""
    isolation: str = ""
    """What reruns on fresh engines showed."""
    triage: Triage | None = None
    failed_with: str = ""
    """The kind of its first finding, as the run itself judged it."""

    def scenario(self, requests: Sequence[Request]) -> Scenario:
        """These requests, on the engine that it ran on."""
        shapes = {} if self.options.bare else self.shapes.model_dump(mode="json", exclude_none=True)
        scenario = Scenario(
            requests=tuple(requests),
            model=self.planned_model or self.model,
            fails_with=self.failed_with,
        )
        if self.mode not in tuple(Mode):  # a running server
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
    def plugin(self) -> str:
        """The distribution under test, with its version. Empty if it was not installed."""
        others = {"python", "vllm-spyre-tests", "vllm", *LIBRARIES}
        name = self.distribution or min(self.versions.keys() - others, default="vllm")
        return f"{name} {self.versions[name]}" if name in self.versions else ""

    @property
    def over_http(self) -> bool:
        return "server" in self.variant.split("-") if self.server is None else self.server

    @property
    def carried_failures(self) -> list[KnownFailure]:
        """Those that were listed for another version than the one that ran."""
        return [
            k for k in self.known_failures if k.where.is_carried_to(self.version_of(k.where.plugin))
        ]

    def version_of(self, distribution: str) -> str:
        """By its normalised name. Empty if it was not installed."""
        return {str(canonicalize_name(n)): v for n, v in self.versions.items()}.get(
            distribution, ""
        )
