"""A test's whole record: enough to judge it later, on another machine."""

import re
from typing import Literal, Self

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version
from pydantic import Field, field_validator, model_validator

from vllm_spyre_tests._data.base import Record
from vllm_spyre_tests._data.errors import suggest
from vllm_spyre_tests._data.files import RECORDING_FORMAT
from vllm_spyre_tests._data.scenarios import SETTINGS
from vllm_spyre_tests._data.terms import Capability, Dtype, Kind, Mode, Precision, Shapes, Tolerance
from vllm_spyre_tests._data.transcripts import EngineFacts, Transcript

FindingKind = Literal[
    "logprob",
    "token",
    "distribution",
    "constraint",
    "length",
    "finish",
    "text",
    "prompt",
    "output",
    "refusal",
    "usage",
    "vector",
    "compilation",
    "schedule",
    "blocks",
    "growth",
    "metrics",
    "isolation",
    "leak",
    "start",
    "mode",
    "crash",
    "hang",
    "assertion",
    "error",
]
NOT_STARTED: tuple[FindingKind, ...] = ("start", "mode")
"""The findings which say that the engine asked for never ran."""


UNSUPPORTED = "does not support the architecture"
"""Part of the reason of a test that skips for that."""
SITUATIONS = (
    "next_turn_at_edge",
    "abort_with_blocks_to_come",
    "batch_past_the_pool",
    "seed_in_a_scarce_pool",
    "seed_in_chunks",
    "no_adapter_beside_full_slots",
    "prompt_logprobs_with_adapters",
    "min_tokens_with_drafts",
    "top_k_with_drafts",
)
"""What `avoid` can name besides a request's fields."""
LIBRARIES = ("torch", "transformers", "tokenizers", "sentence-transformers", "peft", "numpy")
"""Those that the reference's answers depend on."""


def matches(pattern: str, test: str) -> bool:
    """Only `*` is special, since a test's name has brackets."""
    return bool(re.fullmatch(re.escape(pattern).replace(r"\*", ".*"), test))


class KnownFailure(Record):
    """A fault in a released plugin. An empty list of where it applies means everywhere."""

    id: str
    plugin: str
    versions: str = ""
    reason: str
    tests: tuple[str, ...]
    """Patterns on a test's name and own parameters, such as `test_setting[min_p-*]`."""
    findings: tuple[FindingKind, ...]
    """The kinds of finding that it causes. Any other kind is a new failure."""
    message: str = ""
    """Text that the cause of a crash, a failed start or a refusal must contain."""
    symptom: str = ""
    """Text that a finding of any kind must contain."""
    sometimes: tuple[str, ...] = ()
    """Tests in which it shows only with some models or timings, so a pass is no sign of a fix."""
    settings: tuple[str, ...] = ()
    """The request fields that the plugin gets wrong. If none is given, those that are avoided."""
    in_every_request: bool = False
    """Any request to the model can show it, a probe too, and a new engine would be no better."""
    hardware: tuple[str, ...] = ()
    backends: tuple[str, ...] = ()
    modes: tuple[Mode, ...] = ()
    models: tuple[str, ...] = ()
    dtypes: tuple[Dtype, ...] = ()
    avoid: tuple[str, ...] = ()
    """Request fields that random workloads leave alone, so that they do not find it again."""
    avoid_in_batches: tuple[str, ...] = ()
    """Fields that they give only to a request that runs alone."""

    @field_validator("versions")
    @classmethod
    def _is_a_range(cls, versions: str) -> str:
        SpecifierSet(versions)
        return versions

    @field_validator("settings", "avoid", "avoid_in_batches")
    @classmethod
    def _are_fields(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        others = "logprobs", "ignore_eos", "arrives_at", "aborted_at", "cache_salt", "images"
        optional = (*SETTINGS, *others, "prompt_logprobs", "adapter", *SITUATIONS)
        for name in names:
            if name not in optional:
                raise ValueError(f"unknown field {name!r}. {suggest(name, optional)}")
        return names

    @model_validator(mode="after")
    def _names_its_models(self) -> Self:
        if self.in_every_request and not self.models:
            raise ValueError("in_every_request needs the models that it is about")
        return self

    @property
    def spoils_the_engine(self) -> bool:
        """The next test would need a new one."""
        return bool({"leak", "crash", "hang"} & set(self.findings))

    def is_listed_for(self, version: str) -> bool:
        return SpecifierSet(self.versions).contains(version, prereleases=True)

    def is_carried_to(self, version: str) -> bool:
        """A pin says where it was seen, and not where it ends, as a range does.

        A clone without tags calls itself 0.1.dev1, and is taken to be later too.
        """
        pins = [part.version for part in SpecifierSet(self.versions) if part.operator == "=="]
        try:
            installed = Version(version)
        except InvalidVersion:
            return False
        if not pins or self.is_listed_for(version):
            return False
        untagged = installed.is_devrelease and installed.release < (0, 2)
        return untagged or Version(installed.base_version) >= Version(pins[0].removesuffix(".*"))

    def narrowed_to(self, test: str) -> "KnownFailure | None":
        """With only the patterns that match this test, or None if there are none."""

        def matching(patterns: tuple[str, ...]) -> list[str]:
            return [pattern for pattern in patterns if matches(pattern, test)]

        narrowed = self.but(tests=matching(self.tests), sometimes=matching(self.sometimes))
        return narrowed if narrowed.tests or narrowed.sometimes else None


class Weights(Record):
    """The model that a case is judged against."""

    source: str
    """A Hub id, a folder or a built-in name."""
    revision: str | None = None
    fingerprint: str
    kind: Kind
    architecture: str = ""
    """The `model_type` of its `config.json`."""
    trust_remote_code: bool = False


class Criteria(Record):
    """What an engine is held to."""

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

    @property
    def computes_in(self) -> Precision:
        return self.precision or self.dtype


class Case(Record):
    """One test on one engine: what ran, what it is held to, and how the test ended."""

    format: int = RECORDING_FORMAT
    id: str
    backend: str
    mode: str
    model: str
    variant: str = ""
    """What else sets the engine apart: dtype, tensor parallelism, server."""
    shapes: Shapes
    criteria: Criteria = Field(alias="standard")
    weights: Weights | None = None
    known_failures: tuple[KnownFailure, ...] = ()
    rerun: str = ""
    versions: dict[str, str] = {}
    notices: tuple[str, ...] = ()
    facts: EngineFacts | None = None

    transcripts: tuple[Transcript, ...] = ()
    calibration: Transcript | None = None
    skipped: str | None = None
    inconclusive: str | None = None
    """Why the test could not see what it is there to see."""
    assertion: str | None = None
    """An assertion of the test's own that failed."""
    error: str | None = None
    """Any other exception."""
    isolation: str = ""
    """What reruns on fresh engines showed."""

    @property
    def plugin(self) -> str:
        """The distribution under test, with its version. Empty if it was not installed."""
        others = {"python", "vllm-spyre-tests", "vllm", *LIBRARIES}
        name = min(self.versions.keys() - others, default="vllm")
        return f"{name} {self.versions[name]}" if name in self.versions else ""

    @property
    def carried_failures(self) -> list[KnownFailure]:
        """Those that were listed for another version than the one that ran."""
        return [k for k in self.known_failures if k.is_carried_to(self.versions.get(k.plugin, ""))]
