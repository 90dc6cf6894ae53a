"""Reading and writing part of a buffer in place, at a cost that does not grow with the gaps in that part.

A kernel binds a buffer only from its start. To reach a region at an offset, the buffer is viewed with an extra leading
axis of size 2 whose stride is that offset. The region is then index 1 of that axis, which `gather` and `scatter` can
select. Both keep every bit of any dtype.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autoshim.backends.base import merged_axes, span
from autoshim.backends.directml import native

#: A length, and the axis's stride in each of two tensors.
Axis = tuple[int, int, int]


class Region(NamedTuple):
    """Where a view lies in its buffer, in elements."""

    offset: int
    size: Sequence[int]
    stride: Sequence[int]

    def may_overlap(self, other: Region) -> bool:
        """Whether two regions may share an element. They cannot if their spans, or their columns, are disjoint."""
        if self.offset >= other.end() or other.offset >= self.end():
            return False
        for row in self.stride:
            if row > 1:
                (start, end), (other_start, other_end) = self._within(row), other._within(row)
                if max(end, other_end) <= row and (end <= other_start or other_end <= start):
                    return False
        return True

    def end(self) -> int:
        return self.offset + span(self.size, self.stride)

    def _within(self, row: int) -> tuple[int, int]:
        start = self.offset % row
        return start, start + span(self.size, [step % row for step in self.stride])


def merged(axes: Iterable[Axis]) -> list[Axis]:
    """Sort axes by the first tensor's stride, outermost first, and merge them. Size 1 and stride 0 are dropped."""
    moving = sorted((axis for axis in axes if axis[0] > 1 and axis[1]), key=lambda axis: -axis[1])
    return merged_axes(moving)  # type: ignore[return-value]


def is_nested(size: Sequence[int], stride: Sequence[int]) -> bool:
    """Whether each stride exceeds the span of the axes with smaller strides, as DirectML requires of an output."""
    inner = 1
    for step, length in sorted(zip(stride, size, strict=True)):
        if length > 1 and step < inner:
            return False
        inner += (length - 1) * step
    return True


def read(buffer: Tensor, region: Region, into: Tensor, stride: Sequence[int]) -> None:
    """Copy a region of at most four axes to the start of another buffer, with these strides. It takes one kernel."""
    planes = native.alias(buffer, (2, *region.size), (region.offset, *region.stride))
    # For an output with a stride of 0, even on an axis of length 1, the plugin would make a temporary.
    plane = native.alias(into, (1, *region.size), (region.size[0] * stride[0], *stride))
    native.gather_into(plane, planes, _second_plane(region.size, buffer))


def write(buffer: Tensor, region: Region, values: Tensor) -> None:
    """Write `values` to a region of a buffer.

    `values` is read from the start of its own buffer, and must be contiguous if it has more than four axes.
    """
    axes = merged(zip(region.size, region.stride, native.strides(values), strict=True)) or [(1, 1, 1)]
    size, to, steps = zip(*axes, strict=True)
    offset, has_few_axes = region.offset, len(axes) < native.MAX_RANK
    row = offset + span(size[-1:], to[-1:])
    if has_few_axes and not offset and is_nested(size, to):
        native.copy_bits(native.alias(buffer, size, to), native.alias(values, size, steps))
    elif has_few_axes and is_nested((2, *size), (offset, *to)):
        plane = native.alias(values, (1, *size), (0, *steps))
        native.scatter_in_place(buffer, (2, *size), (offset, *to), 0, _second_plane(size, buffer), plane)
    elif has_few_axes and is_nested(rows := (*size[:-1], row), row_stride := (*to[:-1], 1)):
        columns = positions(Region(offset, size[-1:], to[-1:]), buffer.device)
        index = native.alias(columns, size, (*[0] * (len(size) - 1), columns.stride(0)))
        native.scatter_in_place(buffer, rows, row_stride, len(size) - 1, index, native.alias(values, size, steps))
    else:
        if not values.is_contiguous():
            region, packed = Region(offset, size, to), native.empty(size, values.dtype, values.device)
            native.copy_bits(packed, native.alias(values, size, steps))
            values = packed
        flat = native.alias(values, (math.prod(region.size),), (1,))
        native.scatter_in_place(buffer, (region.end(),), (1,), 0, positions(region, buffer.device), flat)


def _second_plane(size: Sequence[int], like: Tensor) -> Tensor:
    return native.alias(native.constant(1, torch.int32, like.device), (1, *size), (0,) * (len(size) + 1))


def positions(region: Region, device: torch.device) -> Tensor:
    """The index of each element in the buffer, in row-major order."""
    dtype = torch.int32 if region.end() < 2**31 else torch.int64
    axes = [(length, step) for length, step in zip(region.size, region.stride, strict=True) if length > 1]
    (length, step), *inner = axes or [(1, 1)]
    result = native.sequence(region.offset, step, length, dtype, device)
    for length, step in inner:
        columns, size = native.sequence(0, step, length, dtype, device), (len(result), length)
        rows = native.alias(result, size, (result.stride(0), 0))
        result = native.view(native.add(rows, native.alias(columns, size, (0, columns.stride(0)))), (-1,))
    return result
