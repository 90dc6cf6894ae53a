"""Reductions."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.dispatch.reroute import natively
from autoshim.errors import Unservable
from autoshim.rewrites import powers
from autoshim.rewrites.basics import (
    EXACT_IN_FLOAT32,
    clone,
    constant,
    flatten_around,
    indicator,
    padded,
    reduced_shape,
    require_floating,
    require_real,
    scalar_tensor,
    upcast,
    where,
    wrap_dim,
)

Dims = Sequence[int] | int | None

# float32 holds the product of twice this many numbers between 1/2 and 2.
_SAFE_FACTORS = 48


def reduced_dims(tensor: Tensor, dim: Dims) -> list[int]:
    """The reduced axes, counted from the front. No `dim` means all of them."""
    named = [dim] if isinstance(dim, int) else dim or range(tensor.dim())
    return sorted(wrap_dim(each, tensor) for each in named) if tensor.dim() else []


def _count(tensor: Tensor, axes: list[int]) -> int:
    return math.prod(tensor.shape[each] for each in axes)


def _scaled(tensor: Tensor, axes: list[int], enlarges: bool) -> tuple[Tensor, Tensor | None]:
    """The tensor in float32 at least, times a power of two with which its squares fit float32, and that power.

    Tiny values are scaled only if `enlarges`. float16 needs no scale.
    """
    require_floating(tensor)
    if tensor.dtype == torch.float16:
        return upcast(tensor), None
    size = torch.linalg.vector_norm(tensor := upcast(tensor), 2, axes, keepdim=True)
    scale = where(size < 2.0**-18, 2.0**80, constant(1, size)) if enlarges else constant(1, size)
    scale = where(size > 2.0**62, 2.0**-80, scale)
    return tensor * scale, scale


def _variance(tensor: Tensor, axes: list[int], correction: float | None) -> Tensor:
    """The variance from the deviations. The mean of the squares would lose a small one.

    The first element is subtracted beforehand, so that equal elements give exactly 0 though their mean would round.
    """
    deviations = tensor - tensor[tuple(slice(1 if each in axes else None) for each in range(tensor.dim()))]
    deviations -= deviations.mean(axes, keepdim=True)
    freedom = _count(tensor, axes) - (1 if correction is None else correction)
    return deviations.mul_(deviations).sum(axes, keepdim=True) * (1 / freedom if freedom > 0 else math.inf)


def _spread(
    tensor: Tensor, dim: Dims, correction: float | None, keepdim: bool, *, is_root: bool, with_mean: bool
) -> Tensor | tuple[Tensor, ...]:
    axes = reduced_dims(tensor, dim)
    scaled, scale = _scaled(tensor, axes, enlarges=is_root)
    spread = _variance(scaled, axes, correction)
    if is_root:
        spread.sqrt_()
    elif scale is not None:
        spread /= scale  # A variance is divided twice, since the scale's square does not fit float32.
    results = [spread, scaled.mean(axes, keepdim=True)] if with_mean else [spread]
    shape = reduced_shape(tensor, axes, keepdim)
    results = [(each if scale is None else each.div_(scale)).view(shape) for each in results]
    return tuple(results) if with_mean else results[0]


for _name in ("var", "std", "var_mean", "std_mean"):
    implements(f"{_name}.correction")(functools.partial(_spread, is_root="std" in _name, with_mean="mean" in _name))


@implements("prod.dim_int")
def prod_along(tensor: Tensor, dim: int, keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    """Multiply the mantissas and add the exponents, so that nothing overflows on the way, in whatever order."""
    tensor, shape = tensor.to(dtype or tensor.dtype), reduced_shape(tensor, reduced_dims(tensor, dim), keepdim)
    rows, total = flatten_around(upcast(tensor), wrap_dim(dim, tensor)), None
    while rows.dtype == torch.float32 and rows.shape[1] > 2:
        exponents = powers.whole(powers.log4(rows))
        rows, added = powers.times_four_to(rows, -exponents), exponents.sum(1, keepdim=True)
        total = added if total is None else total.add_(added)
        block = min(rows.shape[1], _SAFE_FACTORS)
        blocks = padded(rows, 1, 0, -rows.shape[1] % block, 1).unflatten(1, (-1, block))
        rows = natively("prod.dim_int", blocks, 2)
    if total is None or rows.shape[1] > 1:
        rows = natively("prod.dim_int", rows, 1, True)
    return (rows if total is None else powers.times_four_to(rows, total)).view(shape)


@implements("prod")
def prod(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return prod_along(tensor.reshape(-1), 0, False, dtype)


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
