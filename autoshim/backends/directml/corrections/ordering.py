"""Comparisons, sorts and maxima. The kernels pass over NaN, and take bit 31 of an int64 for a sign."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from autoshim.dispatch.reroute import natively
from autoshim.rewrites.basics import (
    Operand,
    by_rows,
    constant,
    flatten_around,
    indicator,
    is_integer,
    promote,
    reduced_shape,
    scalar_tensor,
    upcast,
    where,
    with_size,
    wrap_dim,
)
from autoshim.rewrites.reductions import Dims, all_, any_, reduced_dims
from autoshim.rewrites.registry import rewrite

_LARGEST = torch.finfo(torch.float32).max


@functools.cache
def _misread_bit(device: torch.device) -> Tensor:
    """Bit 31 if the device takes it for a sign, and otherwise 0. The host never learns which."""
    bit, zero = (scalar_tensor(value, torch.int64, device) for value in (2**31, 0))
    return torch.where(natively("lt.Tensor", bit, zero), bit, zero)


def sort_keys(tensor: Tensor) -> Tensor:
    """What the kernels order as PyTorch orders the tensor."""
    if tensor.dtype == torch.int64:
        return tensor ^ _misread_bit(tensor.device)
    if tensor.dtype == torch.bool:
        return indicator(tensor)
    if not tensor.is_floating_point():
        return tensor
    # To make room for NaN at the top, infinity and the largest float each move one step towards zero.
    keys = upcast(tensor)
    if keys is tensor:
        is_extreme = tensor.abs() >= constant(_LARGEST, tensor)
        keys = torch.where(is_extreme, natively("clamp", tensor * (1 - 2**-24), -_LARGEST, _LARGEST), tensor)
    else:
        keys = natively("clamp", keys, -_LARGEST, _LARGEST)
    return where(tensor.isnan(), math.inf, keys)


def _compare(name: str, first: Operand, second: Operand) -> Tensor:
    operands = promote(first, second)
    return natively(f"{name}.Tensor", *(map(sort_keys, operands) if is_integer(operands[0]) else operands))


for _name in ("lt", "le", "gt", "ge"):
    rewrite(f"{_name}.Tensor", f"{_name}.Scalar", backend="directml")(functools.partial(_compare, _name))


@rewrite("sort.stable", backend="directml")
def sort(tensor: Tensor, stable: bool | None, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    rows = flatten_around(tensor, wrap_dim(dim, tensor))
    places = natively("sort.stable", sort_keys(rows), stable=True, dim=1, descending=descending)[1]
    return rows.gather(1, places).view(tensor.shape), places.view(tensor.shape)


@rewrite("topk", when=lambda call: call.arguments["k"] > 0, backend="directml")
def topk(tensor: Tensor, k: int, dim: int, largest: bool, sorted: bool) -> tuple[Tensor, Tensor]:
    dim = wrap_dim(dim, tensor)
    rows, shape = flatten_around(tensor, dim), with_size(tensor.shape, dim, k)[: tensor.dim()]
    places = by_rows(lambda part: natively("topk", sort_keys(part), k, 1, largest, sorted)[1], rows, 3 * rows.nbytes)
    return rows.gather(1, places).view(shape), places.view(shape)


@rewrite("argmax", backend="directml")
def argmax(tensor: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    rows = tensor.reshape(1, -1, 1) if dim is None else flatten_around(tensor, wrap_dim(dim, tensor))
    places = by_rows(lambda part: natively("argmax", sort_keys(part), 1), rows, 2 * rows.nbytes)
    return places.view(reduced_shape(tensor, reduced_dims(tensor, dim), keepdim))


@rewrite("amax", when=lambda call: call.arguments["self"].is_floating_point(), backend="directml")
def amax(tensor: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """The sum of the magnitudes is NaN exactly where a value is."""
    dims = reduced_dims(tensor, dim)
    total = torch.linalg.vector_norm(tensor, 1, dims or None, keepdim)
    return torch.where(total.isnan(), total, natively("amax", tensor, dims, keepdim))


for _name, _formula in (("any", any_), ("all", all_)):  # A count in float16 can overflow, but not to zero.
    rewrite(_name, f"{_name}.dim", f"{_name}.dims", backend="directml")(
        functools.partial(_formula, count_in=torch.float16)
    )
