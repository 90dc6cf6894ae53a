"""Conversions that the plugin gets wrong or makes on the host. All take a contiguous vector and return a new one."""

from __future__ import annotations

import torch
from torch import Tensor

from autoshim.backends.directml import aliasing, native

_ON_THE_HOST = (torch.bool, torch.uint8)


def is_native(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether the plugin's own copy converts rightly, and on the device."""
    if source == target:
        return True
    if source in _ON_THE_HOST or target in _ON_THE_HOST:
        return False
    # To these it saturates, at least on some devices, where PyTorch wraps. From float64 to float16 it gives garbage.
    return target not in (torch.int8, torch.int16) and (source, target) != (torch.float64, torch.float16)


def convert(vector: Tensor, dtype: torch.dtype) -> Tensor:
    if is_native(vector.dtype, dtype):
        return _cast(vector, dtype)
    if dtype == torch.bool:
        if vector.dtype == torch.float64:  # Compared as float32, a tiny value would be 0. Doubling drops the sign bit.
            bits = reinterpret(vector, torch.int64)
            vector = native.add(bits, bits)
        return native.is_nonzero(vector)
    if vector.dtype == torch.bool:
        wide = dtype if dtype.itemsize >= 4 else torch.int32
        return convert(native.where(vector, *(native.scalar(n, wide, vector.device) for n in (1, 0))), dtype)
    if vector.dtype == torch.uint8:
        signed = _cast(reinterpret(vector, torch.int8), torch.int32)
        return convert(native.bitwise_and(signed, native.scalar(255, torch.int32, vector.device)), dtype)
    if not dtype.is_floating_point:  # The low end of each word.
        return native.alias(reinterpret(_cast(vector, torch.int32), dtype), vector.shape, (4 // dtype.itemsize,))
    return _cast(_cast(vector, torch.float32), dtype)


def _cast(vector: Tensor, dtype: torch.dtype) -> Tensor:
    return vector if vector.dtype == dtype else native.copy(native.empty(vector.shape, dtype, vector.device), vector)


def reinterpret(vector: Tensor, dtype: torch.dtype) -> Tensor:
    """A vector's bytes as another dtype.

    A window reads plain bytes from its parent, once that has been written. So make a window of the new dtype, and then
    exchange its parent's buffer for one that holds the vector. A window cannot start at 0, and reads whole words.
    """
    count, length = len(vector), vector.nbytes // dtype.itemsize
    parent = native.empty((length + 8,), dtype, vector.device)
    window = native.window(parent, (length,), (1,), 1)

    staged = native.alias(native.empty((count + 8,), vector.dtype, vector.device), (count + 1,), (1,))
    native.window(staged, (1,), (1,), 1)  # The plugin counts the writes only to a tensor that has had a window.
    native.concatenate([native.empty((1,), vector.dtype, vector.device), vector], out=staged)
    aliasing.rebind(parent, staged)

    result = native.empty((length,), dtype, vector.device)
    native.copy_bits(result, window)
    return result
