"""Slices that take memory for their own elements only, and not for their whole span.

A window copies all that it spans, which for a few columns of a wide matrix is nearly the matrix. Such a slice is a
mirror instead, in which each gap has shrunk to a few elements. A gap never closes, so that `view`, `reshape` and
`contiguous` decide as they do on the CPU.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autoshim._torch import memory
from autoshim.backends.base import span
from autoshim.backends.directml import aliasing, copying, native, regions
from autoshim.backends.directml.mirrors import Mirror
from autoshim.backends.directml.records import locate
from autoshim.backends.directml.regions import Axis, Region

# A window needs no kernel, so a mirror replaces it only if the mirror saves this many elements and a tenth of its
# length.
LEAST_SAVING = 1 << 20
# A mirror is also used if it is this many times smaller and saves this many elements. That suits the columns of a
# table, which may all be alive at once.
LARGE_RATIO, LEAST_SAVING_AT_A_LARGE_RATIO = 16, 1 << 14

#: Callbacks that run before a slice is compacted, which gives it other strides than on the CPU.
on_compaction: list[Callable[[], None]] = []


class Layout(NamedTuple):
    axes: tuple[Axis, ...]  #: The merged axes, outermost first, as (length, stride in the source, stride in the copy).
    stride: tuple[int, ...]  #: The slice's strides in the copy.
    length: int  #: The number of elements in the copy.


class Slice(Mirror):
    """A mirror that holds the source's elements along some axes, with strides of its own."""

    def __init__(self, source: aliasing.Anchor, offset: int, axes: Sequence[Axis], copy: Tensor) -> None:
        size, in_source, self._in_copy = zip(*axes, strict=True)
        super().__init__(source, Region(offset, size, in_source), copy)

    def pull(self) -> None:
        regions.read(self.source.element, self.region, self.copy, self._in_copy)

    def push(self, written: Region) -> Region:
        axes = regions.merged(zip(written.size, written.stride, map(self._steps, written.stride), strict=True))
        size, in_copy, in_source = zip(*axes or [(1, 1, 1)], strict=True)
        part = Region(written.offset, size, in_copy)
        if len(size) < native.MAX_RANK and regions.is_nested(size, in_copy) and self._avoids_the_gaps(part):
            changed = Region(self.region.offset + self._steps(part.offset), size, in_source)
        else:
            part, changed = Region(0, self.region.size, self._in_copy), self.region
        regions.write(self.source.element, changed, aliasing.view(self.copy, part.size, part.stride, part.offset))
        return changed

    def distance(self, in_copy: int) -> int:
        elements, rest = divmod(in_copy, unit := self.copy.itemsize)
        return self._steps(elements) * unit + rest

    def _steps(self, elements: int) -> int:
        return sum(map(operator.mul, self._index(elements), (*self.region.stride, 1)))

    def _index(self, elements: int) -> list[int]:
        """Convert an offset in the copy to an index along each axis, followed by the remainder."""
        index = []
        for step in self._in_copy:
            count, elements = divmod(elements, step)
            index.append(count)
        return [*index, elements]

    def _avoids_the_gaps(self, part: Region) -> bool:
        last = self._index(part.offset)
        for length, step in zip(part.size, part.stride, strict=True):
            last = [so_far + (length - 1) * count for so_far, count in zip(last, self._index(step), strict=True)]
        return all(map(operator.lt, last, (*self.region.size, 1)))


def compact(tensor: Tensor, size: Sequence[int], stride: Sequence[int], shift: int) -> Tensor | None:
    """A compact mirror of the view that starts `shift` elements after `tensor`. None if a window is nearly as small."""
    layout = _layout(tuple(size), tuple(stride))
    if layout is None or not copying.is_movable(tensor):
        return None
    for action in on_compaction:
        action()
    if tensor.is_inference() != torch.is_inference_mode_enabled():
        with memory.inference_mode(tensor.is_inference()):
            return compact(tensor, size, stride, shift)
    copy = native.empty((layout.length,), tensor.dtype, tensor.device)
    Slice(aliasing.anchor_of(tensor), locate(tensor).offset + shift, layout.axes, copy).pull()
    return native.alias(copy, size, layout.stride)


@functools.lru_cache(maxsize=1024)
def _layout(size: tuple[int, ...], stride: tuple[int, ...]) -> Layout | None:
    """The layout of a slice's mirror, or None if a window will do.

    Only sizes and strides may decide it, since autograd repeats a slice on a gradient and expects the same strides.
    """
    spanned = span(size, stride)
    if spanned - math.prod(size) < 1:
        return None
    found = regions.merged(zip(size, stride, stride, strict=True))
    if not found or len(found) >= native.MAX_RANK or not regions.is_nested(*[*zip(*found, strict=True)][:2]):
        return None
    axes: list[Axis] = []
    extent = 1
    for length, step, _ in reversed(found):
        # A view in a wider dtype needs the strides to stay divisible.
        unit = math.gcd(step, 8) if axes or step == 1 else 2
        padded = 1 if step == 1 else (extent // unit + 1) * unit
        axes.insert(0, (length, step, padded))
        extent = length * padded

    def in_copy(step: int) -> int:
        return next((math.ceil(step / old) * new for _, old, new in axes if step >= old), step and 1)

    length = span([axis[0] for axis in axes], [axis[2] for axis in axes])
    saving = spanned - length
    if saving >= (LEAST_SAVING_AT_A_LARGE_RATIO if spanned >= LARGE_RATIO * length else max(LEAST_SAVING, length / 10)):
        return Layout(tuple(axes), tuple(map(in_copy, stride)), length)
    return None
