"""vLLM's sampling settings. `_judge/sampler.py` and `_judge/endings.py` model what they do."""

from collections.abc import Collection, Iterator
from typing import Any

from vllm_spyre_tests._base.terms import Capability
from vllm_spyre_tests._features.base import Feature, RandomRequest
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.requests import Request


class Sampling(Feature):
    """`Request.sampling_params` passes the settings to vLLM, so these hooks only make random
    requests for the fuzzer and simplify failed ones.
    """

    def random_fields(self, request: RandomRequest) -> dict[str, Any]:
        """`_fuzz/workloads.py` draws the other settings in groups, so several share a batch."""
        if request.fuzzing and request.random.random() < 0.2:
            return {"include_stop_str_in_output": True}
        return {}

    def unsupported_fields(self, spec: EngineSpec) -> Collection[str]:
        return () if Capability.SEEDS in spec.capabilities else ("seed",)

    def simplifications(self, request: Request) -> Iterator[dict[str, Any]]:
        """Yield each half of a setting that is a list or a table."""
        for name, value in sorted(request.settings.items()):
            if isinstance(value, tuple | dict) and len(value) > 1:
                items = list(value.items() if isinstance(value, dict) else value)
                for half in (items[: len(items) // 2], items[len(items) // 2 :]):
                    yield {name: type(value)(half)}
