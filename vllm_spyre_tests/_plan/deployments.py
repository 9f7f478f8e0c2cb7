"""The suite's tests of deployments, control calls and resources run on only a few engines.

Deployments are kinds of parallelism and KV transfer. Control calls manage an engine, as `sleep`
does. Resources are memory and processor time. The last mode is the planned way of batching that
builds on the others, as prefix caching does.
"""

from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._records.support import DEPLOYMENTS

MARKERS = frozenset({*DEPLOYMENTS, "control", "resources"} - {"ray", "expert_parallel"})
_MODEL_WITH_EXPERTS = "tiny-mixtral"


def suits(marks: frozenset[str], spec: EngineSpec) -> bool:
    """Say whether a test of deployments, with these markers, runs on this engine.

    These tests are about the engine, so the last mode and the first dtype will do. `model.tests` is
    the model's setting that chooses its tests, and `is_default` means that the kit chose the model.
    """
    model = spec.model
    if spec.in_extra_dtype or not (spec.in_last_mode or spec.settings.modes):
        return False
    if "multimodal" in marks:
        return model.tests in ("all", "architecture")
    if "vllm_experts" in marks:
        # A backend that lists no architectures claims them all.
        if spec.is_default and "mixtral" not in (
            spec.backend.architectures(spec.setup) or ["mixtral"]
        ):
            return False
        return (
            model.id == _MODEL_WITH_EXPERTS
            if spec.is_default
            else model.tests in ("all", "architecture")
        )
    return model.tests == "all"


def suits_ray(marks: frozenset[str], spec: EngineSpec) -> bool:
    """Say whether a test that runs on the `mp` executor also runs on Ray.

    Each of Ray's workers imports vLLM anew, so a default model gets Ray only if it gets all tests.
    """
    if marks & {"startup", "switches", "data_parallel"}:
        return False
    return not spec.is_default or (
        spec.model.tests == "all" and spec.in_last_mode and not spec.in_extra_dtype
    )


def is_slow(spec: EngineSpec) -> bool:
    """Say whether a test of deployments is slow on this engine, and so left out by default.

    The default run starts one extra engine for these tests, and only where a start is cheap.
    """
    has_more_features = spec.capabilities_in_use - spec.planned.capabilities_in_use
    if spec.server or spec.ranks > 1 or has_more_features or spec.setup.multimodal:
        return True
    is_extra_engine = spec.parent is not None
    return bool(is_extra_engine and spec.backend.costly_starts)
