"""`resize_`. A buffer cannot grow, so the tensor moves to a new buffer, and the old buffer becomes a mirror of it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from autoshim._torch import memory
from autoshim.backends.base import span
from autoshim.backends.directml import aliasing, mirrors, native, records, reinterpreting
from autoshim.backends.directml.slicing import Slice


def resize(tensor: Tensor, size: Sequence[int]) -> None:
    if tensor.shape == tuple(size):
        return
    if min(size, default=0) < 0:
        raise RuntimeError(f"Trying to create tensor with negative dimension {min(size)}: {list(size)}")
    aliasing.rebind(tensor, _resized(tensor, size))
    memory.forbid_stale_replay(tensor)


def _resized(tensor: Tensor, size: Sequence[int]) -> Tensor:
    count, stride = math.prod(size), native.packed_strides(size)
    # Reading a buffer's size is slow, so skip it when shrinking, and for a new empty `out=`.
    if count <= span(tensor.shape, native.strides(tensor)) and not mirrors.is_mirrored(tensor):
        return aliasing.view(tensor, size, stride)
    with memory.inference_mode(tensor.is_inference()):
        if not tensor.numel() and not records.is_window(tensor) and records.holders(tensor) == 1:
            return native.empty(size, tensor.dtype, tensor.device)
        storage, offset = reinterpreting.storage_of(tensor), mirrors.origin(tensor)[1].offset
        if offset + count > len(storage):
            storage = _grown(storage, offset + count)
        return aliasing.view(storage, size, stride, offset)


def _grown(storage: Tensor, length: int) -> Tensor:
    if mirrors.is_mirrored(storage):
        raise RuntimeError("On DirectML, a view in another dtype cannot outgrow its base. Resize a clone of it.")
    grown = native.empty((length,), storage.dtype, storage.device)
    if kept := len(storage):
        native.copy_bits(native.alias(grown, (kept,), (1,)), storage)
        Slice(aliasing.anchor_of(grown), 0, [(kept, 1, 1)], storage)
    return grown
