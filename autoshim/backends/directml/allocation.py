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
    return door.allocation(spares.recycling(door.behind(new), records.watch))
