"""`view(dtype)`. One buffer cannot serve two dtypes, so the view is a mirror."""

from __future__ import annotations

import torch
from torch import Tensor

from autoshim._torch import memory
from autoshim.backends.base import span
from autoshim.backends.directml import aliasing, converting, mirrors, native, regions, slicing
from autoshim.backends.directml.records import locate
from autoshim.backends.directml.regions import Region


class _Reinterpreted(mirrors.Mirror):
    """A mirror that holds the bytes of a contiguous range of its source, in another dtype."""

    def __init__(self, source: aliasing.Anchor, region: Region, copy: Tensor) -> None:
        super().__init__(source, region, copy)
        self._length = len(copy)

    def pull(self) -> None:
        fresh = converting.reinterpret_part(self.source.element, self.region, self.copy.dtype)
        native.copy_bits(self._vector(), fresh)

    def push(self, written: Region) -> Region:
        source = self.source.element
        regions.write(source, self.region, converting.reinterpret(self._vector(), source.dtype))
        return self.region

    def _vector(self) -> Tensor:
        return native.alias(self.copy, (self._length,), (1,))


def view_as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == tensor.dtype:
        return aliasing.view(tensor, tensor.shape, native.strides(tensor))
    # This raises PyTorch's own error for an invalid view.
    shape = _geometry(mirrors.origin(tensor)[1], tensor.dtype, dtype).shape
    with memory.inference_mode(tensor.is_inference()):
        if not tensor.numel():
            return native.empty(shape, dtype, tensor.device)
        compact = slicing.compact(tensor, tensor.shape, native.strides(tensor), 0)
        tensor = tensor if compact is None else compact
        source, stride = aliasing.anchor_of(tensor), native.strides(tensor)
        stretch = Region(locate(tensor).offset, (span(tensor.shape, stride),), (1,))
        copy = converting.reinterpret_part(source.element, stretch, dtype)
        _Reinterpreted(source, stretch, copy)
        steps = [max(step * tensor.itemsize // dtype.itemsize, bool(step)) for step in stride]
        return native.alias(copy, shape, [*steps[:-1], 1] if dtype.itemsize != tensor.itemsize else stride)


def _geometry(region: Region, dtype: torch.dtype, other: torch.dtype) -> Tensor:
    storage = torch.empty(region.end(), dtype=dtype, device="meta")
    return storage.as_strided(region.size, region.stride, region.offset).view(other)


def storage_of(tensor: Tensor) -> Tensor:
    """A 1-D view, in the tensor's dtype, of everything that would be the tensor's storage on the CPU."""
    storage = aliasing.whole(mirrors.origin(tensor)[0])
    if storage.dtype == tensor.dtype:
        return storage
    length = storage.nbytes // tensor.itemsize * tensor.itemsize // storage.itemsize
    return view_as_dtype(aliasing.view(storage, (length,), (1,)), tensor.dtype)
