"""Make a float32 model as noisy as a 16-bit or an FP8 one, with no second copy of its weights."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from vllm_spyre_tests._base.terms import FRACTION_BITS, Precision


@contextlib.contextmanager
def rounding_at_random(model: Any, precision: Precision) -> Iterator[None]:
    """Round the output of each layer, and of each part of a layer. The context starts from seed 0.

    The rounding is stochastic: add a random number to the bits that `precision` lacks, and clear
    them. So two forward passes differ as two implementations do, and neither is biased.
    """
    step = 1 << (FRACTION_BITS["float32"] - FRACTION_BITS[precision])
    generator = torch.Generator().manual_seed(0)

    def rounded(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(rounded, value))
        if not isinstance(value, torch.Tensor) or value.dtype != torch.float32:
            return value
        bits = torch.randint(step, value.shape, generator=generator, dtype=torch.int32)
        return bits.add_(value.view(torch.int32)).bitwise_and_(-step).view(torch.float32)

    def in_int8(_: Any, given: tuple[torch.Tensor]) -> torch.Tensor:
        scale = given[0].abs().amax(-1, keepdim=True).clamp(min=1e-30) / torch.iinfo(torch.int8).max
        return (given[0] / scale + torch.rand(given[0].shape, generator=generator)).floor() * scale

    with contextlib.ExitStack() as hooks:
        for part in _fp8_modules(model)[0] if precision == "int8" else ():
            hooks.enter_context(part.register_forward_pre_hook(in_int8))
        inputs, outputs = _fp8_modules(model) if precision == "float8" else ([], _every_part(model))
        for part in inputs:
            hooks.enter_context(part.register_forward_pre_hook(lambda _, given: rounded(given)))
        for part in outputs:
            hooks.enter_context(part.register_forward_hook(lambda _, __, out: rounded(out)))
        yield


@contextlib.contextmanager
def nudged_rotary_frequencies(model: Any, seed: int) -> Iterator[None]:
    """Move each rotary frequency to a neighbouring float32, as another device's `pow` may."""
    generator = torch.Generator().manual_seed(seed)
    tables = [table for name, table in model.named_buffers() if name.endswith("inv_freq")]
    exact = [table.clone() for table in tables]
    for table in tables:
        factors = 2 * torch.randint(2, table.shape, generator=generator)  # 0 is down, 2 is up
        table.copy_(table.nextafter(table * factors))
    try:
        yield
    finally:
        for table, values in zip(tables, exact, strict=True):
            table.copy_(values)


def _fp8_modules(model: Any) -> tuple[list[Any], list[Any]]:
    """Return the linear layers whose input FP8 rounds, and those whose output goes to the KV cache.
    A quantization scale does not change how FP8 rounds.
    """
    linears = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings()
    }
    cached = [module for name, module in linears.items() if name.endswith(("k_proj", "v_proj"))]
    return list(linears.values()), cached


def _every_part(model: Any) -> list[Any]:
    """Return each layer, and each leaf module other than dropout."""
    parts = []
    for module in model.modules():
        if isinstance(module, torch.nn.ModuleList):
            parts += module
        elif not any(module.children()) and not isinstance(module, torch.nn.Dropout):
            parts.append(module)
    return parts
