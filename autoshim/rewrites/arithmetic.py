"""Elementwise arithmetic."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from autoshim.errors import Unservable
from autoshim.rewrites.basics import (
    Operand,
    at_least,
    at_most,
    complement,
    either,
    fresh,
    indicator,
    promoted,
    require_real,
    wide,
)
from autoshim.rewrites.registry import rewrite


@rewrite("lerp.Scalar")
def lerp(start: Tensor, end: Tensor, weight: float) -> Tensor:
    """From the nearer end, so that both ends are exact."""
    start, end = promoted(start, end)
    return start.add(end - start, alpha=weight) if abs(weight) < 0.5 else end.add(end - start, alpha=weight - 1)


@rewrite("lerp_.Scalar")
def lerp_(start: Tensor, end: Tensor, weight: float) -> Tensor:
    """Adam's update of its first moment: worth a form that needs no copy."""
    if abs(weight) < 0.5 and start.dtype is torch.float32:
        return start.add_(end - start, alpha=weight)
    return start.copy_(lerp(start, end, weight))


@rewrite("lerp.Tensor")
def lerp_by_tensor(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    start, end, weight = promoted(start, end, weight)
    near = weight.abs() < 0.5
    return torch.where(near, start, end) + torch.where(near, weight, weight - 1) * (end - start)


@rewrite("sub.Tensor", "sub.Scalar")
def sub(minuend: Operand, subtrahend: Operand, alpha: float) -> Tensor:
    minuend, subtrahend = promoted(minuend, subtrahend)
    if minuend.is_floating_point():
        return minuend.add(subtrahend, alpha=-alpha)
    # A product of tensors is exact where a backend's `alpha` passes through a float. Unsigned types wrap around.
    return minuend + subtrahend * minuend.new_full((), -alpha % 256 if minuend.dtype == torch.uint8 else -alpha)


@rewrite("rsub.Tensor", "rsub.Scalar")
def rsub(subtrahend: Operand, minuend: Operand, alpha: float) -> Tensor:
    return sub(minuend, subtrahend, alpha)


@rewrite("div.Tensor", "div.Tensor_mode")
def div(dividend: Operand, divisor: Operand, rounding_mode: str | None = None) -> Tensor:
    dividend, divisor = promoted(dividend, divisor, floating=rounding_mode is None)
    return dividend.div(divisor, rounding_mode=rounding_mode)


@rewrite("remainder.Scalar_Tensor")
def remainder(dividend: float, divisor: Tensor) -> Tensor:
    return torch.remainder(*promoted(dividend, divisor))


@rewrite("fmod.Tensor")
def fmod(dividend: Operand, divisor: Operand) -> Tensor:
    dividend, divisor = promoted(dividend, divisor)
    rest = dividend.abs().remainder(divisor.abs())
    if dividend.is_floating_point():
        rest = torch.where(divisor.isinf() & ~dividend.isinf(), dividend.abs(), rest)
    return torch.where(dividend < 0, -rest, rest)


@rewrite("pow.Scalar")
def pow_of_a_number(base: float, exponent: Tensor) -> Tensor:
    bases, exponent = promoted(base, exponent)
    if not exponent.is_floating_point() or not 0 < base < math.inf:
        return bases.pow(exponent)
    # Whole powers of 2 are exact this way. exp serves a backend that lacks exp2.
    return torch.ones_like(exponent) if base == 1 else (exponent * math.log2(base)).exp2()


@rewrite("exp2")
def exp2(tensor: Tensor) -> Tensor:
    return (promoted(tensor, floating=True)[0] * math.log(2)).exp()


@rewrite("trunc")
def trunc(tensor: Tensor) -> Tensor:
    return torch.where(tensor < 0, tensor.ceil(), tensor.floor()) if tensor.is_floating_point() else fresh(tensor)


@rewrite("frac")
def frac(tensor: Tensor) -> Tensor:
    return tensor - trunc(tensor)


@rewrite("round.decimals")
def round_decimals(tensor: Tensor, decimals: int) -> Tensor:
    if not tensor.is_floating_point():
        raise Unservable("only floats are rounded to decimals")
    tensor, unit = promoted(tensor, 10.0 ** abs(decimals))
    return (tensor * unit).round() / unit if decimals >= 0 else (tensor / unit).round() * unit


def _with_nan_of(other: Tensor, result: Tensor) -> Tensor:
    return torch.where(other.isnan(), other, result) if other.is_floating_point() else result


@rewrite("clamp_min.Tensor", "maximum")
def maximum(tensor: Operand, bound: Operand) -> Tensor:
    tensor, bound = promoted(tensor, bound)
    return _with_nan_of(bound, at_least(tensor, bound))


@rewrite("clamp_max.Tensor", "minimum")
def minimum(tensor: Operand, bound: Operand) -> Tensor:
    tensor, bound = promoted(tensor, bound)
    return _with_nan_of(bound, at_most(tensor, bound))


@rewrite("clamp.Tensor")
def clamp(tensor: Tensor, min: Tensor | None, max: Tensor | None) -> Tensor:
    if min is not None and max is not None:
        tensor, min, max = promoted(tensor, min, max)
    raised = tensor if min is None else maximum(tensor, min)
    return raised if max is None else minimum(raised, max)


@rewrite("fmax")
def fmax(first: Operand, second: Operand) -> Tensor:
    first, second = promoted(first, second)
    return torch.where((first > second) | (second != second), first, second)


@rewrite("fmin")
def fmin(first: Operand, second: Operand) -> Tensor:
    first, second = promoted(first, second)
    return torch.where((first < second) | (second != second), first, second)


@rewrite("nan_to_num")
def nan_to_num(tensor: Tensor, nan: float | None, posinf: float | None, neginf: float | None) -> Tensor:
    require_real(tensor)
    if not tensor.is_floating_point():
        return fresh(tensor)
    limits, tensor = torch.finfo(tensor.dtype), wide(tensor)
    result = either(tensor.isnan(), nan or 0, tensor)
    result = either(tensor == math.inf, limits.max if posinf is None else posinf, result)
    return either(tensor == -math.inf, limits.min if neginf is None else neginf, result)


@rewrite("isposinf")
def isposinf(tensor: Tensor) -> Tensor:
    return promoted(tensor, floating=True)[0] == math.inf


@rewrite("isneginf")
def isneginf(tensor: Tensor) -> Tensor:
    return promoted(tensor, floating=True)[0] == -math.inf


@rewrite("heaviside")
def heaviside(tensor: Tensor, values: Tensor) -> Tensor:
    tensor, values = promoted(tensor, values)
    return torch.where(tensor == 0, values, indicator(tensor > 0, tensor.dtype))


@rewrite("hypot")
def hypot(first: Operand, second: Operand) -> Tensor:
    """By the ratio of the sides, whose squares could overflow."""
    a, b = (side.abs() for side in promoted(first, second))
    longer, shorter = torch.where(a > b, a, b), torch.where(a > b, b, a)
    ratio = either(shorter == 0, 0, shorter / longer)
    return either(a.isinf() | b.isinf(), math.inf, longer * (ratio * ratio + 1).sqrt())


@rewrite("xlogy.Tensor")
def xlogy(x: Operand, y: Operand) -> Tensor:
    x, y = promoted(x, y, floating=True)
    return either((x == 0) & (y == y), 0, x * y.log())


@rewrite("logaddexp")
def logaddexp(first: Operand, second: Operand, unit: float = 1) -> Tensor:
    a, b = promoted(first, second)
    require_real(a)
    gap = either(a == b, 0, (a - b).abs())  # Equal infinities have no difference.
    return torch.where(a > b, a, b).add((gap * -unit).exp().log1p(), alpha=1 / unit)


@rewrite("logaddexp2")
def logaddexp2(first: Operand, second: Operand) -> Tensor:
    return logaddexp(first, second, math.log(2))


@rewrite("logit")
def logit(tensor: Tensor, eps: float | None) -> Tensor:
    (p,) = promoted(tensor, floating=True)
    if eps is not None and eps >= 0:
        p = either(p < eps, eps, at_most(p, 1 - eps))
    return (p / complement(p)).log()


@rewrite("logit_backward")
def logit_backward(grad: Tensor, tensor: Tensor, eps: float | None) -> Tensor:
    grad, p = promoted(grad, tensor)
    low, outside = (0, math.nan) if eps is None or eps < 0 else (eps, 0)
    return either((p < low) | (p > 1 - low), outside, grad / (p * complement(p)))


@rewrite("signbit")
def signbit(tensor: Tensor) -> Tensor:
    """The reciprocal tells the two zeros apart. The sign of a NaN cannot be read by arithmetic."""
    return (tensor < 0) | (tensor.reciprocal() < 0) if tensor.is_floating_point() else tensor < 0


@rewrite("copysign.Tensor")
def copysign(magnitude: Operand, sign: Operand) -> Tensor:
    magnitude, sign = promoted(magnitude, sign, floating=True)
    return torch.where(signbit(sign), -magnitude.abs(), magnitude.abs())
