"""`grid_sample` in two and three dimensions.

Along each axis a point reads one, two or four pixels (its taps), depending on the mode. A corner is a choice of one tap
on each axis. The corners are summed one at a time, so temporaries are no larger than the result.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.rewrites.accumulation import accumulate
from autoshim.rewrites.basics import (
    EXACT_IN_FLOAT32,
    Operand,
    clamp_max,
    clone,
    constant,
    one_minus,
    require_floating,
    upcast,
    where,
)
from autoshim.rewrites.interpolation import cubic_far, cubic_near

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)
_SHIFTS = {_BILINEAR: (0, 1), _NEAREST: (0,), _BICUBIC: (-1, 0, 1, 2)}  # The taps' offsets from the pixel on the left.


class _Tap(NamedTuple):
    """One pixel that each point reads along one axis. Each tensor has the shape (batch, 1, points)."""

    offset: Tensor  #: This axis's term of the index into the flattened image.
    inside: Tensor  #: Whether the pixel is inside the image. If not, the offset is 0.
    weight: Tensor
    slope: Callable[[], Operand]  #: The derivative of the weight with respect to the grid.


def _folded(at: Tensor, size: int, padding: int, aligned: bool) -> tuple[Tensor, Tensor]:
    """Clamp or reflect a coordinate into the image. Returns it with its derivative, which is 1, -1 or 0."""
    slope = torch.ones_like(at)
    if padding == _REFLECTION and size > 1:
        low, span = (0, size - 1) if aligned else (-0.5, size)
        beyond_far_edge = (at - low).remainder(2 * span) - span
        at, slope = beyond_far_edge.abs().neg() + (low + span), where(beyond_far_edge < 0, slope, -1)
    is_past_the_start = at > 0  # As on the CPU, NaN becomes a pixel on the border.
    return clamp_max(where(is_past_the_start, at, 0), size - 1), where(is_past_the_start & (at < size - 1), slope, 0)


def _cubic_slope(share: Tensor, shift: int) -> Tensor:
    distance = (share - shift).abs()
    slope = (3.75 * distance - 4.5) * distance if shift in (0, 1) else (-2.25 * distance + 7.5) * distance - 6
    return slope if shift < 1 else -slope


def _taps(grid: Tensor, sizes: torch.Size, dim: int, mode: int, padding: int, aligned: bool) -> list[_Tap]:
    size, stride = sizes[dim], math.prod(sizes[dim + 1 :])
    scale = (size - 1) / 2 if aligned else size / 2
    at = (upcast(grid[..., -1 - dim]).reshape(len(grid), 1, -1) + 1) * scale
    at = at if aligned else at - 0.5
    direction: Operand = 1
    if padding != _ZEROS and mode != _BICUBIC:
        at, direction = _folded(at, size, padding, aligned)
    left = at.round() if mode == _NEAREST else at.floor()
    share = at - left

    def slope(shift: int) -> Operand:
        return _cubic_slope(share, shift) * scale if mode == _BICUBIC else direction * (scale if shift else -scale)

    def tap(shift: int) -> _Tap:
        index = left + shift if shift else left
        if mode == _BICUBIC:
            weight = (cubic_near if shift in (0, 1) else cubic_far)((share - shift).abs())
            index = index if padding == _ZEROS else _folded(index, size, padding, aligned)[0]
        else:
            weight = constant(1, at) if mode == _NEAREST else share if shift else one_minus(share)
        # This is false for NaN too, which must not become an index.
        inside = (index >= constant(0, index)) & (index < constant(size, index))
        index = where(inside, index, 0)
        index = index if math.prod(sizes) <= EXACT_IN_FLOAT32 else index.long()
        return _Tap(index if stride == 1 else index * stride, inside, weight, functools.partial(slope, shift))

    return [tap(shift) for shift in _SHIFTS[mode]]


def _product(factors: Iterable[Any]) -> Tensor:
    return functools.reduce(operator.mul, factors)


def _corners(image: Tensor, grid: Tensor, *settings: Any) -> Iterator[tuple[tuple[_Tap, ...], Tensor, Tensor]]:
    """For each corner: its taps, its place in the flattened image, and whether it is inside."""
    sizes = image.shape[2:]
    for taps in itertools.product(*(_taps(grid, sizes, dim, *settings) for dim in range(len(sizes)))):
        places = functools.reduce(operator.add, (tap.offset for tap in taps)).long()
        yield taps, places, functools.reduce(operator.and_, (tap.inside for tap in taps))


def _values(image: Tensor, places: Tensor) -> Tensor:
    return upcast(image.gather(2, places.expand(-1, image.shape[1], -1)))


def _term(image: Tensor, inside: Tensor, values: Tensor, factor: Tensor) -> Tensor:
    """A corner's term. As on the CPU, one outside a 2-D image counts as 0 times the factor, and so keeps its NaN."""
    return where(inside, values, 0).mul_(factor) if image.dim() == 4 else where(inside, values * factor, 0)


def _added(total: Tensor | None, term: Tensor) -> Tensor:
    return term if total is None else total.add_(term)


@implements("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(image: Tensor, grid: Tensor, *settings: Any) -> Tensor:
    require_floating(image)
    total, flat = None, image.flatten(2)
    for taps, places, inside in _corners(image, grid, *settings):
        total = _added(total, _term(image, inside, _values(flat, places), _product(tap.weight for tap in taps)))
    return cast(Tensor, total).view(*image.shape[:2], *grid.shape[1:-1])


@implements("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample_backward(
    grad: Tensor, image: Tensor, grid: Tensor, mode: int, padding: int, aligned: bool, output_mask: list[bool]
) -> tuple[Tensor | None, Tensor]:
    grad, flat = upcast(grad).flatten(2), image.flatten(2)
    rows, area = clone(grad.transpose(1, 2)) if output_mask[0] else grad, flat.shape[2]
    of_image = None
    of_grid: list[Any] = [None] * grid.shape[-1]
    for taps, places, inside in _corners(image, grid, mode, padding, aligned):
        if output_mask[0]:
            weights = _product(tap.weight for tap in taps).expand(places.shape).transpose(1, 2)
            shares = where(inside.transpose(1, 2), rows * weights, 0)
            of_image = _added(of_image, accumulate(shares, places.transpose(1, 2), area))
            del shares
        if mode != _NEAREST:
            pulls = _values(flat, places).mul_(grad).sum(1, keepdim=True)
            for dim, tap in enumerate(taps):
                factors = (each.slope() if each is tap else each.weight for each in taps)
                of_grid[dim] = _added(of_grid[dim], _term(image, inside, pulls, _product(factors)))
    return (
        None if of_image is None else of_image.transpose(1, 2).contiguous().view(image.shape),
        grid.new_zeros(grid.shape) if mode == _NEAREST else torch.stack(of_grid[::-1], 3).view(grid.shape),
    )
