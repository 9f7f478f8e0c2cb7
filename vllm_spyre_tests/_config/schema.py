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
    Reading,
    Shapes,
    Tolerance,
)
from vllm_spyre_tests._records.known_failures import KnownFailures
from vllm_spyre_tests._records.support import Support

Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Filled = Field(min_length=1)
_RELATIVE_TO_THE_FILE = object()
_Folders = Annotated[tuple[Name, ...], _RELATIVE_TO_THE_FILE]


class ModelSettings(Record):
    """Only the keys that a file gives take part in an override."""

    revision: Name | None = None
    """A commit, tag or branch on the Hub."""
    kind: Kind | None = None
    """It is detected from the model's files if it is left out."""
    env: Variables = {}
    """Variables for its engines, each of which is then a new process. Those that keep an engine on
    loopback and silent cannot be changed.
    """
    engine_args: Table = {}
    """More arguments for `vllm.LLM`, which the server gets as flags. Sizes here count as shapes too."""
    shapes: Shapes = Shapes()
    """The defaults are the backend's. A model with a shorter context gets its own, and one whose
    images take hundreds of tokens gets 4,096.
    """
    registered_shapes: bool = False
    """Use the shapes that the installed plugin registers for the model."""
    marks: tuple[Annotated[str, StringConstraints(pattern=r"^[A-Za-z]\w*$")], ...] = ()
    """Markers for all its tests."""
    tolerance: Tolerance = Tolerance()
    """Limits in place of the derived ones, or a higher cap on noise. The report says that they are yours."""
    reference: Name | None = None
    """Another model to judge by, for quantised weights other than FP8. It needs a `tolerance`."""
    trust_remote_code: bool = False
    """Let the model run its own code, which is fetched from another repository if it says so."""
    liveness_only: bool = False
    """Check only that it answers with valid tokens of the right length. The report says that it was
    not compared.
    """
    tests: Literal["all", "basic", "brief", "pressure", "architecture", "startup", "sweep"] = "all"
    """Under "basic" all other tests are slow, and under "brief" all of the suite but what depends
    on the model. "pressure", "startup" and "sweep" give it only the tests with that marker, and
    "architecture" those marked `architecture`, `multimodal` or `recurrent`. These four also leave
    out your prompts, your scenarios, and your tests without the marker.
    """
    bare_starts: bool = False
    """Its starts with no sizes are in the default run."""
    bare_args: Table = {}
    """The arguments that even those starts get, where the model's own sizes would be too large."""
    dtypes: tuple[Dtype, ...] = ()
    """Which of the backend's dtypes to test."""
    precision: Precision | None = None
    """What the engine computes in, where the backend cannot know. The limits follow it, and the
    report says that the user set it. That of a whole hardware does not reach an FP8 model.
    """
    tensor_parallel: Annotated[tuple[PositiveInt, ...], _Filled] = (1,)
    """The smallest size gets every test, and those above 1 get the tests marked `multi`. The
    defaults are [1, 2] on CPU, [1, 2, 4] on GPUs and [1, 2, 4, 8] on Spyre.
    """
    executors: Annotated[tuple[Executor, ...], _Filled] = ("mp", "ray")
    """For sizes above 1. Ray is slow, and is left out where it is not installed."""
    kv_connector: Table = {}
    """vLLM's `kv_transfer_config` without `kv_role`, in place of the backend's or of vLLM's
    file-based connector. `{scratch}` in a value stands for an empty folder that the engines share.
    """
    adapters: _Folders = ()
    """Folders of LoRA adapters, which its tests use before generated ones."""
    requires: tuple[Capability, ...] = ()
    """The capabilities without which the model skips."""
    may_refuse: tuple[Name, ...] = ()
    """What its engines may refuse, beside what the backend lists. A failure names the word to add."""
    unreadable: tuple[Reading, ...] = ()
    """What the kit need not be able to read in its engines, such as `"metrics"`."""


LISTS_OF_FOLDERS = {
    key
    for key, declared in ModelSettings.model_fields.items()
    if _RELATIVE_TO_THE_FILE in declared.metadata
}
"""The paths under these keys are relative to the configuration file."""


class ModelEntry(ModelSettings):
    """A model and its settings."""

    id: Name
    """A Hub id, a built-in name, or a folder relative to the file. With `tiny:` in front, its miniature."""
    name: Label | None = None
    """A label for ids, reports, `--model` and hardware sections, so that one model can be listed
    twice. The `id` means all of its entries.
    """


_Entry = Annotated[ModelEntry, BeforeValidator(lambda v: {"id": v} if isinstance(v, str) else v)]


class Hardware(ModelSettings):
    """Its own model settings apply to every model that does not set them."""

    replace: dict[Name, _Entry] = {}
    """By id or name, the model that takes its place."""
    add: tuple[_Entry, ...] = ()
    """More models."""
    drop: tuple[Name, ...] = ()
    """The ids or names of models to leave out."""
    override: dict[Name, ModelSettings] = {}
    """By id or name, settings that win over the model's own."""


class Timeouts(Record):
    """In seconds. None leaves it to the backend."""

    start: PositiveFloat | None = None
    """The default is 900, or 1,800 on `inductor` and `rehearsal`, and 7,200 on a card."""
    step: PositiveFloat | None = None
    """The default is 180, or 900 on `inductor`, and 600 on `rehearsal` and a card."""
    cards: PositiveFloat = 600
    """The wait for a device that another run holds."""


class ConfigFile(Record):
    """A user's file, a backend's, or the kit's defaults."""

    format: int = CONFIGURATION_FORMAT
    """Format 1 still loads."""
    models: tuple[_Entry, ...] | None = None
    """Each is an id or a table. They replace the default list."""
    hardware: dict[str, Hardware] = {}
    """By kind of hardware, edits to that list."""
    backends: tuple[Name, ...] = ()
    """What to run when the command line does not say."""
    modes: tuple[Mode, ...] = ()
    """The same."""
    known_failures: KnownFailures = ()
    """Your own entries."""
    retired_failures: tuple[Name, ...] = ()
    """The ids of shipped entries that you have fixed."""
    carried_failures: tuple[Name, ...] = ()
    """The ids of entries for an earlier version, whose faults the installed version still has."""
    claims: Support = Support()
    """What you promise of features and architectures. A run that shows anything else exits with 1."""
    prompts: Name | None = None
    """A prompt file."""
    scenarios: Name | None = None
    """A folder of scenario files, at any depth. Each becomes a test, and a folder with none is refused."""
    timeouts: Timeouts = Timeouts()
    """In seconds."""
