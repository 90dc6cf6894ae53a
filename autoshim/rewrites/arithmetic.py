"""Elementwise arithmetic."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.dispatch.reroute import natively
from autoshim.errors import Unservable
from autoshim.ops.call import Call
from autoshim.rewrites import integers, powers, quotients
from autoshim.rewrites.basics import (
    EXACT_IN_FLOAT32,
    Operand,
    clone,
    constant,
    dtype_and_device,
    is_floating,
    is_integer,
    item,
    promote,
    where,
)


@implements("lerp.Scalar")
def lerp(start: Tensor, end: Tensor, weight: float) -> Tensor:
    """Interpolate from the nearer end, so that weights of 0 and 1 are exact."""
    start, end = promote(start, end)
    return start + (end - start) * weight if abs(weight) < 0.5 else end + (end - start) * (weight - 1)


@implements("lerp_.Scalar")
def lerp_(start: Tensor, end: Tensor, weight: float) -> Tensor:
    """In-place `lerp` without a copy, for Adam's update of its first moment."""
    if abs(weight) < 0.5 and start.dtype is torch.float32:
        return start.add_((end - start).mul_(weight))
    return start.copy_(lerp(start, end, weight))


@implements("lerp.Tensor")
def lerp_by_tensor(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    start, end, weight = promote(start, end, weight)
    near = weight.abs() < 0.5
    return torch.where(near, start, end) + torch.where(near, weight, weight - 1) * (end - start)


@implements("add.Tensor", "add.Scalar")
def add(first: Operand, second: Operand, alpha: float) -> Tensor:
    first, second = promote(first, second)
    if alpha != 1:
        second = second * alpha if second.is_floating_point() else integers.scaled(second, alpha)
    return first + second


def _is_all_float32(call: Call) -> bool:
    operands = call.arguments["self"], call.arguments["other"]
    return all(isinstance(each, Tensor) and each.dtype == torch.float32 and each.dim() for each in operands)


@implements("add_.Tensor", when=lambda call: call.arguments["alpha"] != 1 and _is_all_float32(call))
def add_(tensor: Tensor, other: Tensor, alpha: float) -> Tensor:
    """In-place `add` with `alpha`, without a copy. Optimizers call it at each step."""
    return tensor.add_(other * alpha)


def _counts(call: Call) -> bool:
    """An int32 or int64 tensor plus a whole number."""
    tensor, step = call.arguments["self"], call.arguments["other"]
    return tensor.dtype in (torch.int32, torch.int64) and type(step) is int and call.arguments["alpha"] == 1


@implements("add_.Tensor", when=_counts)
def count_(tensor: Tensor, step: int, alpha: float) -> Tensor:
    """Add a Python int in place without a copy, as batch norm does to `num_batches_tracked`."""
    return tensor.add_(constant(step, tensor))


@implements("sub.Tensor", "sub.Scalar")
def sub(minuend: Operand, subtrahend: Operand, alpha: float) -> Tensor:
    return add(minuend, subtrahend, -alpha)


@implements("rsub.Tensor", "rsub.Scalar")
def rsub(subtrahend: Operand, minuend: Operand, alpha: float) -> Tensor:
    return add(minuend, subtrahend, -alpha)


@implements("neg")
def neg(tensor: Tensor) -> Tensor:
    return integers.scaled(tensor, -1) if is_integer(tensor) else tensor * -1


@implements("addcmul")
def addcmul(tensor: Tensor, first: Tensor, second: Tensor, value: float) -> Tensor:
    tensor, first, second = promote(tensor, first, second)
    return add(tensor, first * second, int(value) if is_integer(tensor) else value)


@implements("addcdiv")
def addcdiv(tensor: Tensor, first: Tensor, second: Tensor, value: float) -> Tensor:
    tensor, first, second = promote(tensor, first, second)
    return add(tensor, first / second, value)


def _on_the_host(operand: Operand) -> float | None:
    """The operand's value, if reading it needs no copy from the device."""
    return item(operand) if not isinstance(operand, Tensor) or (operand.is_cpu and operand.dim() == 0) else None


def _division(dividend: Operand, divisor: Operand) -> list[Tensor]:
    operands = promote(dividend, divisor)
    if is_integer(operands[0]) and _on_the_host(divisor) == 0:
        raise Unservable("an integer is divided by zero")
    return operands


def _divides_exactly(divisor: Operand) -> bool:
    """Whether the divisor is a host scalar that is a power of two from 1 up, so the quotient needs no rounding."""
    number = _on_the_host(divisor)
    return number is not None and 1 <= number <= EXACT_IN_FLOAT32 and math.frexp(number)[0] == 0.5


@implements("div.Tensor", "div.Tensor_mode")
def div(dividend: Operand, divisor: Operand, rounding_mode: str | None = None) -> Tensor:
    if not rounding_mode:
        return torch.div(*promote(dividend, divisor, floating=True))
    a, b = _division(dividend, divisor)
    if is_integer(a):
        return integers.divide(a, b, floor=rounding_mode == "floor")[0]
    if rounding_mode == "trunc":
        dtype = dtype_and_device((dividend, divisor))[0]
        if dtype != a.dtype:  # PyTorch rounds the quotient to 16 bits before it truncates.
            return trunc((a / b).to(dtype))
        return trunc(a / b) if _divides_exactly(divisor) else quotients.truncated(a, b)
    zero = constant(0, a)
    if _divides_exactly(divisor):
        floor = (a / b).floor_()
        floor = where((floor == zero) & (a < zero), -1, floor)  # The quotient has underflowed.
    else:
        floor = quotients.floored(a, b)
    # PyTorch computes it from the remainder, which is NaN for an infinite dividend.
    return where(a.isinf() & (b != zero), math.nan, floor)


@implements("floor_divide")
def floor_divide(dividend: Operand, divisor: Operand) -> Tensor:
    return div(dividend, divisor, "floor")


def _modulo(dividend: Operand, divisor: Operand, floor: bool) -> Tensor:
    dtype = dtype_and_device((dividend, divisor))[0]
    if dtype in (torch.float16, torch.bfloat16):  # PyTorch rounds a number to the tensor's dtype first.
        dividend, divisor = (
            torch.as_tensor(each, device=getattr(each, "device", "cpu")).to(dtype) for each in (dividend, divisor)
        )
    a, b = _division(dividend, divisor)
    if is_integer(a):
        return integers.divide(a, b, floor=floor)[1]
    rest = trunc(a / b).mul_(-b).add_(a) if _divides_exactly(divisor) else quotients.remainder(a, b)
    return torch.where(rest * b.sign() < constant(0, rest), rest + b, rest) if floor else rest


implements("remainder.Tensor", "remainder.Scalar_Tensor")(functools.partial(_modulo, floor=True))
implements("fmod.Tensor")(functools.partial(_modulo, floor=False))

# The exponents that PyTorch special-cases, with its formulas. They are exact where exp(exponent * log(base)) is not.
_SIMPLE_POWERS: dict[float, Callable[[Tensor], Tensor]] = {
    0: torch.ones_like,
    1: clone,
    3: lambda x: (x * x).mul_(x),
    -1: torch.reciprocal,
    -2: lambda x: (x * x).reciprocal_(),
    0.5: torch.sqrt,
    -0.5: torch.rsqrt,
}


@implements("pow.Tensor_Scalar", when=is_floating)
def float_to_a_number(base: Tensor, exponent: float) -> Tensor:
    if exponent == 2 and base.is_floating_point():
        return base * base
    if exponent == 3 and base.dtype == torch.float16:  # The square overflows only if the cube does.
        return (base * base).mul_(base)
    (x,) = promote(base, floating=True)
    if exponent in _SIMPLE_POWERS:
        return _SIMPLE_POWERS[exponent](x)
    if exponent in range(4, 17):  # Products are exact wherever the result is a whole number below 2 ** 24.
        result = x
        for bit in f"{int(exponent):b}"[1:]:
            result = (result * result).mul_(x) if bit == "1" else result * result
        return result
    if not abs(exponent) < EXACT_IN_FLOAT32:
        return float_power(x, exponent)
    return natively("pow.Tensor_Scalar", where(x.isinf(), math.inf, x) if exponent % 1 else x, exponent)


@implements("pow.Tensor_Tensor", when=is_floating)
def float_power(base: Operand, exponent: Operand) -> Tensor:
    """`pow` with its special cases corrected.

    A GPU computes exp(exponent * log(base)), and supports a negative base only for small integer exponents.
    """
    base, exponent = promote(base, exponent)
    is_even = exponent.abs() >= EXACT_IN_FLOAT32
    base = torch.where(is_even | (base.isinf() & (exponent != exponent.floor())), base.abs(), base)
    result = torch.where(exponent == 1, base, natively("pow.Tensor_Tensor", base, exponent))
    return where((exponent == 0) | (base == 1), 1, result)


@implements("pow.Tensor_Scalar", "pow.Tensor_Tensor")
def power(base: Operand, exponent: Operand) -> Tensor:
    bases, exponents = promote(base, exponent)
    if is_integer(bases):
        return integers.power(bases, exponents if isinstance(exponent, Tensor) else int(exponent))
    return bases.pow(exponents)


@implements("pow.Scalar")
def power_of_a_number(base: float, exponent: Tensor) -> Tensor:
    bases, exponent = promote(base, exponent)
    if not exponent.is_floating_point() or not 0 < base < math.inf:
        return power(bases, exponent)
    if base == 1:
        return torch.ones_like(exponent)
    result = (exponent * math.log2(base)).exp2()  # Whole powers of 2 are exact this way.
    if base % 1 or base <= 2 or exponent.dtype != torch.float32:
        return result
    return torch.where(exponent == exponent.floor(), powers.looked_up(float(base), exponent), result)


@implements("ceil")
def ceil_of_integers(tensor: Tensor) -> Tensor:
    if not is_integer(tensor):
        raise Unservable("it is for integers, which are whole already")
    return clone(tensor)


@implements("trunc")
def trunc(tensor: Tensor) -> Tensor:
    return (
        torch.where(tensor < constant(0, tensor), tensor.ceil(), tensor.floor())
        if tensor.is_floating_point()
        else clone(tensor)
    )


@implements("round.decimals")
def round_decimals(tensor: Tensor, decimals: int) -> Tensor:
    if not tensor.is_floating_point():
        raise Unservable("only floats are rounded to decimals")
    tensor, unit = promote(tensor, 10.0 ** abs(decimals))
    return (tensor * unit).round() / unit if decimals >= 0 else (tensor / unit).round() * unit
