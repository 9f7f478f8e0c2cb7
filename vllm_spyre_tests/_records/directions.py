"""The parts of a model that the reference can scale, to see what a fault in each would do.

A direction is the way that the logits of the reference (Hugging Face's model) move when one part is
scaled. The judge looks for those directions in an engine's errors.
"""

import re
from collections.abc import Sequence

from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._records.locations import Location, Part

LOGITS_PER_TOKEN = 16
"""A direction covers the logits of this many of the reference's likeliest tokens. They are few
enough to be among an engine's top 20.
"""
Ids = Sequence[Sequence[int]] | None
"""For each token, these are the ids whose logits count. None means a whole pooled result."""
_PART_NAMES = {"mlp": "MLP", "mixer": "recurrent part"}


class Direction(Record):
    """One way to make the model wrong: the output of one module, or of one head, is scaled."""

    module: str
    """The module's path in the reference. A `*` stands for every layer, or for every expert."""
    part: Part
    layer: int | None = None
    is_in_every_layer: bool = False
    head: int | None = None
    is_whole_part: bool = False
    """True if the module is the whole `part`, such as a layer's attention or MLP."""
    tower: str = ""
    """The path of the module's list of layers, such as an image encoder's. It is empty for the list
    that runs last, such as the language model's.
    """
    twins: tuple[str, ...] = ()
    """The other modules whose scale has exactly the same effect, such as queries and keys."""

    @property
    def location(self) -> Location | None:
        if self.tower or self.is_in_every_layer:
            return None
        return Location(layer=self.layer, part=self.part, position=None)

    @property
    def place(self) -> str:
        """The part that the module belongs to, such as "layer 25's MLP"."""
        part, tower = _PART_NAMES.get(self.part, self.part), self.tower and f" in `{self.tower}`"
        if self.is_in_every_layer:
            return f"every layer's {part}{tower}"
        if self.layer is not None:
            return f"layer {self.layer}'s {part}{tower}"
        return f"`{self.module}`" if self.tower or self.part == "norm" else f"the {part}"

    def __str__(self) -> str:
        if self.head is not None:
            return f"head {self.head} of {self.place}"
        if self.is_whole_part or not (self.is_in_every_layer or self.layer is not None):
            return self.place
        names = dict.fromkeys(f"`{_name_within_part(path)}`" for path in (*self.twins, self.module))
        if self.part == "norm":
            return f"{self.place} {' or '.join(names)}"
        return f"{' or '.join(names)} in {self.place}"


def _name_within_part(path: str) -> str:
    """Return what follows the layer and its part in a path, such as `q_proj` or `experts.2.w1`."""
    inside_the_layer = re.split(r"\.(?:\d+|\*)\.", path, maxsplit=1)[-1]
    return inside_the_layer.partition(".")[2] or inside_the_layer
