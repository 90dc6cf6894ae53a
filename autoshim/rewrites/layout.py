"""Ops that only move elements."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from autoshim._torch import subclass
from autoshim.backends.base import is_expanded, span
from autoshim.dispatch.implementations import implements
from autoshim.errors import Unservable
from autoshim.rewrites.basics import arange, clone, flatten_around, padded, per_axis, upcast, where, with_size, wrap_dim
from autoshim.rewrites.taps import (
    Taps,
    along_last_axes,
    backward_along_last_axes,
    cpu_arange,
    table,
    unrolled,
    window_count,
)


@implements("roll")
def roll(tensor: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    if not dims:
        return roll(tensor.reshape(-1), shifts, [0]).view(tensor.shape)
    rolled = tensor
    for shift, dim in zip(shifts, dims, strict=True):
        dim = wrap_dim(dim, tensor)
        size = tensor.shape[dim]
        if cut := -shift % size:
            rolled = torch.cat(rolled.split_with_sizes((cut, size - cut), dim)[::-1], dim)
    return clone(tensor) if rolled is tensor else rolled


@table
def _reversed(size: int) -> Taps:
    return Taps(size, cpu_arange(size).flip(0)[:, None])


@implements("flip")
def flip(tensor: Tensor, dims: list[int]) -> Tensor:
    flipped = tensor
    for dim in (wrap_dim(dim, tensor) for dim in dims if tensor.dim()):
        flipped = _reversed(tensor.shape[dim]).apply(flipped, dim)
    return clone(tensor) if flipped is tensor else flipped


@implements("repeat")
def repeat(tensor: Tensor, repeats: list[int]) -> Tensor:
    shape = (1,) * (len(repeats) - tensor.dim()) + tuple(tensor.shape)
    if 0 in repeats:
        return tensor.new_empty([size * times for size, times in zip(shape, repeats, strict=True)])
    tiled = tensor
    for dim, times in reversed(list(enumerate(repeats))):
        if times > 1:
            tiled = clone(tiled.reshape(math.prod(shape[:dim]), 1, -1).expand(-1, times, -1))
            shape = with_size(shape, dim, shape[dim] * times)
    return (clone(tensor) if tiled is tensor else tiled).view(shape)


@implements("channel_shuffle")
def channel_shuffle(tensor: Tensor, groups: int) -> Tensor:
    if tensor.dim() < 3 or groups < 1 or tensor.shape[1] % groups:
        raise Unservable("the channels do not divide into the groups")
    return clone(flatten_around(tensor, 1).unflatten(1, (groups, -1)).transpose(1, 2)).view(tensor.shape)


@implements("unfold_backward")
def unfold_backward(grad: Tensor, input_sizes: list[int], dim: int, size: int, step: int) -> Tensor:
    if not input_sizes:
        return clone(grad).view(())
    dim %= len(input_sizes)
    length, count, overlap = input_sizes[dim], grad.shape[dim], -(-size // step)
    windows = flatten_around(grad, dim).unflatten(2, (-1, size)).transpose(2, 3)
    if overlap > count or step > size:
        return unrolled(length, size, step, 0, 1, count).transposed.apply(windows.flatten(1, 2), 1).view(input_sizes)
    # Overlap-add by skewing. Row j holds the j-th chunk of `step` elements of every window. Padding the rows and
    # reshaping them one shorter shifts row j by j steps, so that a sum over the rows adds the overlaps.
    rows = padded(windows, 2, 0, -size % step).reshape(len(windows), count, overlap, -1).transpose(1, 2)
    rows = padded(rows, 2, 0, overlap).flatten(1, 2)[:, :-overlap].unflatten(1, (overlap, -1))
    sums = upcast(rows).sum(1).view(len(windows), -1, windows.shape[3])
    return padded(sums[:, :length], 1, 0, length - sums.shape[1]).contiguous().view(input_sizes)


def _patches(sizes: list[int], *geometry: list[int]) -> tuple[list[Taps], list[int], list[int]]:
    """Return three [height, width] lists: the unrolled windows' taps, the window counts and the kernel sizes."""
    kernel, dilation, padding, stride = (per_axis(each, 2) for each in geometry)
    axes = list(zip(sizes, kernel, stride, padding, dilation, strict=True))
    counts = [window_count(*each) for each in axes]
    if min(counts) < 1:
        raise Unservable("the kernel does not fit")
    return [unrolled(*each, outputs) for each, outputs in zip(axes, counts, strict=True)], counts, kernel


