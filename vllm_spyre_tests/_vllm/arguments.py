"""From an engine spec to what its process is told."""

from pathlib import Path
from typing import Any, TypeVar, cast

from vllm_spyre_tests._base.options import SCRATCH
from vllm_spyre_tests._models import contents
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._processes.machine import memory_for

T = TypeVar("T")
_WORKSPACE = 4 * 2**30
"""What a device holds besides weights and cache: its runtime, activations and graphs."""


def engine_arguments(spec: EngineSpec) -> dict[str, Any]:
    """For `vllm.LLM`. The spec's `engine_args` override the rest."""
    model, setup = spec.model, spec.setup
    arguments: dict[str, Any] = {"model": str(spec.folder)}
    if not setup.bare:
        arguments["generation_config"] = "vllm"
    if model.trust_remote_code:
        arguments["trust_remote_code"] = True
    if spec.executor:
        arguments["tensor_parallel_size"] = setup.tensor_parallel
        arguments["distributed_executor_backend"] = spec.executor
    for feature in spec.features:
        arguments |= feature.engine_arguments(spec)
    if not setup.bare:
        arguments |= spec.backend.memory_args(_device_memory(spec))
    return arguments | spec.engine_args


def with_scratch(value: T, scratch: Path) -> T:
    """With that folder in place of each `SCRATCH`, at any depth."""
    filled: Any = value
    if isinstance(value, dict):
        filled = {key: with_scratch(inner, scratch) for key, inner in value.items()}
    elif isinstance(value, list):
        filled = [with_scratch(inner, scratch) for inner in value]
    elif isinstance(value, str):
        filled = value.replace(SCRATCH, str(scratch))
    return cast(T, filled)


def preparations(spec: EngineSpec, scratch: Path) -> dict[str, Any]:
    """For `vllm_api.prepare`."""
    forks = spec.backend.forks_engines and "VLLM_WORKER_MULTIPROC_METHOD" not in spec.model.env
    forks &= not spec.uses_ray
    return {
        "scratch": str(scratch),
        "ray_workers": spec.ranks if spec.uses_ray else 0,
        "rendezvous": spec.backend.env_rendezvous,
        "forks": forks,
        "zeroed_memory": spec.options.zeroed_memory,
        "forks_with_images": forks and spec.setup.multimodal,
    }


def _device_memory(spec: EngineSpec) -> int:
    setup, folder = spec.setup, spec.folder
    cache = contents.float32_cache_size(folder, setup.shapes.slots * setup.shapes.context)
    size = (contents.float32_size(folder) + cache) // (1 if setup.dtype == "float32" else 2)
    models = 2 if spec.options.speculation == "draft_model" else 1
    return memory_for(models * size // setup.tensor_parallel) + _WORKSPACE
