"""The terms of the support matrix: what a test showed of a feature, and what a vendor claims.

The matrix has a row for each feature, with a state. The control rows are calls such as `sleep`.
"""

from dataclasses import dataclass
from typing import Literal

from pydantic import field_validator

from vllm_spyre_tests._base.errors import suggest
from vllm_spyre_tests._base.record import Record
from vllm_spyre_tests._records.requests import MATRIX_ROW_OF, SETTINGS, ControlCall

State = Literal["works", "refused", "ignored", "fails"]
GENERATION = "generation"
"""Every request to a decoder uses this row, so a fault of all requests counts against it."""
_ENGINE_ROWS = (
    *("static_batching", "continuous_batching", "chunked_prefill", "prefix_caching", "preemption"),
    *("async_scheduling", "speculation", "tensor_parallel", "quantized", "server"),
    *("embedding", "scoring", "encoder_decoder", "logprobs", "chat", "streaming", "abort"),
)
DEPLOYMENTS = ("ray", "pipeline", "data_parallel", "expert_parallel", "kv_transfer")
ROW_OF_A_CALL: dict[ControlCall, str] = {
    "sleep": "sleep",
    "deep_sleep": "sleep",
    "reset_prefix_cache": "reset_prefix_cache",
    "reload_weights": "reload_weights",
    "start_profile": "profile",
    "stop_profile": "profile",
}
_CONTROL_ROWS = (*dict.fromkeys(ROW_OF_A_CALL.values()), "shutdown")
MATRIX_ROWS = (
    GENERATION,
    *_ENGINE_ROWS,
    *DEPLOYMENTS,
    *dict.fromkeys(MATRIX_ROW_OF.values()),
    *_CONTROL_ROWS,
)
_UNPAIRED = {
    *SETTINGS,
    *_CONTROL_ROWS,
    "resources",
    "logprob_token_ids",
    "skip_reading_prefix_cache",
} - {"temperature"}
PAIRED = tuple(name for name in MATRIX_ROWS[1:] if name not in _UNPAIRED)
"""The rows that the matrix also shows in pairs, which leaves out `GENERATION`. In a pair,
temperature stands for all sampling settings.
"""


@dataclass(frozen=True, kw_only=True)
class MatrixRow:
    """A row of the matrix, as a class in `_features` declares it."""

    name: str
    error_words: str = ""
    """This regex matches the words by which a refusal names the feature, if not by `name`."""
    per_request: bool = False
    """If true, an engine that has the feature need not use it, so only a request's use counts."""
    finding_kinds: tuple[str, ...] = ()
    """A failure of one of these kinds counts against this row, and against no other."""


class Use(Record):
    """The features that one request used together, and what came of that request."""

    features: frozenset[str]
    beside: frozenset[str] = frozenset()
    """If the request fails, these are the features of all the requests that ran with it."""
    fields: frozenset[str] = frozenset()
    """vLLM's fields that the state holds for, each written as `SamplingParams.top_k`."""
    state: State


class Support(Record):
    """What a vendor claims of features and architectures, as in the configuration's `[claims]`."""

    features: dict[str, State] = {}
    """The claimed state of each feature: "works", "refused", "ignored" or "fails". A pair of
    features is written `images+prefix_caching`.
    """
    architectures: dict[str, State] = {}
    """The claimed state of each architecture, by its `model_type`."""

    @field_validator("features")
    @classmethod
    def _are_in_the_matrix(cls, claims: dict[str, State]) -> dict[str, State]:
        ordered = {}
        for key, state in claims.items():
            names = [name.strip() for name in key.split("+")]
            known = MATRIX_ROWS if len(names) == 1 else PAIRED
            if unknown := [name for name in names if name not in known]:
                raise ValueError(f"unknown feature {unknown[0]!r}. {suggest(unknown[0], known)}")
            if len(names) > min(len(set(names)), 2):
                raise ValueError(f"{key!r} is neither one feature nor a pair")
            ordered["+".join(sorted(names))] = state
        return ordered

    def overruled_by(self, other: "Support") -> "Support":
        """Return both sets of claims together. Where they disagree, `other` wins."""
        return Support(
            features=self.features | other.features,
            architectures=self.architectures | other.architectures,
        )
