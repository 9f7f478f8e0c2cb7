"""What a configuration file may hold."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, StringConstraints

from vllm_spyre_tests._base.files import CONFIGURATION_FORMAT
from vllm_spyre_tests._base.options import Label, Variables
from vllm_spyre_tests._base.record import Record, Table
from vllm_spyre_tests._base.terms import (
    Capability,
    Dtype,
    Executor,
    Kind,
    Mode,
    Precision,
    Shapes,
    Tolerance,
)
from vllm_spyre_tests._records.known_failures import KnownFailures
from vllm_spyre_tests._records.support import Support

Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Filled = Field(min_length=1)


class ModelSettings(Record):
    """Only the keys that a file gives take part in an override."""

    revision: Name | None = None
    kind: Kind | None = None
    env: Variables = {}
    engine_args: Table = {}
    shapes: Shapes = Shapes()
    registered_shapes: bool = False
    marks: tuple[Annotated[str, StringConstraints(pattern=r"^[A-Za-z]\w*$")], ...] = ()
    tolerance: Tolerance = Tolerance()
    reference: Name | None = None
    trust_remote_code: bool = False
    liveness_only: bool = False
    tests: Literal["all", "basic", "brief", "pressure", "architecture", "startup", "sweep"] = "all"
    bare_starts: bool = False
    dtypes: tuple[Dtype, ...] = ()
    precision: Precision | None = None
    tensor_parallel: Annotated[tuple[PositiveInt, ...], _Filled] = (1,)
    executors: Annotated[tuple[Executor, ...], _Filled] = ("mp", "ray")
    kv_connector: Table = {}
    adapters: tuple[Name, ...] = ()
    requires: tuple[Capability, ...] = ()


class ModelEntry(ModelSettings):
    """A model and its settings."""

    id: Name
    name: Label | None = None


_Entry = Annotated[ModelEntry, BeforeValidator(lambda v: {"id": v} if isinstance(v, str) else v)]


class Hardware(ModelSettings):
    """Its own model settings apply to every model that does not set them."""

    replace: dict[Name, _Entry] = {}
    add: tuple[_Entry, ...] = ()
    drop: tuple[Name, ...] = ()
    override: dict[Name, ModelSettings] = {}


class Timeouts(Record):
    """In seconds. None leaves it to the backend."""

    start: PositiveFloat | None = None
    step: PositiveFloat | None = None
    cards: PositiveFloat = 600


class ConfigFile(Record):
    """A user's file, a backend's, or the kit's defaults."""

    format: int = CONFIGURATION_FORMAT
    models: tuple[_Entry, ...] | None = None
    hardware: dict[str, Hardware] = {}
    backends: tuple[Name, ...] = ()
    modes: tuple[Mode, ...] = ()
    known_failures: KnownFailures = ()
    retired_failures: tuple[Name, ...] = ()
    claims: Support = Support()
    prompts: Name | None = None
    scenarios: Name | None = None
    timeouts: Timeouts = Timeouts()
