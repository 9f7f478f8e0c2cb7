"""A test's whole record: enough to judge it later, on another machine."""

from collections.abc import Sequence

from packaging.utils import canonicalize_name
from pydantic import Field

from vllm_spyre_tests._base.files import RECORDING_FORMAT
from vllm_spyre_tests._base.options import Drafter, EngineOptions
from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._base.terms import (
    Capability,
    Dtype,
    Kind,
    Mode,
    Precision,
    Reading,
    Shapes,
    Tolerance,
)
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
    """The vendor's limit on the probability of a greedy token. It holds beside the kit's limits."""
    backend_pooling: float | None = None
    backend_noise: float | None = None
    tolerance: Tolerance = Tolerance()
    job_probability: float | None = None
    """From the environment, in place of the vendor's."""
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
    may_refuse: tuple[str, ...] | None = None
    """If the backend lists its refusals, any other fails."""
    unreadable: tuple[Reading, ...] = ()
    """What the kit need not be able to read."""

    @property
    def computes_in(self) -> Precision:
        return self.precision or self.dtype


class Recording(Record):
    """One test on one engine: what ran, what it is held to, and how the test ended."""

    format: int = RECORDING_FORMAT
    id: str
    backend: str
    hardware: str = ""
    """The section of the configuration that applies. It is stored since format 4."""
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
    failures_of_other_versions: KnownFailures = ()
    """These excuse nothing. A failure that matches one says so."""
    needs: tuple[Capability, ...] = ()
    """The capabilities that the test is about."""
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
    unreadable: Reading | None = None
    """What could not be read, if that is the reason."""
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
    def engine(self) -> str:
        """A name that the tests of one engine share."""
        return f"{self.plugin} {self.backend} {self.mode} {self.model} {self.variant}"

    @property
    def section(self) -> str:
        """The kind of hardware, also for a recording that does not name it."""
        return self.hardware or ("spyre" if self.backend == "sendnn" else "cpu")

    @property
    def over_http(self) -> bool:
        return "server" in self.variant.split("-") if self.server is None else self.server

    @property
    def carried_failures(self) -> list[KnownFailure]:
        """Those that were listed for another version than the one that ran."""
        versions = [(known, self.version_of(known.where.plugin)) for known in self.known_failures]
        return [known for known, ran in versions if ran and not known.where.is_listed_for(ran)]

    def version_of(self, distribution: str) -> str:
        """By its normalised name. Empty if it was not installed."""
        return {str(canonicalize_name(n)): v for n, v in self.versions.items()}.get(
            distribution, ""
        )
