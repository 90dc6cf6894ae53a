"""Sums, products, variances and norms of complex numbers."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from autoshim import ops
from autoshim.errors import Unservable
from autoshim.ops import families
from autoshim.rewrites import ordering, powers
from autoshim.rewrites.basics import clone, padded, reduced_shape, wrap_dim
from autoshim.rewrites.complex.basics import as_complex, as_real, formula, parts

Dims = list[int] | None

# `prod` rescales its factors to between 1/2 and 2 after this many rounds of pairing. Their products then fit float32.
_SAFE_HALVINGS = 5


def _in_dtype(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is not None and not dtype.is_complex:
        raise Unservable("the result is real")
    return tensor.to(dtype or tensor.dtype)


def _axes(tensor: Tensor, dims: Dims) -> list[int]:
    return [wrap_dim(dim, tensor) for dim in dims or range(tensor.dim())] if tensor.dim() else []


def _of_pairs(reduce: Any, tensor: Tensor, dims: Dims, keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    tensor, axes = _in_dtype(tensor, dtype), _axes(tensor, dims)
    return as_complex(reduce(as_real(tensor), axes, keepdim)) if axes else clone(tensor)


formula("sum.dim_IntList")(functools.partial(_of_pairs, torch.sum))
formula("mean.dim")(functools.partial(_of_pairs, torch.mean))


@formula("cumsum")
def cumsum(tensor: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    tensor = _in_dtype(tensor, dtype)
    return as_complex(as_real(tensor).cumsum(wrap_dim(dim, tensor))) if tensor.dim() else clone(tensor)


@formula("cumprod")
def cumprod(tensor: Tensor, dim: int, dtype: torch.dtype | None) -> Tensor:
    return ordering.cumprod(_in_dtype(tensor, dtype), dim, None)


@formula("prod.dim_int")
def prod_along(tensor: Tensor, dim: int, keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    """Multiplies the two halves of the axis until one element is left. Exponents are added apart, against overflow."""
    shape, dim = reduced_shape(tensor, _axes(tensor, [dim]), keepdim), wrap_dim(dim, tensor)
    factors = clone(torch.atleast_1d(_in_dtype(tensor, dtype)))
    total = None
    for step in range(max(factors.shape[dim] - 1, 0).bit_length()):
        if step % _SAFE_HALVINGS == 0 and factors.shape[dim] > 2:
            exponents = powers.whole(powers.log4(factors))
            factors, added = powers.times_four_to(factors, -exponents), exponents.sum(dim, keepdim=True)
            total = added if total is None else total.add_(added)
        factors = torch.mul(*padded(factors, dim, 0, factors.shape[dim] % 2, 1).chunk(2, dim))
    return (factors if total is None else powers.times_four_to(factors, total)).reshape(shape)


@formula("prod")
def prod(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    return prod_along(tensor.reshape(-1), 0, False, dtype)


@formula("var.correction")
def var(tensor: Tensor, dims: Dims, correction: float | None, keepdim: bool) -> Tensor:
    return torch.add(*(part.var(dims, correction=correction, keepdim=keepdim) for part in parts(tensor)))


@formula("std.correction")
def std(tensor: Tensor, dims: Dims, correction: float | None, keepdim: bool) -> Tensor:
    return var(tensor, dims, correction, keepdim).sqrt()


@formula("var_mean.correction")
def var_mean(tensor: Tensor, dims: Dims, correction: float | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    return var(tensor, dims, correction, keepdim), tensor.mean(dims, keepdim)


@formula("std_mean.correction")
def std_mean(tensor: Tensor, dims: Dims, correction: float | None, keepdim: bool) -> tuple[Tensor, Tensor]:
    return std(tensor, dims, correction, keepdim), tensor.mean(dims, keepdim)


@formula("linalg_vector_norm", "norm.ScalarOpt_dim")
def norm(tensor: Tensor, order: float | None, dims: Dims, keepdim: bool, dtype: torch.dtype | None = None) -> Tensor:
    if isinstance(order, complex) or not tensor.is_complex():
        raise Unservable("only the numbers may be complex")
    return torch.linalg.vector_norm(
        _in_dtype(tensor, dtype).abs(), 2 if order is None else order, dims or None, keepdim
    )


def _of_truth(name: str, tensor: Tensor, *args: Any) -> Tensor:
    return ops.get(name)(tensor != 0, *args)


for _name in families.names("any any.dim any.dims all all.dim all.dims count_nonzero.dim_IntList"):
    formula(_name)(functools.partial(_of_truth, _name))
