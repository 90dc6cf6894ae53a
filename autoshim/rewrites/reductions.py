"""Reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from autoshim.errors import Unservable
from autoshim.rewrites.basics import EXACT_IN_FLOAT32, axis, either, fresh, indicator, require_real, wide
from autoshim.rewrites.registry import rewrite

Dims = Sequence[int] | int | None


def _axes(tensor: Tensor, dim: Dims) -> list[int]:
    """The reduced axes from the front. None named means all."""
    named = [dim] if isinstance(dim, int) else dim or range(tensor.dim())
    return sorted(axis(each, tensor) for each in named) if tensor.dim() else []


def _count(tensor: Tensor, axes: list[int]) -> int:
    return math.prod(tensor.shape[each] for each in axes)


@rewrite("var_mean.correction")
def var_mean(tensor: Tensor, dim: Dims, correction: float | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    """In two passes: the mean of the squares would cancel where the mean is large."""
    require_real(tensor)
    tensor, axes = wide(tensor), _axes(tensor, dim)
    mean = tensor.mean(axes, keepdim=True)
    centred = tensor - mean
    freedom = _count(tensor, axes) - (1 if correction is None else correction)
    variance = (centred * centred).sum(axes, keepdim) * (1 / freedom if freedom > 0 else math.inf)
    return variance, mean.view(variance.shape)


@rewrite("std_mean.correction")
def std_mean(tensor: Tensor, dim: Dims, correction: float | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    variance, mean = var_mean(tensor, dim, correction, keepdim)
    return variance.sqrt(), mean


@rewrite("var.correction")
def var(tensor: Tensor, dim: Dims, correction: float | None, keepdim: bool) -> Tensor:
    return var_mean(tensor, dim, correction, keepdim)[0]


@rewrite("std.correction")
def std(tensor: Tensor, dim: Dims, correction: float | None, keepdim: bool) -> Tensor:
    return std_mean(tensor, dim, correction, keepdim)[0]


def _true_count(mask: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """In float32, where a backend's own reduction of bools would use the CPU. Exact only up to 2**24."""
    return indicator(mask).sum(_axes(mask, dim), keepdim)


@rewrite("any", "any.dim", "any.dims")
def any_(tensor: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    mask = tensor if tensor.dtype == torch.bool else tensor != 0
    return fresh(mask) if dim == [] else _true_count(mask, dim, keepdim) > 0


@rewrite("all", "all.dim", "all.dims")
def all_(tensor: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return ~any_(~tensor if tensor.dtype == torch.bool else tensor == 0, dim, keepdim)


@rewrite("count_nonzero.dim_IntList")
def count_nonzero(tensor: Tensor, dim: Dims) -> Tensor:
    if _count(tensor, _axes(tensor, dim)) > EXACT_IN_FLOAT32:
        raise Unservable("there are too many to count exactly")
    return _true_count(tensor if tensor.dtype == torch.bool else tensor != 0, dim, False).long()


@rewrite("amin")
def amin(tensor: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    axes = _axes(tensor, dim)
    if tensor.dtype == torch.bool:
        return all_(tensor, axes, keepdim)
    if not tensor.is_floating_point():
        return ~(~tensor).amax(axes, keepdim)  # This reverses the order as negation does, and cannot overflow.
    return either(any_(tensor.isnan(), axes, keepdim), math.nan, -(-tensor).amax(axes, keepdim))


@rewrite("aminmax")
def aminmax(tensor: Tensor, dim: int | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    least, most = amin(tensor, dim, keepdim), tensor.amax(_axes(tensor, dim), keepdim)
    return least, torch.where(least.isnan(), least, most) if tensor.is_floating_point() else most


@rewrite("nansum")
def nansum(tensor: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    numbers = either(tensor.isnan(), 0, tensor) if tensor.is_floating_point() else tensor
    return numbers.sum(_axes(tensor, dim), keepdim, dtype=dtype)
