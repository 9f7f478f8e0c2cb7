"""The arguments of `vllm.LLM` that depend on a model's files."""

from pathlib import Path
from typing import Any

from vllm_spyre_tests._models import adapters, contents, variants
from vllm_spyre_tests._runs.references import memory_for
from vllm_spyre_tests._runs.targets import Target

_DRAFT_LENGTH = 3
_WORKSPACE = 4 * 2**30
"""What a device holds besides weights and cache: its runtime, activations and graphs."""


def engine_arguments(target: Target, folder: Path) -> dict[str, Any]:
    """With the target's own, which come first."""
    model, setup = target.model, target.setup
    arguments: dict[str, Any] = {"model": str(folder), "generation_config": "vllm"}
    if model.trust_remote_code:
        arguments["trust_remote_code"] = True
    if target.executor:
        arguments["tensor_parallel_size"] = setup.tensor_parallel
        arguments["distributed_executor_backend"] = target.executor
    if model.adapters and target.engine_args.get("enable_lora"):
        arguments["max_lora_rank"] = adapters.rank_to_allow([*map(Path, model.adapters)])
    if method := target.options.speculation:
        arguments["speculative_config"] = _speculation(method, folder)
    memory = target.backend.memory_args(_device_memory(target, folder))
    return {**arguments, **memory, **target.engine_args}


def _speculation(method: str, folder: Path) -> dict[str, Any]:
    config = {"method": method, "num_speculative_tokens": _DRAFT_LENGTH}
    if method == "ngram":
        return config | {"prompt_lookup_min": 1, "prompt_lookup_max": 3}
    return config | {"model": str(variants.draft_of(folder))}


def _device_memory(target: Target, folder: Path) -> int:
    setup = target.setup
    cache = contents.float32_cache_size(folder, setup.shapes.slots * setup.shapes.context)
    size = (contents.float32_size(folder) + cache) // (1 if setup.dtype == "float32" else 2)
    models = 2 if target.options.speculation == "draft_model" else 1
    return memory_for(models * size // setup.tensor_parallel) + _WORKSPACE
