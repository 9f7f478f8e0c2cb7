"""Where in an engine a fault is, and what reruns on fresh engines showed about it."""

from typing import Literal

from vllm_spyre_tests._base.record import Record

Area = Literal[
    "model arithmetic",
    "sampler",
    "detokeniser",
    "scheduler",
    "drafter",
    "compiler",
    "request handling",
    "clean-up",
    "metrics",
    "start-up",
    "interface",  # the plugin does not fit the installed vLLM
    "deployment",  # how work is spread over ranks or engines
    "control calls",  # sleep, reset_prefix_cache, reload_weights and the profiler
    "model runner",  # a crash or a hang in the worker, its runner or the model
    "cannot tell",
]
"""The part of the engine that a failure points at."""
Part = Literal["embedding", "norm", "attention", "mlp", "mixer", "residual", "head"]
"""`mixer` is a recurrent layer, `residual` is the code between two modules, and `head` is all that
follows the final norm.
"""
FLOAT16_MAX = 65504.0


class Location(Record):
    """The first thing in a forward pass that is wrong."""

    layer: int | None
    """The layer, counted from 0. It is None for a part outside the layers."""
    part: Part
    position: int | None
    """The index in the request's prompt and answer together, from 0. It is None if only logprobs
    have shown the fault.
    """

    def __str__(self) -> str:
        place: str = "final norm" if self.part == "norm" else self.part
        if self.layer is not None:
            place = f"layer {self.layer}, {self.part}"
        return place if self.position is None else f"{place}, position {self.position}"


class Stage(Record):
    """A part of the model, or the code between two parts, compared alone with Hugging Face's."""

    layer: int | None
    part: Part
    shares: tuple[float, ...]
    """For each position, the error divided by its limit, or 0 if the engine did not compute it."""

    @property
    def first_wrong(self) -> int | None:
        # NaN counts as wrong.
        return next((at for at, share in enumerate(self.shares) if not share <= 1), None)


class Overflow(Record):
    """A value in the reference, Hugging Face's model in float32, that float16 cannot hold."""

    what: str
    """Words for the value, such as "the output of model.layers.1.mlp.down_proj"."""
    size: float
    position: int | None = None
    in_a_norm: bool = False
    """True if the value is the sum of a norm's squares, which the engine turned into zeros."""


class Comparison(Record):
    """One request's forward passes in the engine, compared part by part with the reference's."""

    stages: tuple[Stage, ...] = ()
    """The stages are in the order of the forward pass."""
    unseen: tuple[int, ...] = ()
    """The positions that were in none of the engine's recorded forward passes."""
    given_position: tuple[int, int] | None = None
    """The first position for which the model got a wrong position id, and that id. It is set only
    if this explains the error.
    """
    masked: dict[int, int] = {}
    """For each position whose attention mask is wrong, the number of keys that it could see."""
    overflow: Overflow | None = None
    """This is set if the first wrong stage has overflowed in float16."""
    obstacle: str = ""
    """Why nothing could be compared."""


class ErrorMap(Record):
    """The largest ratio of error to limit, by layer and span of positions, for the HTML report."""

    rows: dict[str, tuple[float, ...]]
    run: int
    """How many positions each value covers."""


class Triage(Record):
    """What the kit learned of a failure after its verdict."""

    area: Area | None = None
    """The area of the fault, if a rerun has shown it."""
    location: Location | None = None
    in_every_layer: bool = False
    """True if attention is wrong in every layer, as it is for a wrong mask or cache."""
    evidence: tuple[str, ...] = ()
    errors: ErrorMap | None = None
    files: tuple[str, ...] = ()
    """The files in the report folder that reproduce the failure."""
