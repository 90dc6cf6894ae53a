"""`interpolate` in every mode and at every rank, as one table of taps for each axis."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.errors import Unservable
from autoshim.rewrites.taps import Taps, along_last_axes, backward_along_last_axes, cpu_arange, table


def _step(size: int, outputs: int, scale: float | None, aligned: bool, dtype: torch.dtype) -> Tensor:
    """The distance between outputs in input pixels.

    It is rounded as in PyTorch, since that decides the nearest pixel.
    """
    if aligned:
        step = (size - 1) / (outputs - 1) if outputs > 1 else 0
    else:
        step = 1 / scale if scale and scale > 0 else size / outputs
    return torch.tensor(step, dtype=dtype, device="cpu")


def _sources(size: int, outputs: int, scale: float | None, aligned: bool, dtype: torch.dtype) -> Tensor:
    step, at = _step(size, outputs, scale, aligned, dtype), cpu_arange(outputs, dtype)[:, None]
    return step * at if aligned else step * (at + 0.5) - 0.5


@table
def _nearest(size: int, outputs: int, scale: float | None, dtype: torch.dtype, offset: float = 0) -> Taps:
    source = _step(size, outputs, scale, False, torch.float32) * (cpu_arange(outputs, torch.float32) + offset)
    return Taps(size, source.long().clamp(max=size - 1)[:, None])


@table
def _linear(size: int, outputs: int, scale: float | None, dtype: torch.dtype, aligned: bool) -> Taps:
    if size == outputs:
        return Taps(size, cpu_arange(size)[:, None])
    source = _sources(size, outputs, scale, aligned, dtype).clamp(min=0)
    left = source.floor().clamp(max=size - 1)
    share = (source - left).clamp(0, 1)
    return Taps(size, (left.long() + cpu_arange(2)).clamp(max=size - 1), torch.cat([1 - share, share], 1))


def cubic_near(distance: Tensor, a: float = -0.75) -> Tensor:
    """Keys's cubic kernel for distances up to 1."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def cubic_far(distance: Tensor, a: float = -0.75) -> Tensor:
    """Keys's cubic kernel for distances from 1 to 2."""
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


def _cubic_kernel(distance: Tensor, a: float) -> Tensor:
    return torch.where(distance < 1, cubic_near(distance, a), cubic_far(distance, a) * (distance < 2))


@table
def _cubic(size: int, outputs: int, scale: float | None, dtype: torch.dtype, aligned: bool) -> Taps:
    source = _sources(size, outputs, scale, aligned, dtype)
    left = source.floor().clamp(max=size - 1)
    offsets = cpu_arange(4) - 1
    distance = ((source - left).clamp(0, 1) - offsets).abs()
    return Taps(size, (left.long() + offsets).clamp(0, size - 1), _cubic_kernel(distance, -0.75))


@table
def _antialiased(size: int, outputs: int, scale: float | None, dtype: torch.dtype, aligned: bool, radius: int) -> Taps:
    """The taps of an antialiased resize, whose filter is stretched to cover all the inputs of one output."""
    if size == outputs:
        return Taps(size, cpu_arange(size)[:, None])
    step = _step(size, outputs, scale, aligned, dtype)
    stretch = step.clamp(min=1)
    centre, reach = step * (cpu_arange(outputs, dtype)[:, None] + 0.5), radius * stretch
    index = (centre - reach + 0.5).long().clamp(min=0) + cpu_arange(2 * math.ceil(reach) + 1)
    inside = index < (centre + reach + 0.5).long().clamp(max=size)
    distance = ((index - centre + 0.5) / stretch).abs()
    weight = inside * ((1 - distance).clamp(min=0) if radius == 1 else _cubic_kernel(distance, -0.5))
    total = weight.sum(1, keepdim=True)
    return Taps(size, torch.where(inside, index, size), weight / torch.where(total == 0, 1, total))


def _register(name: str, rank: int, build: Callable[..., Taps]) -> None:
    def tables(tensor: Tensor, sizes: list[int], outputs: list[int], options: Any, snaps: bool) -> list[Taps]:
        """The taps for each axis. `options` is `align_corners`, if the mode has it, and then a scale for each axis.

        With `snaps`, "nearest" ignores the scale of an axis that keeps or doubles its size. The CPU does so in the
        backward pass, and for small 2-D results.
        """
        if len(sizes) != rank + 2 or len(outputs) != rank or min(outputs) < 1:
            raise Unservable("the sizes do not suit the mode")
        aligned, scales = options[: -len(outputs)], options[-len(outputs) :]
        if aligned and not tensor.is_floating_point():
            raise Unservable("integer images are resampled in fixed point")
        dtype = torch.float64 if tensor.dtype == torch.float64 else torch.float32
        axes = list(zip(sizes[2:], outputs, scales, strict=True))
        if snaps and build is _nearest:
            axes = [(size, count, None if count in (size, 2 * size) else scale) for size, count, scale in axes]
        return [build(*axis, dtype, *aligned) for axis in axes]

    @implements(name)
    def forward(image: Tensor, output_size: list[int], *options: Any) -> Tensor:
        is_small = rank == 2 and sum(output_size) <= 128
        return along_last_axes(image, tables(image, list(image.shape), output_size, options, snaps=is_small))

    @implements(f"{name}_backward")
    def backward(grad: Tensor, output_size: list[int], input_size: list[int], *options: Any) -> Tensor:
        return backward_along_last_axes(grad, tables(grad, input_size, output_size, options, snaps=True))


for _rank, _name in enumerate(("linear", "bilinear", "trilinear"), 1):
    _register(f"upsample_{_name}{_rank}d", _rank, _linear)
    _register(f"upsample_nearest{_rank}d", _rank, _nearest)
    _register(f"_upsample_nearest_exact{_rank}d", _rank, functools.partial(_nearest, offset=0.5))
_register("upsample_bicubic2d", 2, _cubic)
_register("_upsample_bilinear2d_aa", 2, functools.partial(_antialiased, radius=1))
_register("_upsample_bicubic2d_aa", 2, functools.partial(_antialiased, radius=2))
