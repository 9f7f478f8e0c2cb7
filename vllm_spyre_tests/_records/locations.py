"""Where a fault is, and what else fresh engines showed of it."""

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
    "interface",
    "deployment",
    "control calls",
    "cannot tell",
]
Part = Literal["embedding", "norm", "attention", "mlp", "mixer", "residual", "head"]


class Location(Record):
    """The first thing in a forward pass that is wrong."""

    layer: int | None
    """From 0. None outside the layers."""
    part: Part
    position: int | None
    """In the request's sequence of prompt and answer, from 0. None if only logprobs have shown it."""

    def __str__(self) -> str:
        place: str = "final norm" if self.part == "norm" else self.part
        if self.layer is not None:
            place = f"layer {self.layer}, {self.part}"
        return place if self.position is None else f"{place}, position {self.position}"


class Stage(Record):
    """A part of the model, or the code between two, compared alone."""

    layer: int | None
    part: Part
    shares: tuple[float, ...]
    """By position, its error over its limit. It is 0 where the engine did not compute."""

    @property
    def first_wrong(self) -> int | None:
        return next((at for at, share in enumerate(self.shares) if not share <= 1), None)


class Comparison(Record):
    """One request's way through the engine's model, against the reference's."""

    stages: tuple[Stage, ...] = ()
    """In the order of the forward pass."""
    unseen: tuple[int, ...] = ()
    """The positions that the model was not seen to compute."""
    given_position: tuple[int, int] | None = None
    """The first position that was given as another, and that one, if this explains the error."""
    masked: dict[int, int] = {}
    """By position, how many keys the mask let it see, where that is not the right number."""
    obstacle: str = ""
    """Why nothing could be compared."""


class ErrorMap(Record):
    """For the page: the worst share of a limit, by layer and by run of positions."""

    rows: dict[str, tuple[float, ...]]
    run: int
    """How many positions each value covers."""


class Triage(Record):
    """What the kit learned of a failure after its verdict."""

    area: Area | None = None
    """If an experiment has shown it."""
    location: Location | None = None
    in_every_layer: bool = False
    """Attention is wrong in all of them, as it is for a wrong mask or cache."""
    evidence: tuple[str, ...] = ()
    errors: ErrorMap | None = None
    files: tuple[str, ...] = ()
    """Those in the report folder that reproduce it."""
