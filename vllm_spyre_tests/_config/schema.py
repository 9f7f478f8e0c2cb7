"""These records define what a configuration file may hold.

Users read about them in `docs/reference/configuration.md`, which is written by hand.
"""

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
from vllm_spyre_tests._records.measurements import ReleaseLimits
from vllm_spyre_tests._records.support import Support

Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Filled = Field(min_length=1)
_RELATIVE_TO_THE_FILE = object()
_Folders = Annotated[tuple[Name, ...], _RELATIVE_TO_THE_FILE]


class ModelSettings(Record):
    """These are the settings of a model.

    Only the keys that a file gives take part in an override.
    """

    revision: Name | None = None
    """A commit, tag or branch on the Hub."""
    kind: Kind | None = None
    """The kind of model, which is detected from its files if the key is left out."""
    env: Variables = {}
    """Environment variables for the model's engines, each of which is then a new process.

    The variables that keep an engine on loopback and its telemetry off cannot be changed.
    """
    engine_args: Table = {}
    """More arguments for `vllm.LLM`, which the server gets as flags. Sizes here also set `shapes`."""
    shapes: Shapes = Shapes()
    """The sizes of the model's engines, such as `context` (`max_model_len`).

    The defaults are the backend's. The context is cut to the model's maximum, and is 4,096 for a
    model whose images take hundreds of tokens.
    """
    registered_shapes: bool = False
    """Use the sizes that the installed plugin lists as supported for the model."""
    marks: tuple[Annotated[str, StringConstraints(pattern=r"^[A-Za-z]\w*$")], ...] = ()
    """Markers that pytest puts on all of the model's tests."""
    tolerance: Tolerance = Tolerance()
    """Limits on the difference from Hugging Face, in place of those derived from the precision, or
    a higher cap on noise (rounding error). The report says that they are yours.
    """
    reference: Name | None = None
    """Another model to judge by, for quantisation other than FP8 and int8. It needs a `tolerance`."""
    trust_remote_code: bool = False
    """Let the model run its own code, which is fetched from another repository if it says so."""
    liveness_only: bool = False
    """Check only that the model answers with valid tokens of the right length.

    The report says that it was not compared with Hugging Face.
    """
    tests: Literal["all", "basic", "brief", "pressure", "architecture", "startup", "sweep"] = "all"
    """This chooses the tests that the model gets.

    Under "basic", every test without that marker is slow, and so left out by default. Under
    "brief", the suite's tests are slow unless they depend on the model. "pressure", "startup" and
    "sweep" give it only the tests with that marker, and "architecture" those marked `architecture`,
    `multimodal` or `recurrent`. These four also leave out your prompts, your scenarios, and your
    tests without the marker.
    """
    bare_starts: bool = False
    """If true, the default run has the model's bare starts, in which an engine gets no sizes."""
    bare_args: Table = {}
    """Even a bare start gets these arguments. Use them if the model's own sizes are too large."""
    dtypes: tuple[Dtype, ...] = ()
    """Only these of the backend's dtypes are tested."""
    precision: Precision | None = None
    """The format that the engine computes in, where the backend cannot know it.

    The limits follow it, and the report says that the user set it. A precision at the top of a
    hardware section does not apply to an FP8 model.
    """
    tensor_parallel: Annotated[tuple[PositiveInt, ...], _Filled] = (1,)
    """The values of `tensor_parallel_size` to test.

    The smallest size gets every test, and those above 1 get the tests marked `multi`. The defaults
    are [1, 2] on CPU, [1, 2, 4, 8] on Spyre, and [1, 2, 4] on any other hardware.
    """
    executors: Annotated[tuple[Executor, ...], _Filled] = ("mp", "ray")
    """The executors for tensor-parallel sizes above 1.

    Ray is slow, and is left out where it is not installed.
    """
    kv_connector: Table = {}
    """vLLM's `kv_transfer_config` without `kv_role`, in place of the backend's or of vLLM's
    file-based connector. `{scratch}` in a value stands for an empty folder that the engines share.
    """
    adapters: _Folders = ()
    """Folders of LoRA adapters, which the model's tests use before generated ones."""
    requires: tuple[Capability, ...] = ()
    """The capabilities without which the model skips."""
    may_refuse: tuple[Name, ...] = ()
    """The model's engines may refuse these features and flags, beside what the backend lists.

    The message of a test that fails by a refusal says what to list here.
    """
    unreadable: tuple[Reading, ...] = ()
    """The kit need not be able to read these in the model's engines, such as `"metrics"`."""


