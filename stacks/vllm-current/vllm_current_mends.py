"""What vLLM 0.32.0's CPU backend needs in this stack. vLLM loads it as a general plugin."""

import os
from typing import Any
from unittest import mock


def apply() -> None:
    _mend_the_slot_mapping()
    _mend_the_expansion()
    _allow_async_scheduling()
    _name_a_ray_resource()
    _hide_amx()
    _convolve_with_avx2()
    if os.environ.get("TRITON_INTERPRET") == "1":
        _cut_with_torch()


def _name_a_ray_resource() -> None:
    """The CPU platform names none, and vLLM takes only one that Ray knows as an accelerator."""
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.ray_device_key = "GPU"


def _hide_amx() -> None:
    """vLLM picks AMX kernels by the processor, and this stack has only the AVX2 kernels."""
    import torch

    torch.cpu._is_amx_tile_supported = lambda: False  # noqa: SLF001


def _convolve_with_avx2() -> None:
    """The same holds for a gated delta net's convolution, on a processor that has AVX512-BF16."""
    import torch
    from vllm import _custom_ops
    from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention

    if vars(_custom_ops).pop("causal_conv1d_weight_pack", None):
        hidden = mock.patch.object(torch.cpu, "_is_avx512_bf16_supported", lambda: False)  # noqa: PT008
        gdn_attention._cpu_gdn_attention_nonspec = hidden(gdn_attention._cpu_gdn_attention_nonspec)  # noqa: SLF001


def _cut_with_torch() -> None:
    """Triton's interpreter cannot run vLLM's kernel for top-k and top-p."""
    from vllm.v1.sample.ops import topk_topp_sampler

    topk_topp_sampler.HAS_TRITON = False


def _mend_the_slot_mapping() -> None:
    """Without Triton, the fallback takes an argument that its caller no longer passes."""
    import torch
    from vllm.utils import cpu_triton_utils

    def fill_slots(*arguments: Any, **_: Any) -> None:
        starts, positions, table, _stride, slots, block = arguments[2:8]
        torch.ops._C.compute_slot_mapping_kernel_impl(starts, positions, table, slots, block)  # noqa: SLF001

    cpu_triton_utils._compute_slot_mapping_kernel_impl = fill_slots  # noqa: SLF001


def _mend_the_expansion() -> None:
    """Without Triton, drafts' temperatures and cut-offs are written to a copy, and never arrive."""
    from vllm.utils import cpu_triton_utils

    def expand(output: Any, values: Any, ends: Any, old: int, new: int, *_: Any) -> None:
        counts = ends.diff(prepend=ends.new_zeros(1))
        output.copy_(values.masked_fill(values == old, new).repeat_interleave(counts))

    cpu_triton_utils._expand_kernel_impl = expand  # noqa: SLF001


def _allow_async_scheduling() -> None:
    """The CPU platform always turns it off. Here it stays on if it is asked for by name."""
    from vllm.config import VllmConfig

    plain = VllmConfig.__post_init__
    if getattr(plain, "keeps_async", False):
        return

    def keeping_async(config: Any) -> None:
        asked = config.scheduler_config.async_scheduling
        plain(config)
        if asked:
            config.scheduler_config.async_scheduling = True

    keeping_async.keeps_async = True  # type: ignore[attr-defined]
    VllmConfig.__post_init__ = keeping_async
