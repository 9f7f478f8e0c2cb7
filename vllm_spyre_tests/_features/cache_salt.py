"""Requests share cached blocks only if they have the same salt. The check `isolation` holds that."""

from typing import Annotated, Any

from pydantic import Field

from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._features.base import Drawing, Feature, HttpCall, Listed, OfflineCall, Trait


class CacheSalt(Feature):
    """A request may have a salt."""

    cache_salt: Annotated[
        Annotated[str, Field(min_length=1)] | None, Trait.DELIVERY, Listed("cache_salt")
    ] = None

    def offline(self, call: OfflineCall) -> None:
        if self.cache_salt:
            call.prompt_keys["cache_salt"] = self.cache_salt

    def http(self, call: HttpCall) -> None:
        if self.cache_salt:
            call.params["cache_salt"] = self.cache_salt

    @classmethod
    def drawn(cls, drawing: Drawing) -> dict[str, Any]:
        draw = drawing.random
        if Capability.PREFIX_CACHING in drawing.spec.capabilities and draw.random() < 0.15:
            return {"cache_salt": f"salt {draw.choice([0, draw.getrandbits(31)])}"}
        return {}
