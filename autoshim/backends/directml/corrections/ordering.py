"""Comparisons, sorts and maxima.

The plugin's kernels ignore NaN, and some devices treat bit 31 of an int64 as a sign bit.
"""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from autoshim._torch import door
from autoshim.dispatch.implementations import implements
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

_LARGEST = torch.finfo(torch.float32).max


@functools.cache
@door.constant
def _misread_bit(device: torch.device) -> Tensor:
    """A device scalar: 2**31 if the device treats bit 31 of an int64 as a sign, else 0. It is never read back."""
    bit, zero = (scalar_tensor(value, torch.int64, device) for value in (2**31, 0))
    return torch.where(natively("lt.Tensor", bit, zero), bit, zero)


def _sort_keys(tensor: Tensor) -> Tensor:
    """Keys that the plugin's kernels sort in the order in which PyTorch sorts the tensor."""
    if tensor.dtype == torch.int64:
        return tensor ^ _misread_bit(tensor.device)
    if tensor.dtype == torch.bool:
        return indicator(tensor)
    if not tensor.is_floating_point():
        return tensor
    if tensor.itemsize < 4:
        return keys_below_nan(upcast(tensor))
    # No float32 value is free to stand for NaN, so use int32 keys. The bits of magnitudes sort in order as integers,
    # and leave larger values free.
    bits = tensor.abs().view(torch.int32)
    keys = torch.where(tensor < constant(0, tensor), bits * constant(-1, bits), bits)
    return where(tensor.isnan(), 2**31 - 1, keys)


def keys_below_nan(tensor: Tensor) -> Tensor:
    """Map NaN to infinity and infinity to the largest float32, which the tensor must not already contain."""
    return where(tensor.isnan(), math.inf, natively("clamp", tensor, -_LARGEST, _LARGEST))


def _keys_for_argmax(rows: Tensor) -> Tensor:
    """Keys on which the plugin's `argmax` is right: the row itself, or if it has a NaN, a mask of its NaNs."""
    if not rows.is_floating_point():
        return _sort_keys(rows)
    has_nan = torch.linalg.vector_norm(rows, 1, 1, keepdim=True).isnan()
    return torch.where(has_nan, indicator(rows.isnan(), rows.dtype), rows)


def _compare(name: str, first: Operand, second: Operand) -> Tensor:
    operands = promote(first, second)
    return natively(f"{name}.Tensor", *(map(_sort_keys, operands) if is_integer(operands[0]) else operands))


for _name in ("lt", "le", "gt", "ge"):
    implements(f"{_name}.Tensor", f"{_name}.Scalar", backend="directml")(functools.partial(_compare, _name))


@implements("sort.stable", backend="directml")
def sort(tensor: Tensor, stable: bool | None, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    rows = flatten_around(tensor, wrap_dim(dim, tensor))
    places = natively("sort.stable", _sort_keys(rows), stable=True, dim=1, descending=descending)[1]
    return rows.gather(1, places).view(tensor.shape), places.view(tensor.shape)


@implements("topk", when=lambda call: call.arguments["k"] > 0, backend="directml")
def topk(tensor: Tensor, k: int, dim: int, largest: bool, sorted: bool) -> tuple[Tensor, Tensor]:
    dim = wrap_dim(dim, tensor)
    rows, shape = flatten_around(tensor, dim), with_size(tensor.shape, dim, k)[: tensor.dim()]
    places = by_rows(lambda part: natively("topk", _sort_keys(part), k, 1, largest, sorted)[1], rows, 3 * rows.nbytes)
    return rows.gather(1, places).view(shape), places.view(shape)


@implements("argmax", backend="directml")
def argmax(tensor: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    rows = tensor.reshape(1, -1, 1) if dim is None else flatten_around(tensor, wrap_dim(dim, tensor))
    places = by_rows(lambda part: natively("argmax", _keys_for_argmax(part), 1), rows, 2 * rows.nbytes)
    return places.view(reduced_shape(tensor, reduced_dims(tensor, dim), keepdim))


@implements("amax", when=lambda call: call.arguments["self"].is_floating_point(), backend="directml")
def amax(tensor: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    """`amax` that propagates NaN, which the plugin's kernel skips. The L1 norm is NaN exactly where the result is."""
    dims = reduced_dims(tensor, dim)
    total = torch.linalg.vector_norm(tensor, 1, dims or None, keepdim)
    return torch.where(total.isnan(), total, natively("amax", tensor, dims, keepdim))


# Counting in float16 is safe: an overflow gives infinity, which is still nonzero.
for _name, _formula in (("any", any_), ("all", all_)):
    implements(_name, f"{_name}.dim", f"{_name}.dims", backend="directml")(
        functools.partial(_formula, count_in=torch.float16)
    )
