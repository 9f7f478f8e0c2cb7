"""The engines for the suite's tests of deployments, control calls and resources."""

from vllm_spyre_tests._plan.spec import EngineSpec

MARKERS = frozenset({"pipeline", "data_parallel", "kv_transfer", "control", "resources"})
_WITH_EXPERTS = "tiny-mixtral"


def suits(marks: frozenset[str], spec: EngineSpec) -> bool:
    """They are about the engine and not the model, so the last mode and the first dtype will do."""
    model = spec.model
    if spec.url or spec.extra_dtype or not (spec.last_mode or spec.modes_named):
        return False
    if "multimodal" in marks:
        return model.tests in ("all", "architecture")
    if "vllm_experts" in marks:
        if spec.by_default and "mixtral" not in (
            spec.backend.architectures(spec.setup) or ["mixtral"]
        ):
            return False
        return (
            model.id == _WITH_EXPERTS if spec.by_default else model.tests in ("all", "architecture")
        )
    return model.tests == "all"


def suits_ray(marks: frozenset[str], spec: EngineSpec) -> bool:
    """Each of Ray's workers imports vLLM anew, so of the default models only the main ones get it."""
    if marks & {"startup", "switches", "data_parallel"}:
        return False
    return not spec.by_default or (
        spec.model.tests == "all" and spec.last_mode and not spec.extra_dtype
    )


def is_slow(spec: EngineSpec) -> bool:
    """The default run has one engine of their own, and only where a start is cheap."""
    if spec.server or spec.ranks > 1 or spec.options.kv_transfer or spec.setup.multimodal:
        return True
    return bool(spec.parent and spec.backend.costly_starts)
