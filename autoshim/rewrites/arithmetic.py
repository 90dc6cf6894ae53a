"""Elementwise arithmetic."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from autoshim.errors import Unservable
from autoshim.rewrites import integers
from autoshim.rewrites.basics import Operand, clone, constant, is_integer, item, promote, where
from autoshim.rewrites.registry import rewrite


@rewrite("lerp.Scalar")
def lerp(start: Tensor, end: Tensor, weight: float) -> Tensor:
    """From the nearer end, so that both ends are exact."""
    start, end = promote(start, end)
    return start + (end - start) * weight if abs(weight) < 0.5 else end + (end - start) * (weight - 1)


@rewrite("lerp_.Scalar")
def lerp_(start: Tensor, end: Tensor, weight: float) -> Tensor:
    """Adam's update of its first moment: worth a form that needs no copy."""
    if abs(weight) < 0.5 and start.dtype is torch.float32:
        return start.add_(end - start, alpha=weight)
    return start.copy_(lerp(start, end, weight))


@rewrite("lerp.Tensor")
def lerp_by_tensor(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    start, end, weight = promote(start, end, weight)
    near = weight.abs() < 0.5
    return torch.where(near, start, end) + torch.where(near, weight, weight - 1) * (end - start)


@rewrite("add.Tensor", "add.Scalar")
def add(first: Operand, second: Operand, alpha: float) -> Tensor:
    first, second = promote(first, second)
    if alpha != 1:
        second = second * alpha if second.is_floating_point() else integers.scaled(second, alpha)
    return first + second


@rewrite("sub.Tensor", "sub.Scalar")
def sub(minuend: Operand, subtrahend: Operand, alpha: float) -> Tensor:
    return add(minuend, subtrahend, -alpha)


@rewrite("rsub.Tensor", "rsub.Scalar")
def rsub(subtrahend: Operand, minuend: Operand, alpha: float) -> Tensor:
    return add(minuend, subtrahend, -alpha)


@rewrite("neg")
def neg(tensor: Tensor) -> Tensor:
    return integers.scaled(tensor, -1) if is_integer(tensor) else tensor * -1


@rewrite("addcmul")
def addcmul(tensor: Tensor, first: Tensor, second: Tensor, value: float) -> Tensor:
    tensor, first, second = promote(tensor, first, second)
    return add(tensor, first * second, int(value) if is_integer(tensor) else value)


@rewrite("addcdiv")
def addcdiv(tensor: Tensor, first: Tensor, second: Tensor, value: float) -> Tensor:
    tensor, first, second = promote(tensor, first, second)
    return add(tensor, first / second, value)


def _division(dividend: Operand, divisor: Operand) -> list[Tensor]:
    operands = promote(dividend, divisor)
    is_known = not isinstance(divisor, Tensor) or (divisor.is_cpu and divisor.dim() == 0)
    if is_integer(operands[0]) and is_known and item(divisor) == 0:
        raise Unservable("an integer is divided by zero")
    return operands


@rewrite("div.Tensor", "div.Tensor_mode")
def div(dividend: Operand, divisor: Operand, rounding_mode: str | None = None) -> Tensor:
    if not rounding_mode:
        return torch.div(*promote(dividend, divisor, floating=True))
    dividend, divisor = _division(dividend, divisor)
    if is_integer(dividend):
        return integers.divide(dividend, divisor, floor=rounding_mode == "floor")[0]
    quotient = dividend / divisor
    if rounding_mode == "trunc":
        return trunc(quotient)
    # A negative quotient that has vanished still rounds down. PyTorch goes by the remainder, which infinity lacks.
    zero = constant(0, quotient)
    floor = where((quotient == zero) & (dividend * divisor.sign() < zero), -1, quotient.floor())
    return where(dividend.isinf() & (divisor != zero), math.nan, floor)


@rewrite("floor_divide")
def floor_divide(dividend: Operand, divisor: Operand) -> Tensor:
    return div(dividend, divisor, "floor")


@rewrite("remainder.Tensor", "remainder.Scalar_Tensor")
def remainder(dividend: Operand, divisor: Operand) -> Tensor:
    dividend, divisor = _division(dividend, divisor)
    if is_integer(dividend):
        return integers.divide(dividend, divisor, floor=True)[1]
    rest = dividend.fmod(divisor)
    return torch.where(rest * divisor.sign() < 0, rest + divisor, rest)


@rewrite("fmod.Tensor")
def fmod(dividend: Operand, divisor: Operand) -> Tensor:
    dividend, divisor = _division(dividend, divisor)
    if is_integer(dividend):
        return integers.divide(dividend, divisor, floor=False)[1]
    rest = dividend.abs().remainder(divisor.abs())
    return torch.where(dividend < 0, -rest, rest)


@rewrite("pow.Tensor_Scalar", "pow.Tensor_Tensor")
def power(base: Operand, exponent: Operand) -> Tensor:
    bases, exponents = promote(base, exponent)
    if is_integer(bases):
        return integers.power(bases, exponents if isinstance(exponent, Tensor) else int(exponent))
    return bases.pow(exponents)


@rewrite("pow.Scalar")
def power_of_a_number(base: float, exponent: Tensor) -> Tensor:
    bases, exponent = promote(base, exponent)
    if not exponent.is_floating_point() or not 0 < base < math.inf:
        return power(bases, exponent)
    # Whole powers of 2 are exact this way.
    return torch.ones_like(exponent) if base == 1 else (exponent * math.log2(base)).exp2()


@rewrite("ceil")
def ceil_of_integers(tensor: Tensor) -> Tensor:
    if not is_integer(tensor):
        raise Unservable("it is for integers, which are whole already")
    return clone(tensor)


@rewrite("trunc")
def trunc(tensor: Tensor) -> Tensor:
    return torch.where(tensor < 0, tensor.ceil(), tensor.floor()) if tensor.is_floating_point() else clone(tensor)


@rewrite("round.decimals")
def round_decimals(tensor: Tensor, decimals: int) -> Tensor:
    if not tensor.is_floating_point():
        raise Unservable("only floats are rounded to decimals")
    tensor, unit = promote(tensor, 10.0 ** abs(decimals))
    return (tensor * unit).round() / unit if decimals >= 0 else (tensor / unit).round() * unit
