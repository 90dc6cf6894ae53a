"""Exact copies, for any dtype, strides and rank, that reach every alias of their destination."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from autoshim._torch import door, memory
from autoshim._torch.dispatch import Kernel
from autoshim.backends.base import is_expanded, span
from autoshim.backends.directml import aliasing, allocation, converting, native, regions
from autoshim.backends.directml.records import is_window, locate
from autoshim.backends.directml.regions import Region


def copy_(destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """The kernel of `Tensor.copy_`."""
    if 0 in (stride := native.strides(destination)) and destination.numel() and is_expanded(destination.shape, stride):
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a single memory location. "
            "Please clone() the tensor before performing the operation."
        )
    copy(destination, source)
    return destination


def copy(destination: Tensor, source: Tensor) -> None:
    """Copy with the device on one side or both, broadcasting and converting."""
    if source.size() != destination.size():  # A lazy module's parameter refuses `.shape`.
        _require_broadcast(source.size(), destination.size())
    if not destination.numel():
        return
    to, origin = destination.device, source.device
    if to == origin and is_movable(source) and is_movable(destination):
        return _transfer(destination, source)
    host = download(source) if origin.type == native.DEVICE_TYPE else source.cpu()
    if to.type == native.DEVICE_TYPE:
        _upload_into(destination, host)
    else:
        destination.copy_(host)


def _require_broadcast(source: Sequence[int], destination: Sequence[int]) -> None:
    pairs = zip(reversed(source), reversed(destination), strict=False)
    if len(source) > len(destination) or any(have not in (1, want) for have, want in pairs):
        # Repeat the copy on the CPU, to raise PyTorch's own error.
        nothing = torch.empty((), device="cpu")
        torch.empty(tuple(destination), device="cpu").copy_(nothing.expand(tuple(source)))


def download(tensor: Tensor) -> Tensor:
    """A copy on the host."""
    host = torch.empty(0, dtype=tensor.dtype, device="cpu")
    if not tensor.numel():
        return host.new_empty(tensor.shape)
    # Pack a partial view first, since the plugin downloads the whole buffer.
    base = None if is_window(tensor) else memory.base_of(tensor)
    size = span(tensor.shape, native.strides(tensor)) if base is None else base.numel()
    if size > tensor.numel() and is_movable(tensor):
        tensor = packed(tensor, tensor.dtype)
    return native.copy(host, tensor)


def upload(host: Tensor, device: torch.device) -> Tensor:
    """A contiguous copy on the device."""
    result = native.empty(host.shape, host.dtype, device)
    if host.numel():
        native.copy(result, host.resolve_neg())
    return result


def packer(size: Sequence[int], source: torch.dtype, dtype: torch.dtype, device: torch.device) -> Kernel:
    """Return a faster equivalent of `packed` for tensors of one size and dtype."""
    if not converting.is_native(source, dtype) or len(size) > native.MAX_RANK or dtype.itemsize == 8:
        return functools.partial(packed, dtype=dtype)
    allocate = allocation.allocator(size, native.packed_strides(size), dtype, device)
    new, copy, thread = door.behind(allocate), native.unrecorded_copy, door.this_thread
    return lambda tensor: copy(tensor, new()) if thread.recorder is None else native.copy(allocate(), tensor)


def packed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous copy with a buffer of its own."""
    if tensor.numel() and not converting.is_native(tensor.dtype, dtype):
        tensor = _converted(tensor, dtype)
        if tensor.is_contiguous():
            return tensor
    result = native.empty(tensor.shape, dtype, tensor.device)
    if tensor.numel():
        _transfer(result, tensor)
    return result


def _upload_into(destination: Tensor, host: Tensor) -> None:
    host = host.detach().to(destination.dtype).resolve_neg()
    if not is_movable(destination):
        _rewrite_buffer(destination, host)
    # The plugin does not broadcast an upload, except that it spreads a single value over the whole buffer.
    elif 1 < host.numel() == destination.numel() and destination.is_contiguous() and not is_window(destination):
        native.copy(destination, host)
        aliasing.announce_write(destination)
    else:
        _transfer(destination, upload(host, destination.device))


