"""Allocating the results of warm calls."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from autoshim._torch import door
from autoshim.backends import spares
from autoshim.backends.base import Backend, span
from autoshim.backends.directml import native, records


def allocator(
    size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Like `native.allocator`, but it reuses small buffers. The plugin's allocator searches all of its free blocks."""
    new = native.allocator(size, stride, dtype, device)
    is_small = 0 < span(size, stride) * dtype.itemsize <= spares.MOST_BYTES and len(size) <= native.MAX_RANK
    if not is_small or dtype not in Backend.reusable_dtypes:
        return new
    size, stride = tuple(size), tuple(stride)

    def is_free(spare: Tensor) -> bool:
        # A kernel may have reshaped the result in place, and with it the spare, which has the same record.
        return records.is_alone(spare) and spare.shape == size and native.strides(spare) == stride

    return door.allocation(spares.recycling(door.behind(new), is_free))
