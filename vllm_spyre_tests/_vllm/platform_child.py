"""The process that asks vLLM about its platform, and writes the answer to the file that it is given."""

import contextlib
import importlib.metadata
import sys
from pathlib import Path
from typing import Any, get_args

import torch
from vllm.platforms import current_platform

from vllm_spyre_tests._backends.platform import Platform
from vllm_spyre_tests._base.terms import Dtype

_BLOCKS = (16, 32, 64, 128, 256)


def _answer() -> Platform:
    if not current_platform.device_type:
        sys.exit("it finds no device that this build of it supports")
    kind = type(current_platform)
    package = kind.__module__.partition(".")[0]
    supported = current_platform.supported_dtypes
    return Platform(
        name=f"{kind.__module__}.{kind.__name__}",
        distribution=importlib.metadata.packages_distributions().get(package, [package])[0],
        hardware=_hardware(),
        devices=_optional("device_count") or 1,
        device_variable=current_platform.device_control_env_var,
        memory=_optional("get_device_total_memory") or 0,
        dtypes=tuple(name for name in get_args(Dtype) if getattr(torch, name) in supported),
        blocks=tuple(size for size in _BLOCKS if _takes_blocks_of(size, supported[0])),
        has_lora=bool(_optional("get_punica_wrapper")),
    )


def _hardware() -> str:
    if current_platform.is_cpu():
        return "cpu"
    if current_platform.is_cuda_alike() or current_platform.is_xpu():
        return "gpu"
    words = (current_platform.device_name, current_platform.device_type, "accelerator")
    return str(next(word for word in words if word != "cpu"))  # some pose as the CPU to torch


def _optional(method: str) -> Any:
    """A platform leaves out what it has no use for, in more ways than one."""
    with contextlib.suppress(Exception):
        return getattr(current_platform, method)()
    return None


def _takes_blocks_of(size: int, dtype: Any) -> bool:
    with contextlib.suppress(Exception):
        from vllm.config import CacheConfig, VllmConfig, set_current_vllm_config
        from vllm.v1.attention.selector import get_attn_backend

        config = VllmConfig(cache_config=CacheConfig(block_size=size))
        with set_current_vllm_config(config):
            attention = get_attn_backend(head_size=64, dtype=dtype, kv_cache_dtype=None)
            return bool(
                config.cache_config.block_size == size and attention.supports_block_size(size)
            )
    return False


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(_answer().model_dump_json())
