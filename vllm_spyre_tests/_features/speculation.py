"""Speculative decoding, which belongs to the engine and changes no request."""

import random
from collections.abc import Collection, Iterator
from typing import Any

from vllm_spyre_tests._base.options import Drafter, EngineOptions
from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._features.base import EngineSpec, Feature
from vllm_spyre_tests._models import drafters


class Speculation(Feature):
    """A test asks for it with `vllm_engine(speculation=...)`."""

    @classmethod
    def started_with(cls, spec: EngineSpec) -> Capability | None:
        asked = spec.options.speculation or spec.model.engine_args.get("speculative_config")
        return Capability.SPECULATION if asked else None

    @classmethod
    def engine_arguments(cls, spec: EngineSpec) -> dict[str, Any]:
        if not (method := spec.options.speculation):
            return {}
        config: dict[str, Any] = {"method": method, "num_speculative_tokens": drafters.LENGTH}
        if method == "ngram":
            config |= {"prompt_lookup_min": 1, "prompt_lookup_max": drafters.LENGTH}
        else:
            make = drafters.eagle_head if method == "eagle" else drafters.draft_model
            config["model"] = str(make(spec.folder))
        return {"speculative_config": config}

    @staticmethod
    def judged_drafter(spec: EngineSpec) -> Drafter | None:
        """The engine's, if the reference can make the same one."""
        model = spec.model
        differs = spec.quantized or model.reference or model.trust_remote_code
        if differs or "speculative_config" in model.engine_args:
            return None
        return spec.options.speculation if Capability.SPECULATION in spec.capabilities else None

    @classmethod
    def refused_by(cls, spec: EngineSpec) -> Collection[str]:
        return ("min_p", "logit_bias") if cls.started_with(spec) else ()

    @classmethod
    def engines_to_fuzz(cls, spec: EngineSpec, draw: random.Random) -> Iterator[EngineOptions]:
        if Capability.SPECULATION in spec.capabilities:
            yield EngineOptions(speculation="ngram")
            yield EngineOptions(speculation="draft_model")
