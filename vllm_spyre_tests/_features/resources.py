"""What an engine uses, measured against itself. The checks `memory` and `work` judge it."""

from typing import Annotated, Literal

from vllm_spyre_tests._features.base import EngineSpec, Feature, Listed, Reference, Trait


class Resources(Feature):
    """Each phase of such a scenario is one round of the same workload, on an offline engine."""

    measure: Annotated[Literal["memory", "work"] | None, Trait.DELIVERY, Listed("resources")] = None
    """Work is measured on an engine that has run nothing else, since a compilation comes only once."""

    def problem(self, spec: EngineSpec, reference: Reference) -> str | None:
        return "only an offline engine can be measured" if self.measure and spec.server else None
