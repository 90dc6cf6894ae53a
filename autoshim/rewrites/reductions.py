"""Reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.errors import Unservable
from autoshim.rewrites.basics import (
    EXACT_IN_FLOAT32,
    clone,
    constant,
    flatten_around,
    indicator,
    reduced_shape,
    require_floating,
    require_real,
    scalar_tensor,
    upcast,
    where,
    wrap_dim,
)

Dims = Sequence[int] | int | None


def reduced_dims(tensor: Tensor, dim: Dims) -> list[int]:
    """The reduced axes, counted from the front. No `dim` means all of them."""
    named = [dim] if isinstance(dim, int) else dim or range(tensor.dim())
    return sorted(wrap_dim(each, tensor) for each in named) if tensor.dim() else []


def _count(tensor: Tensor, axes: list[int]) -> int:
    return math.prod(tensor.shape[each] for each in axes)


def _deviations(tensor: Tensor, axes: list[int]) -> Tensor:
    """The differences from the mean, in float32 at least. The mean of the squares would lose a small variance.

    The first element is subtracted beforehand, so that equal elements give exactly 0 though their mean would round.
    """
    require_floating(tensor)
    tensor = upcast(tensor)
    shifted = tensor - tensor[tuple(slice(1 if each in axes else None) for each in range(tensor.dim()))]
    return shifted.sub_(shifted.mean(axes, keepdim=True))


def _mean_square(deviations: Tensor, axes: list[int], correction: float | None) -> Tensor:
    freedom = _count(deviations, axes) - (1 if correction is None else correction)
    return deviations.mul_(deviations).sum(axes, keepdim=True) * (1 / freedom if freedom > 0 else math.inf)


@implements("var.correction")
def var(tensor: Tensor, dim: Dims, correction: float | None, keepdim: bool) -> Tensor:
    axes = reduced_dims(tensor, dim)
    return _mean_square(_deviations(tensor, axes), axes, correction).view(reduced_shape(tensor, axes, keepdim))


@implements("std.correction")
def std(tensor: Tensor, dim: Dims, correction: float | None, keepdim: bool) -> Tensor:
    """Very large and very small deviations are scaled by a power of two, so that their squares fit float32."""
    axes = reduced_dims(tensor, dim)
    deviations = _deviations(tensor, axes)
    size = torch.linalg.vector_norm(deviations, 1, axes, keepdim=True)
    scale = where(size > 2.0**50, 2.0**-80, where(size < 2.0**-30, 2.0**80, constant(1, size)))
    result = _mean_square(deviations.mul_(scale), axes, correction).sqrt_().div_(scale)
    return result.view(reduced_shape(tensor, axes, keepdim))


@implements("var_mean.correction")
def var_mean(tensor: Tensor, dim: Dims, correction: float | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    return var(tensor, dim, correction, keepdim), upcast(tensor).mean(reduced_dims(tensor, dim), keepdim)


@implements("std_mean.correction")
def std_mean(tensor: Tensor, dim: Dims, correction: float | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    return std(tensor, dim, correction, keepdim), upcast(tensor).mean(reduced_dims(tensor, dim), keepdim)


@implements("any", "any.dim", "any.dims")
def any_(tensor: Tensor, dim: Dims = None, keepdim: bool = False, count_in: torch.dtype = torch.float32) -> Tensor:
    mask = tensor if tensor.dtype == torch.bool else tensor != 0
    if dim == []:
        return clone(mask)
    count = indicator(mask, count_in).sum(reduced_dims(mask, dim), keepdim)
    return count > constant(0, count)


@implements("all", "all.dim", "all.dims")
def all_(tensor: Tensor, dim: Dims = None, keepdim: bool = False, count_in: torch.dtype = torch.float32) -> Tensor:
    mask = tensor if tensor.dtype == torch.bool else tensor != 0
    if dim == []:
        return clone(mask)
    count = where(mask, 0, scalar_tensor(1, count_in, mask.device)).sum(reduced_dims(mask, dim), keepdim)
    return count == constant(0, count)


@implements("count_nonzero.dim_IntList")
def count_nonzero(tensor: Tensor, dim: Dims) -> Tensor:
    if _count(tensor, reduced_dims(tensor, dim)) > EXACT_IN_FLOAT32:
        raise Unservable("there are too many to count exactly")
    return indicator(tensor if tensor.dtype == torch.bool else tensor != 0).sum(reduced_dims(tensor, dim)).long()


@implements("nansum")
def nansum(tensor: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    numbers = where(tensor.isnan(), 0, tensor) if tensor.is_floating_point() else tensor
    return numbers.sum(reduced_dims(tensor, dim), keepdim, dtype=dtype)


def _reversed(tensor: Tensor) -> Tensor:
    """Map values so that their order is reversed. Integers are bitwise inverted, since negation can overflow."""
    return -tensor if tensor.is_floating_point() else ~tensor


@implements("amax")
def amax(tensor: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    axes, greatest = reduced_dims(tensor, dim), tensor
    for each in axes or [0]:
        greatest = max_along(greatest, each, keepdim=True)[0]
    return greatest.view(reduced_shape(tensor, axes, keepdim))


@implements("max")
def max_(tensor: Tensor) -> Tensor:
    return tensor.amax()


@implements("amin", "min")
def amin(tensor: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return _reversed(_reversed(tensor).amax(reduced_dims(tensor, dim), keepdim))


@implements("aminmax")
def aminmax(tensor: Tensor, dim: int | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    return amin(tensor, dim, keepdim), tensor.amax(reduced_dims(tensor, dim), keepdim)


@implements("argmin")
def argmin(tensor: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    return _reversed(tensor).argmax(dim, keepdim)


def values_at(tensor: Tensor, dim: int, places: Tensor) -> tuple[Tensor, Tensor]:
    """Gather the elements at the indices `places` along `dim`. Returns the values and `places`."""
    rows = flatten_around(tensor, wrap_dim(dim, tensor))
    return rows.gather(1, places.view(len(rows), 1, -1)).view(places.shape), places


@implements("max.dim")
def max_along(tensor: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    keys = indicator(tensor) if tensor.dtype == torch.bool else tensor
    return values_at(tensor, dim, keys.argmax(dim, keepdim))


@implements("min.dim")
def min_along(tensor: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    keys = indicator(tensor) if tensor.dtype == torch.bool else tensor
    return values_at(tensor, dim, argmin(keys, dim, keepdim))


@implements("linalg_vector_norm", "norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype")
def vector_norm(
    tensor: Tensor, ord: float | None, dim: Dims, keepdim: bool, dtype: torch.dtype | None = None
) -> Tensor:
    require_real(tensor)
    sizes, axes = upcast(tensor.to(dtype or tensor.dtype)).abs(), reduced_dims(tensor, dim)
    ord = 2 if ord is None else ord
    if math.isinf(ord):
        return sizes.amax(axes, keepdim) if ord > 0 else amin(sizes, axes, keepdim)
    if ord in (0, 1):
        return (sizes if ord else indicator(sizes != 0, sizes.dtype)).sum(axes, keepdim)
    return sizes.pow(ord).sum(axes, keepdim).pow(1 / ord)
