"""Conversions that the plugin gets wrong or makes on the host. All take a contiguous vector and return a new one."""

from __future__ import annotations

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch
from autoshim.backends.directml import aliasing, native
from autoshim.backends.directml.regions import Region

_remainder = dispatch.backend_kernel(ops.get("remainder.Tensor_out").overload, "PrivateUse1")

_ON_THE_HOST = (torch.bool, torch.uint8)
_MARGIN = 8  # Spare elements at the end of a buffer, since a window reads whole 4-byte words.


def is_native(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether the plugin's own copy converts rightly, and on the device."""
    if source == target or (source, target) == (torch.int8, torch.int16):
        return True
    if source in _ON_THE_HOST or target in _ON_THE_HOST:
        return False
    # The plugin saturates to int8 and int16 on some devices, where PyTorch wraps. From float64 to float16 it gives
    # garbage.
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
        return convert(native.where(vector, *(native.constant(n, wide, vector.device) for n in (1, 0))), dtype)
    if {vector.dtype, dtype} == {torch.uint8, torch.int8}:
        return reinterpret(vector, dtype)
    if vector.dtype == torch.uint8:
        if dtype in (torch.float16, torch.float32):
            signed = _cast(reinterpret(vector, torch.int8), dtype)
            return _remainder(signed, native.constant(256, dtype, vector.device), out=signed)
        wide = torch.int16 if dtype == torch.int16 else torch.int32
        signed = _cast(reinterpret(vector, torch.int8), wide)
        return _cast(native.bitwise_and_(signed, native.constant(255, wide, vector.device)), dtype)
    if not dtype.is_floating_point:  # Keep the low bytes of each element, which wraps as PyTorch does.
        words = vector if vector.dtype == torch.int16 else _cast(vector, torch.int32)
        return native.alias(reinterpret(words, dtype), vector.shape, (words.itemsize // dtype.itemsize,))
    return _cast(_cast(vector, torch.float32), dtype)


def _cast(vector: Tensor, dtype: torch.dtype) -> Tensor:
    return vector if vector.dtype == dtype else native.copy(native.empty(vector.shape, dtype, vector.device), vector)


def reinterpret(vector: Tensor, dtype: torch.dtype) -> Tensor:
    """Copy a vector's bytes into a new vector of another dtype.

    Only a window copies raw bytes, and a window cannot start at element 0, so the vector is first staged at offset 1.
    """
    count, length, device = len(vector), vector.nbytes // dtype.itemsize, vector.device
    staged = native.alias(native.empty((count + _MARGIN,), vector.dtype, device), (count + 1,), (1,))
    parts = [native.alias(native.zero(vector.dtype, device), (1,), (1,)), vector]
    if native.has_hooks():
        return native.copy_bytes(native.concatenate(parts, out=staged), 1, length, dtype)

    # Make a window of the new dtype, then rebind its parent to the staged bytes. The window copies them when it sees
    # that its parent was written.
    parent = native.empty((length + _MARGIN,), dtype, device)
    window = native.window(parent, (length,), (1,), 1)
    native.window(staged, (1,), (1,), 1)  # The plugin tracks writes only to a tensor that has had a window.
    native.concatenate(parts, out=staged)
    aliasing.rebind(parent, staged)
    result = native.empty((length,), dtype, device)
    native.copy_bits(result, window)
    return result


def reinterpret_part(buffer: Tensor, stretch: Region, dtype: torch.dtype) -> Tensor:
    """The bytes of a contiguous region as another dtype."""
    if stretch.offset and native.has_hooks():
        return native.copy_bytes(buffer, stretch.offset, stretch.size[0] * buffer.itemsize // dtype.itemsize, dtype)
    return reinterpret(aliasing.view(buffer, stretch.size, (1,), stretch.offset), dtype)
