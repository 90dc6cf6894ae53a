"""`grid_sample` in two and three dimensions.

Along each axis a point has a few taps: one, two or four by the mode. The taps of all axes are crossed by broadcasting,
so that one gather fetches every corner of every point.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from autoshim.rewrites.accumulation import accumulate
from autoshim.rewrites.basics import EXACT_IN_FLOAT32, arange, clamp_max, clamp_min, one_minus, upcast, where
from autoshim.rewrites.interpolation import cubic_far, cubic_near
from autoshim.rewrites.registry import rewrite

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


class _Axis(NamedTuple):
    """Each is (batch, taps, points)."""

    pixel: Tensor  #: A whole number inside the image, as a float.
    inside: Tensor  #: Whether the tap was there before it was clamped.
    weight: Tensor
    slope: Callable[[], Tensor]  #: Of the weight with respect to the grid.


def _folded(at: Tensor, size: int, padding: int, aligned: bool) -> tuple[Tensor, Tensor]:
    """Bring a coordinate into the image. Also returns the derivative of that, which is 1, -1 or 0."""
    slope = torch.ones_like(at)
    if padding == _REFLECTION and size > 1:
        low, span = (0, size - 1) if aligned else (-0.5, size)
        beyond_far_edge = (at - low).remainder(2 * span) - span
        at, slope = beyond_far_edge.abs().neg() + (low + span), where(beyond_far_edge < 0, slope, -1)
    return clamp_max(clamp_min(at, 0), size - 1), where((at > 0) & (at < size - 1), slope, 0)


def _cubic(share: Tensor) -> Tensor:
    rest = one_minus(share)
    return torch.cat([cubic_far(share + 1), cubic_near(share), cubic_near(rest), cubic_far(rest + 1)], 1)


def _cubic_slopes(share: Tensor) -> Tensor:
    def near(distance: Tensor) -> Tensor:
        return (3.75 * distance - 4.5) * distance

    def far(distance: Tensor) -> Tensor:
        return (-2.25 * distance + 7.5) * distance - 6

    rest = one_minus(share)
    return torch.cat([far(share + 1), near(share), -near(rest), -far(rest + 1)], 1)


def _axis(grid: Tensor, size: int, mode: int, padding: int, aligned: bool) -> _Axis:
    scale = (size - 1) / 2 if aligned else size / 2
    at = (grid + 1) * scale if aligned else (grid + 1) * scale - 0.5
    direction: Tensor | float = 1
    if padding != _ZEROS and mode != _BICUBIC:
        at, direction = _folded(at, size, padding, aligned)
    left = at.round() if mode == _NEAREST else at.floor()
    share = at - left
    if mode == _NEAREST:
        index, weight = left, torch.ones_like(at)
    elif mode == _BILINEAR:
        index, weight = torch.cat([left, left + 1], 1), torch.cat([one_minus(share), share], 1)
    else:
        index, weight = left + (arange(4, at, at.dtype).view(4, 1) - 1), _cubic(share)
        if padding != _ZEROS:
            index = _folded(index, size, padding, aligned)[0]

    def slope() -> Tensor:
        if mode == _BICUBIC:
            return _cubic_slopes(share) * scale
        rise = torch.full_like(at, scale) * direction
        return torch.cat([-rise, rise], 1)

    inside = (index >= 0) & (index < size)  # False of NaN too, which must not become an index.
    return _Axis(where(inside, index, 0), inside, weight, slope)


def _crossed(combine: Callable[[Tensor, Tensor], Tensor], factors: list[Tensor]) -> Tensor:
    """Every combination of one tap from each axis, as (batch, 1, corners, points)."""
    crossed = factors[0].unsqueeze(1)
    for factor in factors[1:]:
        crossed = combine(crossed.transpose(1, 2), factor.unsqueeze(1)).flatten(1, 2).unsqueeze(1)
    return crossed


def _corners(image: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> tuple[list[_Axis], Tensor, Tensor]:
    """The axes in the image's order, each corner's place in the image, and whether it is inside."""
    sizes = image.shape[2:]
    coordinates = upcast(grid).reshape(grid.shape[0], -1, len(sizes)).unbind(2)[::-1]
    axes = [
        _axis(each.unsqueeze(1), size, mode, padding, aligned) for each, size in zip(coordinates, sizes, strict=True)
    ]
    indices = [axis.pixel if math.prod(sizes) <= EXACT_IN_FLOAT32 else axis.pixel.long() for axis in axes]
    places = _crossed(torch.add, [index * math.prod(sizes[i + 1 :]) for i, index in enumerate(indices)])
    return axes, places.long().flatten(2), _crossed(torch.logical_and, [axis.inside for axis in axes])


def _values(image: Tensor, places: Tensor, inside: Tensor) -> Tensor:
    """(batch, channels, corners, points)."""
    batch, channels = image.shape[:2]
    values = image.flatten(2).gather(2, places.expand(-1, channels, -1))
    return upcast(values).view(batch, channels, *inside.shape[2:])


@rewrite("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(image: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool) -> Tensor:
    axes, places, inside = _corners(image, grid, mode, padding, aligned)
    terms = _values(image, places, inside) * _crossed(torch.mul, [axis.weight for axis in axes])
    return where(inside, terms, 0).sum(2).view(*image.shape[:2], *grid.shape[1:-1])


@rewrite("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(
    grad: Tensor, image: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool, output_mask: list[bool]
) -> tuple[Tensor | None, Tensor]:
    axes, places, inside = _corners(image, grid, mode, padding, aligned)
    grad = upcast(grad).flatten(2).unsqueeze(2)
    of_image = None
    if output_mask[0]:
        shares = where(inside, grad * _crossed(torch.mul, [axis.weight for axis in axes]), 0).flatten(2)
        summed = accumulate(shares.transpose(1, 2), places.transpose(1, 2), math.prod(image.shape[2:]))
        of_image = summed.transpose(1, 2).contiguous().view(image.shape)
    if mode == _NEAREST:
        return of_image, grid.new_zeros(grid.shape)
    pulls = (_values(image, places, inside) * grad).sum(1, keepdim=True)
    slopes = [_crossed(torch.mul, [each.slope() if each is axis else each.weight for each in axes]) for axis in axes]
    of_grid = where(inside, pulls * torch.cat(slopes[::-1], 1), 0).sum(2)
    return of_image, of_grid.transpose(1, 2).contiguous().view(grid.shape)
