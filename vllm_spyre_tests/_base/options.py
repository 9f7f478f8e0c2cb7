"""The options by which one engine differs from the engine that the configuration gives."""

import hashlib
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints, field_validator

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.record import Record, Table, validate
from vllm_spyre_tests._base.terms import Shapes

Label = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")]
Drafter = Literal["ngram", "draft_model", "eagle"]
SavedAs = Literal["sharded", "bin", "hub"]
Variables = dict[
    Annotated[str, StringConstraints(pattern=r"^[^=\x00]+$")],
    Annotated[str, Field(coerce_numbers_to_str=True, pattern=r"^[^\x00]*$")],
]
SCRATCH = "{scratch}"
"""In an engine's arguments and variables, this stands for a temporary folder, empty at first."""
_DIGESTED_OPTIONS = ("name", "env", "engine_args", "shapes", "liveness_only")
"""These options have no word of their own in a label. They show as the name, or as a digest."""


def digest(value: object) -> str:
    """Return a hash of a JSON value that is short enough for a test's id."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:6]


def merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """Lay one table of options over another. Tables merge key by key, at any depth."""
    tables = (k for k in second if isinstance(second[k], dict) and isinstance(first.get(k), dict))
    return {**first, **second, **{key: merged(first[key], second[key]) for key in tables}}


class EngineOptions(Record):
    """The keywords of the marker `vllm_engine`. A scenario file gives them under `engine`."""

    name: Label | None = None
    """This name goes into the test's id, in place of a digest of the options."""
    env: Variables = {}
    """Environment variables, which are added to the model's `env` and win over it."""
    engine_args: Table = {}
    """Arguments for `vllm.LLM`, which are added to the model's `engine_args` and win over them."""
    shapes: Table = {}
    """Fields of `Shapes` to change, as in `{"slots": 2}`."""
    tight: Literal["pool", "volume"] | None = None
    """Use sizes at which requests run into this limit. `pool` is the number of KV cache blocks, and
    `volume` caps a decode batch's size times its longest sequence.
    """
    off_grid: bool = False
    """Use sizes that are not multiples of one another, as far as the backend allows. The test skips
    if vLLM refuses that.
    """
    switch: Label | None = None
    """The name of one of the backend's switches, which set the plugin's environment variables."""
    speculation: Drafter | None = None
    """Turn on speculative decoding with this drafter."""
    parallel: Literal["pipeline", "data", "expert"] | None = None
    """The engine gets two ranks with this kind of parallelism. Experts are spread over the
    tensor-parallel ranks, if there are any.
    """
    kv_transfer: Literal["decode", "prefill", "offload"] | None = None
    """The engine's role in a KV transfer. A decode engine gets a second engine that prefills."""
    managed: bool = False
    """Turn on the profiler, sleep mode and a server's development routes, for tests to call."""
    reasoning: bool = False
    """Make vLLM treat the text between `<think>` and `</think>` as reasoning. A server also parses
    calls between `<tool_call>` and `</tool_call>`. The model must have these tags as tokens, as
    that of `layout="scripted"` does.
    """
    bare: bool = False
    """Give the engine no size, batching mode or dtype beyond `engine_args`, and let it choose."""
    layout: Label | None = None
    """In place of the model, the engine loads small weights in this layout. A layout is a way of
    saving a checkpoint, such as `sharded`.
    """
    saved_as: SavedAs | None = None
    """The engine loads a copy of its own model, which must be a generated one. The copy is in several
    files under an odd path, in PyTorch's format, or in a Hub cache whose `main` has other weights.
    """
    distinct: Annotated[int, Field(ge=0, lt=10**9)] | None = None
    """In place of the model, the engine loads its `distinct:` copy, which is drawn from this seed."""
    with_misread_fields: bool = False
    """The distinct copy then changes even the fields that a known failure lists as misread."""
    no_speedups: bool = False
    """Start the engine as a user would, without the settings by which the kit saves time. vLLM is
    imported anew for it, it compiles whatever the platform wants to, and its compile caches are empty
    at its first start.
    """
    may_refuse: tuple[str, ...] = ()
    """The test skips if the engine refuses to start, with a deliberate error that has one of these words."""
    zeroed_memory: bool = False
    """Make `torch.empty` give zeros. On CPU, the kit otherwise makes it NaN for image models."""
    liveness_only: bool = False
    """Compare nothing with Hugging Face, as for an engine with dummy weights."""

    @field_validator("shapes")
    @classmethod
    def _are_shapes(cls, shapes: dict[str, Any]) -> dict[str, Any]:
        try:
            validate(Shapes, shapes, "")
        except UsageError as error:
            raise ValueError(str(error).removeprefix(": ")) from None
        return shapes

    @property
    def label(self) -> str:
        """The part of an engine's id that stands for these options."""
        digested = {key: value for key, value in self.compact().items() if key in _DIGESTED_OPTIONS}
        name_or_digest = self.name or (f"own_{digest(digested)}" if digested else "")
        limits = [self.tight and f"tight_{self.tight}", "off_grid" if self.off_grid else ""]
        start = ["bare" if self.bare else "", self.layout, "zeroed" if self.zeroed_memory else ""]
        start += [
            None if self.distinct is None else f"distinct{self.distinct or ''}",
            "misread" if self.with_misread_fields else "",
            self.saved_as and f"as_{self.saved_as}",
            "no_speedups" if self.no_speedups else "",
        ]
        deployment = [
            self.parallel and f"{self.parallel}2",
            self.kv_transfer and f"kv_{self.kv_transfer}",
            "managed" if self.managed else "",
            "reasoning" if self.reasoning else "",
        ]
        parts = [*start, *deployment, *limits, self.speculation, name_or_digest, self.switch]
        fallback = f"own_{digest(self.may_refuse)}" if self.may_refuse else ""
        return "-".join(filter(None, parts)) or fallback
