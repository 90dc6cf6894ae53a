"""Pooling at any rank. A window's mean and its maximum can both be computed one axis at a time."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.errors import Unservable
from autoshim.rewrites.accumulation import accumulate, neutral
from autoshim.rewrites.basics import (
    EXACT_IN_FLOAT32,
    clone,
    flatten_around,
    is_integer,
    joined,
    per_axis,
    upcast,
    with_size,
)
from autoshim.rewrites.indexing import scatter_3d
from autoshim.rewrites.taps import (
    Taps,
    along_last_axes,
    backward_along_last_axes,
    cpu_arange,
    table,
    window_count,
    windows,
)


@table
def _adaptive(size: int, outputs: int) -> Taps:
    if not outputs:
        raise Unservable("the result is empty")
    at = cpu_arange(outputs)[:, None]
    start, end = at * size // outputs, -(-(at + 1) * size // outputs)
    index = start + cpu_arange(int((end - start).max()))
    return Taps(size, torch.where(index < end, index, size), (index < end) / (end - start).double())


def _adaptive_tables(image: Tensor, output_size: list[int]) -> list[Taps]:
    return [_adaptive(*axis) for axis in zip(image.shape[-len(output_size) :], output_size, strict=True)]


@implements("_adaptive_avg_pool2d", "_adaptive_avg_pool3d", "adaptive_avg_pool2d", "adaptive_avg_pool3d")
def adaptive_avg_pool(image: Tensor, output_size: list[int]) -> Tensor:
    # The pool is the identity, as in VGG and AlexNet at their usual size.
    if list(image.shape[-len(output_size) :]) == output_size:
        return clone(image)
    return along_last_axes(image, _adaptive_tables(image, output_size))


@implements("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def adaptive_avg_pool_backward(grad: Tensor, image: Tensor) -> Tensor:
    if grad.shape == image.shape:
        return clone(grad)
    # Axis -3 is the depth in 3-D and the channels in 2-D. It is pooled only if its size changes.
    sizes = list(grad.shape[-2:] if grad.shape[-3] == image.shape[-3] else grad.shape[-3:])
    return backward_along_last_axes(grad, _adaptive_tables(image, sizes))


def _geometry(
    image: Tensor, rank: int, kernel: list[int], stride: list[int], padding: list[int], dilation: list[int], ceil: bool
) -> list[tuple[int, ...]]:
    """For each axis, the arguments of `windows`."""
    settings = (per_axis(each, rank) for each in (kernel, stride or kernel, padding, dilation))
    return [(*axis, window_count(*axis, ceil_mode=ceil)) for axis in zip(image.shape[-rank:], *settings, strict=True)]


@table
def _averaging(geometry: tuple[int, ...], count_include_pad: bool, divisor: float | None) -> Taps:
    taps = windows(*geometry)
    size, kernel, stride, padding, _, outputs = geometry
    if divisor is not None:
        divisors = torch.full((outputs,), divisor, dtype=torch.float64, device="cpu")
    elif count_include_pad:
        divisors = (size + 2 * padding - cpu_arange(outputs) * stride).clamp(max=kernel)
    else:
        divisors = (taps.index < size).sum(1)
    return Taps(size, taps.index, (1 / divisors.double())[:, None].expand(taps.index.shape))


@table
def _without_padding(*geometry: int) -> Taps:
    """Windows whose padding repeats their first element inside the image, so that padding never wins a tie."""
    taps = windows(*geometry)
    first = taps.index.amin(1, keepdim=True)
    return Taps(taps.size, torch.where(taps.index < taps.size, taps.index, first))


def _maxima(image: Tensor, tables: list[Taps]) -> tuple[Tensor, Tensor]:
    """Each window's maximum and its flat index in the image.

    Reducing the last axis first makes the first of equal values win.
    """
    if image.dtype == torch.bool or math.prod(image.shape[-len(tables) :]) > EXACT_IN_FLOAT32:
        raise Unservable("it is for numbers, and counts places in float32")
    places, stride = image, 1
    for dim, taps in reversed(list(enumerate(tables, image.dim() - len(tables)))):
        shape, maxima, origins = with_size(image.shape, dim, len(taps.index)), [], []
        for candidates, index, _ in taps.gathered(image, dim, neutral("amax", image.dtype), copies=4):
            winner = candidates.argmax(2, keepdim=True)
            maxima.append(candidates.gather(2, winner))
            along = index.view(*candidates.shape[1:3], 1).expand(candidates.shape).gather(2, winner).squeeze(2)
            place = along.float()
            if dim < image.dim() - 1:
                place.mul_(stride).add_(flatten_around(places, dim).gather(1, along))
            origins.append(place)
        image, places, stride = joined(maxima, 1).view(shape), joined(origins, 1).view(shape), stride * taps.size
    return image, places.long()


@implements("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(image: Tensor, output_size: list[int]) -> tuple[Tensor, Tensor]:
    return _maxima(image, _adaptive_tables(image, output_size))


def _register(rank: int) -> None:
    def averaging(
        image: Tensor,
        kernel: list[int],
        stride: list[int],
        padding: list[int],
        ceil_mode: bool,
        count_include_pad: bool,
        divisor: int | None,
    ) -> list[Taps]:
        if not image.is_floating_point() or divisor == 0:
            raise Unservable("integers are divided once, at the end, and nothing by zero")
        divisors = [divisor] + [divisor and 1] * (rank - 1)
        axes = _geometry(image, rank, kernel, stride, padding, [1], ceil_mode)
        return [_averaging(axis, count_include_pad, each) for axis, each in zip(axes, divisors, strict=True)]

    @implements(f"avg_pool{rank}d")
    def avg_pool(image: Tensor, *settings: Any) -> Tensor:
        return along_last_axes(image, averaging(image, *settings))

    @implements(f"avg_pool{rank}d_backward")
    def avg_pool_backward(grad: Tensor, image: Tensor, *settings: Any) -> Tensor:
        return backward_along_last_axes(grad, averaging(image, *settings))

    @implements(f"max_pool{rank}d_with_indices")
    def max_pool(image: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
        if is_integer(image) and image.is_signed() and image.stride(-rank - 1) < image.stride(-1):
            raise Unservable("with channels last, the CPU of torch 2.4 has other answers for negative integers")
        return _maxima(image, [_without_padding(*axis) for axis in _geometry(image, rank, *settings)])

    @implements(f"max_pool{rank}d_with_indices_backward", f"adaptive_max_pool{rank}d_backward")
    def max_pool_backward(grad: Tensor, image: Tensor, *settings_then_places: Any) -> Tensor:
        places = settings_then_places[-1]
        planes, area = math.prod(image.shape[:-rank]), math.prod(image.shape[-rank:])
        return accumulate(upcast(grad).reshape(planes, -1, 1), places.reshape(planes, -1, 1), area).view(image.shape)

    @implements(f"max_unpool{rank}d")
    def max_unpool(values: Tensor, places: Tensor, output_size: list[int], *settings: Any) -> Tensor:
        planes = math.prod(values.shape[:-rank])
        blank = values.new_zeros((planes, math.prod(output_size), 1))
        unpooled = scatter_3d(blank, places.reshape(planes, -1, 1), values.reshape(planes, -1, 1))
        return unpooled.view(*values.shape[:-rank], *output_size)


_register(2)
_register(3)
