"""The plugin describes a tensor's layout on the card with these. The stand-in ignores layouts."""

from types import SimpleNamespace

import torch

_BYTES_IN_A_STICK = 128

SpyreTensorLayout = SimpleNamespace


def get_elem_in_stick(dtype: torch.dtype) -> int:
    return int(_BYTES_IN_A_STICK // dtype.itemsize)


def get_device_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype
