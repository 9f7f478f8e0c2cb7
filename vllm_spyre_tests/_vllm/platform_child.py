"""The process that asks vLLM about its platform, and writes a `Platform` as JSON.

The first argument names the file. With `--try`, the process also runs trials, each of which builds
a `VllmConfig` in a fork, to find the dtypes, sizes and features that the platform accepts.
"""

import contextlib
import importlib.metadata
import os
import sys
from pathlib import Path
from typing import Any, get_args

from vllm.platforms import current_platform

from vllm_spyre_tests._backends import plugins
from vllm_spyre_tests._backends.platform import FEATURE_TRIALS, Platform, tpu_chips
from vllm_spyre_tests._base.terms import Dtype
from vllm_spyre_tests._vllm import fitting, trials, vllm_api

_INHERITED_DEVICE_VARIABLES = (
    "VLLM_DEVICE_CONTROL_ENV_VAR_PLACEHOLDER",
    "CPU_VISIBLE_MEMORY_NODES",
)
"""A platform class inherits one of these from vLLM if it sets no `device_control_env_var`."""
_ROCM_DEVICE_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
"""ROCm needs both variables, because vLLM stops if they differ."""


def _described() -> Platform:
    kind, package = type(current_platform), vllm_api.plugin_package()
    named = {point.module.partition(".")[0]: name for name, point in plugins.installed()}
    distributions = importlib.metadata.packages_distributions()
    distribution = named.get(package) or distributions.get(package, [package])[0]
    hardware = "spyre" if plugins.is_for_spyre(distribution) else _hardware()
    listed = (str(dtype).removeprefix("torch.") for dtype in current_platform.supported_dtypes)
    variable = current_platform.device_control_env_var
    variables = (
        _ROCM_DEVICE_VARIABLES
        if current_platform.is_rocm()
        else {variable}.difference(_INHERITED_DEVICE_VARIABLES)
    )
    return Platform(
        name=f"{kind.__module__}.{kind.__name__}",
        distribution=distribution,
        hardware=hardware,
        devices=(hardware == "tpu" and tpu_chips(Path("/dev")))
        or _call_if_supported("device_count")
        or 1,
        device_variables=tuple(variables),
        memory=_call_if_supported("get_device_total_memory") or 0,
        dtypes=tuple(name for name in listed if name in get_args(Dtype)),
        offers=tuple(
            feature
            for feature, trial in FEATURE_TRIALS.items()
            if trial.platform_method and _call_if_supported(trial.platform_method)
        ),
    )


def _hardware() -> str:
    if current_platform.is_cpu():
        return "cpu"
    if current_platform.is_cuda_alike() or current_platform.is_xpu():
        return "gpu"
    words = (current_platform.device_name, current_platform.device_type, "accelerator")
    # Some accelerators' platforms give "cpu" as their device's name or type.
    return str(next(word for word in words if word != "cpu"))


def _call_if_supported(method: str) -> Any:
    """Call a method of the platform, or return None. Platforms leave methods out in many ways."""
    with contextlib.suppress(Exception):
        return getattr(current_platform, method)()
    return None


def _idle_plugins() -> dict[str, str]:
    """Say, by distribution, why an installed platform plugin is not in use.

    vLLM skips a plugin that raises, and says so only in its debug log. An empty `VLLM_PLUGINS`
    turns all plugins off, and then none is listed.
    """
    allowed, idle = os.environ.get("VLLM_PLUGINS"), {}
    for distribution, point in plugins.installed():
        if allowed is not None and point.name not in allowed.split(","):
            idle[distribution] = f"VLLM_PLUGINS does not name {point.name!r}"
            continue
        try:
            offered = trials.in_a_fork(lambda: point.load()())  # noqa: B023
        except trials.Refused as refusal:
            idle[distribution] = f"{point.value} raised {refusal}"
            continue
        if not offered:
            idle[distribution] = f"{point.value} returned no platform, so it found no device"
        elif vllm_api.plugin_package() == "vllm" and os.environ.get("VLLM_TARGET_DEVICE") == "cpu":
            idle[distribution] = "under VLLM_TARGET_DEVICE=cpu, vLLM asks no plugin"
    return {} if allowed == "" else idle


def _answer(run_trials: bool) -> Platform:
    idle = _idle_plugins()
    if not current_platform.device_type:
        causes = "; ".join(plugins.not_loaded(idle))
        sys.exit(causes or "it finds no device that this build of it supports")
    found = trials.in_a_fork(_described).but(unloaded_plugins=idle)
    return fitting.tried(found) if run_trials else found


if __name__ == "__main__":
    try:
        Path(sys.argv[1]).write_text(_answer(run_trials="--try" in sys.argv).model_dump_json())
    except trials.Refused as refusal:
        sys.exit(str(refusal))