def is_movable(tensor: Tensor) -> bool:
    """Whether kernels can copy the tensor. A device without float64 stores such tensors, but no kernel takes them."""
    return tensor.dtype != torch.float64 or native.has_float64(tensor.device)


def _rewrite_buffer(destination: Tensor, host: Tensor) -> None:
    key, offset, parent = locate(destination)
    buffer = aliasing.whole(destination)
    contents = download(buffer) if buffer.numel() > destination.numel() else host.new_empty(buffer.shape)
    contents.as_strided(destination.shape, native.strides(destination), offset).copy_(host)
    # Upload through the windows' parent, so that they refresh. An upload fills the buffer from its start, whatever the
    # parent's shape.
    anchor = aliasing.anchors.get(key)
    written = memory.tensor_at(parent) if parent else anchor.element if anchor else destination
    native.copy(written if written.is_contiguous() else buffer, contents.view(1, -1))


def _transfer(destination: Tensor, source: Tensor) -> None:
    """Copy within the device, broadcasting and converting."""
    if not converting.is_native(source.dtype, destination.dtype):
        source = _converted(source, destination.dtype)
    if source.shape != destination.shape or source.dim() > native.MAX_RANK or not destination.is_contiguous():
        destination, source = _aligned(destination, source)

    is_wide = destination.itemsize == 8
    too_many_axes = destination.dim() > native.MAX_RANK
    # Scatter into a 64-bit window, which the plugin would write back through float32.
    if (is_wide and is_window(destination)) or (too_many_axes and not destination.is_contiguous()):
        _scatter(destination, packed(source, destination.dtype))
    elif too_many_axes:
        return _transfer(_flat(destination), _gather(source))
    elif is_wide and source.dtype == destination.dtype:
        native.copy_bits(destination, source)
    else:
        native.copy(destination, source)
    if aliasing.has_windows():
        aliasing.announce_write(destination)


def _converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    vector = _flat(tensor if tensor.is_contiguous() else packed(tensor, tensor.dtype))
    return native.view(converting.convert(vector, dtype), tensor.shape)


def _aligned(destination: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """Return views of both tensors with one shape, merging axes if there are more than the kernels support."""
    steps = [0] * (destination.dim() - source.dim())
    steps += [step if length > 1 else 0 for length, step in zip(source.shape, native.strides(source), strict=True)]
    axes = list(zip(destination.shape, native.strides(destination), steps, strict=True))
    # Write an expanded axis of the destination only once.
    axes = [(length if to else 1, to, step) for length, to, step in axes]
    if len(axes) > native.MAX_RANK:
        axes = regions.merged(axes)
    size, to_stride, from_stride = ([axis[field] for axis in axes] for field in range(3))
    return _restrided(destination, size, to_stride), _restrided(source, size, from_stride)


def _restrided(tensor: Tensor, size: Sequence[int], stride: Sequence[int]) -> Tensor:
    # A view of a window costs a copy, so make none that changes nothing.
    axes = zip(size, native.strides(tensor), stride, strict=False)
    if tensor.shape == tuple(size) and all(length == 1 or old == new for length, old, new in axes):
        return tensor
    return aliasing.view(tensor, size, stride)


def _flat(tensor: Tensor) -> Tensor:
    return _restrided(tensor, (span(tensor.shape, native.strides(tensor)),), (1,))


def _gather(source: Tensor) -> Tensor:
    index = regions.positions(Region(0, source.shape, native.strides(source)), source.device)
    return native.gather_into(native.empty(index.shape, source.dtype, source.device), _flat(source), index)


def _scatter(destination: Tensor, values: Tensor) -> None:
    """Store the bits of contiguous values in any view."""
    _, offset, parent = locate(destination)
    buffer = memory.tensor_at(parent) if parent else destination
    regions.write(buffer, Region(offset, destination.shape, native.strides(destination)), values)
    if parent:
        native.copy_bits(buffer, buffer)
