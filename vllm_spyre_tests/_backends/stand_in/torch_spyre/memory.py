"""A tensor on the device has only sizes and strides. Its storage points to a tensor on the host.

The host holds a float16 tensor in float32, rounded to DLFloat16. That is the card's 16-bit format,
which has 9 fraction bits and 6 exponent bits. So a value of a million is finite here, as on a card,
until it is copied to the CPU.
"""

import numpy as np
import torch

DEVICE_TYPE = "spyre"
CPU_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
_HOST_DTYPES = {torch.float16: torch.float32}
_STEP = 1 << (23 - 9)
"""In the bits of a float32, neighbouring DLFloat16 numbers are this far apart."""
_TOO_LARGE = 2.0**33
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset.redispatch


def host_dtype(dtype: torch.dtype) -> torch.dtype:
    return _HOST_DTYPES.get(dtype, dtype)


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return the numbers of a tensor on the device. A write to the result changes that tensor."""
    numbers = tensor.untyped_storage().numbers
    return numbers.as_strided(tensor.size(), tensor.stride(), tensor.storage_offset())


def on_device(numbers: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor on the device that takes over these numbers, with no copy."""
    tensor, host = torch._C._acc.create_empty_tensor((), dtype), numbers.untyped_storage()
    size = host.nbytes() // numbers.itemsize * dtype.itemsize
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), tensor.device, size)
    storage.numbers = numbers
    _set_storage(
        CPU_KERNEL, tensor, storage, numbers.storage_offset(), numbers.size(), numbers.stride()
    )
    return tensor


def round_in_place(numbers: torch.Tensor) -> None:
    """Round float32 to DLFloat16: to nearest, with ties away from zero, and to infinity on overflow."""
    values = numbers.numpy()
    # Nearly every tensor is within range, which one fast pass can show.
    before = None if np.vdot(values, values) < _TOO_LARGE**2 else values.copy()
    bits = values.view(np.int32)
    bits += _STEP // 2
    bits &= -_STEP
    if before is not None:
        np.multiply(before, np.inf, out=values, where=~(abs(before) < _TOO_LARGE))
