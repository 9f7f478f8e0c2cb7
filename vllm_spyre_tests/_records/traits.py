"""The notes on the fields of `Request`, which go in each field's `Annotated`.

The rest of the kit asks for "every field that changes the weights" and the like, and so does not
have to name the fields. A field may also carry a `Capability`. A backend that lacks that capability
must refuse a request which sets the field.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


class Trait(enum.Enum):
    """What a field does."""

    PARAMETER = enum.auto()
    """vLLM takes the field by this name, in `SamplingParams` and over HTTP."""
    SETTING = enum.auto()
    """The field is a parameter that decides which tokens or which text come back."""
    LOGITS = enum.auto()
    """The field is a setting that changes the logits before a token is picked."""
    ALWAYS_SENT = enum.auto()
    """The field is sent even at its default, since vLLM's or the model's default differs."""
    DELIVERY = enum.auto()
    """The field says when or how the request is sent. Hugging Face's model never sees it."""
    INPUT = enum.auto()
    """The model's forward pass depends on the field."""
    WEIGHTS = enum.auto()
    """The field changes the model itself, so requests that differ in it share no forward pass."""
    TOKEN_IDS = enum.auto()
    """The field holds token ids, which must be in the vocabulary."""
    MAY_WAIT = enum.auto()
    """A request that sets the field may rightly be kept waiting, although the batch has room."""
    MAY_BE_REFUSED = enum.auto()
    """An engine may refuse a request that sets the field. It must not ignore the field."""
    BACKGROUND_WORK = enum.auto()
    """The engine may take many idle steps while it prepares such a request in another thread."""


@dataclass(frozen=True)
class Rule:
    """What vLLM requires of a value. Only a request with `refused=True` may break the rule."""

    message: str
    holds: Callable[[Any], bool]


@dataclass(frozen=True)
class MatrixName:
    """The name of the field's row in the support matrix, the report's table of what works.

    A field with `SETTING` or a `Capability` gets a row without this.
    """

    name: str