@implements("im2col")
def im2col(image: Tensor, *geometry: list[int]) -> Tensor:
    tables, (rows, columns), (height, width) = _patches(list(image.shape[-2:]), *geometry)
    patches = along_last_axes(image, tables).view(-1, rows, height, columns, width)
    return patches.permute(0, 2, 4, 1, 3).contiguous().view(*image.shape[:-3], -1, rows * columns)


@implements("col2im")
def col2im(patches: Tensor, output_size: list[int], *geometry: list[int]) -> Tensor:
    tables, (rows, columns), (height, width) = _patches(output_size, *geometry)
    laid_out = patches.reshape(-1, height, width, rows, columns).permute(0, 3, 1, 4, 2)
    return backward_along_last_axes(laid_out.reshape(*patches.shape[:-2], -1, rows * height, columns * width), tables)


def _above_diagonal(matrices: Tensor, diagonal: int) -> Tensor:
    rows, columns = (arange(size, matrices, torch.float32) for size in matrices.shape[-2:])
    return columns - rows.view(-1, 1) > diagonal


@implements("tril")
def tril(tensor: Tensor, diagonal: int) -> Tensor:
    """`tril` by `where`, since multiplying by a mask would turn an infinity into NaN."""
    return where(_above_diagonal(tensor, diagonal), 0, tensor.reshape(-1, *tensor.shape[-2:])).view(tensor.shape)


@implements("triu")
def triu(tensor: Tensor, diagonal: int) -> Tensor:
    return where(_above_diagonal(tensor, diagonal - 1), tensor.reshape(-1, *tensor.shape[-2:]), 0).view(tensor.shape)


def _with_part(tensor: Tensor, source: Tensor, part_of: Callable[[Tensor], Tensor]) -> Tensor:
    try:
        shape = part_of(torch.empty(tensor.shape, device="meta")).shape
    except (IndexError, RuntimeError) as error:
        raise Unservable(f"the tensor has no such part: {error}") from error
    if shape != source.shape:
        raise Unservable("the source does not have the part's shape")
    whole = clone(tensor)
    part_of(whole).copy_(source)
    return whole


@implements("slice_scatter")
def slice_scatter(tensor: Tensor, source: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    return _with_part(tensor, source, lambda whole: torch.ops.aten.slice(whole, dim, start, end, step))


@implements("select_scatter")
def select_scatter(tensor: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    return _with_part(tensor, source, lambda whole: whole.select(dim, index))


@implements("diagonal_scatter")
def diagonal_scatter(tensor: Tensor, source: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    return _with_part(tensor, source, lambda whole: whole.diagonal(offset, dim1, dim2))


@implements("as_strided_scatter")
def as_strided_scatter(
    tensor: Tensor, source: Tensor, size: list[int], stride: list[int], offset: int | None
) -> Tensor:
    # On DirectML, a kernel's offset counts from the tensor's start, and `scattered` counts from the storage's.
    if offset is not None and not is_expanded(tensor.shape, tensor.stride()):
        offset += int(tensor.storage_offset() - subclass.offset_in_kernels(tensor))
    # Not every backend's `as_strided` checks bounds. A stand-in is skipped: its storage's elements have another size.
    nbytes = tensor.untyped_storage().nbytes() if type(tensor) is Tensor else math.inf
    if ((offset or 0) + span(size, stride)) * tensor.itemsize > nbytes:
        raise Unservable("the part is out of bounds for the storage")
    return scattered(tensor, source, size, stride, offset)


def scattered(tensor: Tensor, source: Tensor, size: list[int], stride: list[int], offset: int | None) -> Tensor:
    """`as_strided_scatter` with an offset as `Tensor.storage_offset` counts it. The result has the tensor's layout."""
    if tuple(size) != source.shape:
        raise RuntimeError(f"expected src to have the size of the slice of self, {size}, but got {list(source.shape)}")
    tensor = tensor.clone() if is_expanded(tensor.shape, tensor.stride()) else tensor
    shape, steps, start = tensor.shape, tensor.stride(), int(tensor.storage_offset())
    offset = start if offset is None else offset
    length = max(start + span(shape, steps), offset + span(size, stride))
    whole = tensor.as_strided((length,), (1,), 0).clone()
    whole.as_strided(size, stride, offset).copy_(source)
    return whole.as_strided(shape, steps, start)


def slice_inverse(tensor: Tensor, source: Tensor, *bounds: int | None) -> Tensor:
    """PyTorch's kernel, but with the offset that Python sees, for a backend on which C++ sees another."""
    return tensor.as_strided(source.shape, source.stride(), source.storage_offset())
