"""What sets an engine apart from the one that the configuration gives."""

import hashlib
import json
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints, field_validator

from vllm_spyre_tests._base.errors import UsageError
from vllm_spyre_tests._base.record import Record, Table, validate
from vllm_spyre_tests._base.terms import Shapes

Label = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")]
Drafter = Literal["ngram", "draft_model", "eagle"]
Variables = dict[
    Annotated[str, StringConstraints(pattern=r"^[^=\x00]+$")],
    Annotated[str, Field(coerce_numbers_to_str=True, pattern=r"^[^\x00]*$")],
]
SCRATCH = "{scratch}"
"""In an engine's arguments and variables, this stands for an empty folder that ends with the engine."""
_UNNAMED = ("name", "env", "engine_args", "shapes", "liveness_only")
"""The options that do not show in a label by themselves."""


def digest(value: object) -> str:
    """Short enough for a test's id."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:6]


class EngineOptions(Record):
    """From the marker `vllm_engine`, a scenario file or the fuzzer."""

    name: Label | None = None
    """Its part of the test's id, in place of a digest."""
    env: Variables = {}
    """As for a model, and laid over the model's."""
    engine_args: Table = {}
    """The same."""
    shapes: Table = {}
    """The same."""
    tight: Literal["pool", "volume"] | None = None
    """Start from the backend's shapes in which this runs out."""
    off_grid: bool = False
    """Move each limit off the multiples of the others, as far as the backend allows. The test skips
    if vLLM refuses that.
    """
    switch: Label | None = None
    """One of the backend's switches."""
    speculation: Drafter | None = None
    """The drafter, for speculative decoding."""
    parallel: Literal["pipeline", "data", "expert"] | None = None
    """Two ranks of this kind. Experts are spread over the tensor-parallel ranks, if there are any."""
    kv_transfer: Literal["decode", "prefill", "offload"] | None = None
    """Its part in a transfer of the KV cache. One that decodes gets another engine that prefills."""
    managed: bool = False
    """Turn on what control calls need: the profiler, sleep mode and a server's development routes."""
    bare: bool = False
    """Give it no size, mode or dtype but those in `engine_args`, and read back what it chose."""
    layout: Label | None = None
    """In place of the model, small weights that are saved in this way."""
    may_refuse: tuple[str, ...] = ()
    """The test skips if the engine refuses to start, with a deliberate error that has one of these words."""
    zeroed_memory: bool = False
    """`torch.empty` gives zeros. On CPU, in an engine for images, it otherwise gives NaN."""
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
        unnamed = {key: value for key, value in self.compact().items() if key in _UNNAMED}
        own = self.name or (f"own_{digest(unnamed)}" if unnamed else "")
        limits = [self.tight and f"tight_{self.tight}", "off_grid" if self.off_grid else ""]
        start = ["bare" if self.bare else "", self.layout, "zeroed" if self.zeroed_memory else ""]
        deployment = [
            self.parallel and f"{self.parallel}2",
            self.kv_transfer and f"kv_{self.kv_transfer}",
            "managed" if self.managed else "",
        ]
        parts = [*start, *deployment, *limits, self.speculation, own, self.switch]
        alone = f"own_{digest(self.may_refuse)}" if self.may_refuse else ""
        return "-".join(filter(None, parts)) or alone
