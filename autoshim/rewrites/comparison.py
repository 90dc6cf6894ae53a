"""Bounds, signs, and tests for special values."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.rewrites.basics import (
    Operand,
    clamp_max,
    clamp_min,
    clone,
    constant,
    indicator,
    is_floating,
    promote,
    require_real,
    upcast,
    where,
)

_LARGEST_HALF = torch.finfo(torch.float16).max


def _bounded(limit: Callable[[Tensor, Tensor], Tensor], tensor: Operand, bound: Operand) -> Tensor:
    number = math.nan if isinstance(bound, Tensor) else bound
    if isinstance(tensor, Tensor) and tensor.dtype == torch.float16 and abs(number) <= _LARGEST_HALF:
        return limit(tensor, constant(number, tensor))  # Rounding the bound first gives the same, with no casts.
    tensor, bound = promote(tensor, bound)
    result = limit(tensor, bound)
    return torch.where(bound.isnan(), bound, result) if math.isnan(number) and bound.is_floating_point() else result


@implements("clamp_min", "clamp_min.Tensor", "maximum")
def maximum(tensor: Operand, bound: Operand) -> Tensor:
    return _bounded(clamp_min, tensor, bound)


@implements("clamp_max", "clamp_max.Tensor", "minimum")
def minimum(tensor: Operand, bound: Operand) -> Tensor:
    return _bounded(clamp_max, tensor, bound)


@implements("hardtanh", when=is_floating)
@implements("clamp", "clamp.Tensor")
def clamp(tensor: Tensor, min: Operand | None, max: Operand | None) -> Tensor:
    raised = tensor if min is None else maximum(tensor, min)
    return raised if max is None else minimum(raised, max)


@implements("fmax")
def fmax(first: Operand, second: Operand) -> Tensor:
    first, second = promote(first, second)
    return torch.where((first > second) | (second != second), first, second)


@implements("fmin")
def fmin(first: Operand, second: Operand) -> Tensor:
    first, second = promote(first, second)
    return torch.where((first < second) | (second != second), first, second)


@implements("nan_to_num")
def nan_to_num(tensor: Tensor, nan: float | None, posinf: float | None, neginf: float | None) -> Tensor:
    require_real(tensor)
    if not tensor.is_floating_point():
        return clone(tensor)
    limits, tensor = torch.finfo(tensor.dtype), upcast(tensor)
    result = where(tensor.isnan(), nan or 0, tensor)
    result = where(tensor == math.inf, limits.max if posinf is None else posinf, result)
    return where(tensor == -math.inf, limits.min if neginf is None else neginf, result)


@implements("isposinf")
def isposinf(tensor: Tensor) -> Tensor:
    return promote(tensor, floating=True)[0] == math.inf


@implements("isneginf")
def isneginf(tensor: Tensor) -> Tensor:
    return promote(tensor, floating=True)[0] == -math.inf


@implements("heaviside")
def heaviside(tensor: Tensor, values: Tensor) -> Tensor:
    tensor, values = promote(tensor, values)
    return torch.where(tensor == 0, values, indicator(tensor > 0, tensor.dtype))


@implements("signbit")
def signbit(tensor: Tensor) -> Tensor:
    """The sign of a zero is read from its reciprocal. The sign of a NaN cannot be read by arithmetic."""
    return (tensor < 0) | (tensor.reciprocal() < 0) if tensor.is_floating_point() else tensor < 0


@implements("copysign.Tensor")
def copysign(magnitude: Operand, sign: Operand) -> Tensor:
    magnitude, sign = promote(magnitude, sign, floating=True)
    return torch.where(signbit(sign), -magnitude.abs(), magnitude.abs())


@implements("isnan")
def isnan(tensor: Tensor) -> Tensor:
    return tensor != tensor if tensor.is_floating_point() else _never(tensor)


@implements("isinf")
def isinf(tensor: Tensor) -> Tensor:
    return tensor.abs() == math.inf if tensor.is_floating_point() else _never(tensor)


def _never(tensor: Tensor) -> Tensor:
    require_real(tensor)
    return tensor.new_zeros(tensor.shape, dtype=torch.bool)