LISTS_OF_FOLDERS = {
    key
    for key, declared in ModelSettings.model_fields.items()
    if _RELATIVE_TO_THE_FILE in declared.metadata
}
"""The paths under these keys are relative to the configuration file."""


class ModelEntry(ModelSettings):
    """A model and its settings."""

    id: Name
    """A Hub id, a built-in name, or a folder relative to the file.

    With `tiny:` in front, the id means a miniature: a shrunken copy with generated weights.
    """
    name: Label | None = None
    """A label for ids, reports, `--model` and hardware sections.

    With labels, one model can be listed twice. Naming its `id` then selects all of its entries.
    """


_Entry = Annotated[ModelEntry, BeforeValidator(lambda v: {"id": v} if isinstance(v, str) else v)]


class Hardware(ModelSettings):
    """A `[hardware.NAME]` section.

    Model settings in it apply to each model that does not set them.
    """

    replace: dict[Name, _Entry] = {}
    """This maps a model's id or name to the model that takes its place."""
    add: tuple[_Entry, ...] = ()
    """These models are added to the list."""
    drop: tuple[Name, ...] = ()
    """The ids or names of models to leave out."""
    override: dict[Name, ModelSettings] = {}
    """This maps a model's id or name to settings that win over the model's own."""


class Timeouts(Record):
    """Each time-out is in seconds. None leaves it to the backend."""

    start: PositiveFloat | None = None
    """A start gets 900 by default, 1,800 on the backends `inductor` and `rehearsal`, and 7,200 on a
    Spyre card.
    """
    step: PositiveFloat | None = None
    """A step gets 180 by default, 900 on `inductor`, and 600 on `rehearsal` and a card.

    Unless you set this, an engine on CPU that is stuck is given up within seconds.
    spyre-inference has other defaults for both time-outs.
    """
    cards: PositiveFloat = 600
    """The wait for a device that another run holds."""


class ConfigFile(Record):
    """A configuration file has these keys, whether it is yours, a backend's or the kit's."""

    format: int = CONFIGURATION_FORMAT
    """The version of the file's format. Format 1 still loads."""
    models: tuple[_Entry, ...] | None = None
    """These models replace the default list. Each is an id or a table."""
    hardware: dict[str, Hardware] = {}
    """Each section edits the list of models for one kind of hardware."""
    backends: tuple[Name, ...] = ()
    """These backends run if the command line names none."""
    modes: tuple[Mode, ...] = ()
    """These modes (ways of batching) run if the command line names none."""
    max_starts: PositiveInt | None = None
    """The budget of starts for the main engines and the covering array, in place of the backend's."""
    known_failures: KnownFailures = ()
    """Your own known failures (expected faults), beside those that the kit ships."""
    retired_failures: tuple[Name, ...] = ()
    """The ids of shipped known failures that you have fixed."""
    carried_failures: tuple[Name, ...] = ()
    """The ids of an earlier version's known failures that the installed version still has."""
    claims: Support = Support()
    """What you promise of features and architectures. A run that shows anything else exits with 1."""
    prompts: Name | None = None
    """The path of a file with your prompts."""
    scenarios: Name | None = None
    """A folder of scenario files (timed requests), at any depth. Each becomes a test, and a folder
    with none is refused.
    """
    timeouts: Timeouts = Timeouts()
    """How many seconds the kit waits for a start, a step and a device."""
    qualify: ReleaseLimits = ReleaseLimits()
    """The limits by which the command `qualify` passes a model."""
