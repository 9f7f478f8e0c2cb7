"""Calls that manage a running engine. `_vllm/control.py` makes them, and the check `control` judges."""

from typing import Annotated, Any, Literal

from vllm_spyre_tests._features.base import (
    SCRATCH,
    EngineSpec,
    Feature,
    Listed,
    Reference,
    Trait,
    vllm_is_before,
)

ControlCall = Literal[
    "sleep", "deep_sleep", "reset_prefix_cache", "reload_weights", "start_profile", "stop_profile"
]
"""A sleep includes the waking. A deep one loses the weights, and so includes loading them again."""
ROWS: dict[ControlCall, str] = {
    "sleep": "sleep",
    "deep_sleep": "sleep",
    "reset_prefix_cache": "reset_prefix_cache",
    "reload_weights": "reload_weights",
    "start_profile": "profile",
    "stop_profile": "profile",
}
"""In the support matrix."""


class Control(Feature):
    """Most calls need an engine with `vllm_engine(managed=True)`."""

    calls: Annotated[tuple[ControlCall, ...], Trait.DELIVERY, Listed("control")] = ()
    """They are made just before this request arrives. Over HTTP, that is before its phase."""

    def problem(self, spec: EngineSpec, reference: Reference) -> str | None:
        return (
            "the kit makes no control call to a running server" if self.calls and spec.url else None
        )

    @classmethod
    def engine_arguments(cls, spec: EngineSpec) -> dict[str, Any]:
        if not spec.options.managed:
            return {}
        arguments: dict[str, Any] = (
            {"enable_sleep_mode": True} if spec.backend.hardware == "gpu" else {}
        )
        if not vllm_is_before(13):
            arguments["profiler_config"] = {
                "profiler": "torch",
                "torch_profiler_dir": f"{SCRATCH}/profile",
                "torch_profiler_with_stack": False,
            }
        return arguments

    @classmethod
    def engine_variables(cls, spec: EngineSpec) -> dict[str, str]:
        variables = {"VLLM_SERVER_DEV_MODE": "1"} if spec.server else {}
        if vllm_is_before(13):
            variables["VLLM_TORCH_PROFILER_DIR"] = f"{SCRATCH}/profile"
        return variables if spec.options.managed else {}
