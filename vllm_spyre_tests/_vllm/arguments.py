"""Turn an `EngineSpec` into the arguments that the engine's process starts with."""

from pathlib import Path
from typing import Any, TypeVar, cast

from vllm_spyre_tests._base.options import SCRATCH
from vllm_spyre_tests._models import contents, generated, resaved
from vllm_spyre_tests._plan.spec import EngineSpec
from vllm_spyre_tests._processes.machine import memory_for

T = TypeVar("T")
_WORKSPACE_BYTES = 4 * 2**30
"""The bytes on a device besides weights and KV cache: its runtime, activations and graphs."""


def engine_arguments(spec: EngineSpec) -> dict[str, Any]:
    """Return the arguments of `vllm.LLM`. The spec's `engine_args` override the rest.

    A bare start, in which the kit sets no size, mode or dtype, also keeps vLLM's defaults for the
    generation config and for memory.
    """
    model, setup = spec.model, spec.setup
    arguments: dict[str, Any] = {"model": str(spec.folder)}
    if layout := spec.options.saved_as:
        generated.save_again([(spec.folder, layout)])
        arguments |= resaved.engine_args(spec.folder, layout)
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
    """Return `value` with the engine's temporary folder for each `{scratch}`, at any depth."""
    filled: Any = value
    if isinstance(value, dict):
        filled = {key: with_scratch(inner, scratch) for key, inner in value.items()}
    elif isinstance(value, list):
        filled = [with_scratch(inner, scratch) for inner in value]
    elif isinstance(value, str):
        filled = value.replace(SCRATCH, str(scratch))
    return cast(T, filled)


def preparations(spec: EngineSpec, scratch: Path) -> dict[str, Any]:
    """Return the settings that `vllm_api.prepare` applies before the engine starts."""
    forks = spec.backend.forks_engines and "VLLM_WORKER_MULTIPROC_METHOD" not in spec.model.env
    forks &= not (spec.uses_ray or spec.options.no_speedups)
    is_eager = bool(spec.engine_args.get("enforce_eager"))
    return {
        "scratch": str(scratch),
        "folder": spec.folder,  # the model in its usual files
        "hub_cache": spec.hub_cache,
        "ray_workers": spec.ranks if spec.uses_ray else 0,
        "rendezvous": spec.backend.env_rendezvous,  # workers meet at `MASTER_ADDR`
        "on_cpu": spec.backend.hardware == "cpu",
        "forks": forks,  # vLLM forks its workers, and does not spawn them
        "eager_cpu_platform": forks and spec.backend.plugin == "vllm" and is_eager,
        "zeroed_memory": spec.options.zeroed_memory,  # `torch.empty` gives zeros
        "forks_with_images": forks and spec.setup.multimodal,
    }


def _device_memory(spec: EngineSpec) -> int:
    """Estimate the bytes that the engine needs on each device."""
    setup, folder = spec.setup, spec.folder
    # The KV cache is to hold `max_num_seqs` (slots) times `max_model_len` (context) tokens.
    cache = contents.float32_cache_size(folder, setup.shapes.slots * setup.shapes.context)
    size = (contents.float32_size(folder) + cache) // (1 if setup.dtype == "float32" else 2)
    models = 2 if spec.options.speculation == "draft_model" else 1
    return memory_for(models * size // setup.tensor_parallel) + _WORKSPACE_BYTES
