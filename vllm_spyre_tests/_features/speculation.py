"""Speculative decoding, which belongs to the engine and changes no request."""

import random
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from vllm_spyre_tests._base.options import EngineOptions
from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._features.base import EngineSpec, Feature
from vllm_spyre_tests._models import contents, variants

_DRAFT_LENGTH = 3
_SLOWER = 1.3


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
        config: dict[str, Any] = {"method": method, "num_speculative_tokens": _DRAFT_LENGTH}
        if method == "ngram":
            config |= {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
        else:
            config["model"] = str(_draft_of(spec.folder))
        return {"speculative_config": config}

    @classmethod
    def refused_by(cls, spec: EngineSpec) -> Collection[str]:
        return ("min_p", "logit_bias") if cls.started_with(spec) else ()

    @classmethod
    def engines_to_fuzz(cls, spec: EngineSpec, draw: random.Random) -> Iterator[EngineOptions]:
        if Capability.SPECULATION in spec.capabilities:
            yield EngineOptions(speculation="ngram")
            yield EngineOptions(speculation="draft_model")


def _draft_of(model: Path) -> Path:
    """Its rotary positions turn more slowly, so its drafts are often right, and often not."""
    config = contents.config(model)
    for table in (config, config.get("rope_parameters") or {}):
        if table.get("rope_theta"):
            table["rope_theta"] *= _SLOWER
    return variants.with_config(model, config)
