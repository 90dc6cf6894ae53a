"""Exponentials, logarithms, roots and powers of complex numbers, on their principal branches."""

from __future__ import annotations

import cmath
import math

import torch
from torch import Tensor

from autoshim.errors import Unservable
from autoshim.rewrites.basics import clone, where
from autoshim.rewrites.complex.basics import Operand, as_complex, formula, from_parts, parts, promoted_pairs

# Up to this power, products are quicker than a logarithm, and exact for whole numbers.
_MAX_MULTIPLIED = 8
# With a tensor for the exponent, the CPU leaves `0 ** 0` to the C library, which gives NaN on Linux.
_ZERO_TO_THE_ZERO = torch.pow(*torch.zeros(2, dtype=torch.complex64, device="cpu")).item()


def _scaled(size: Tensor, factor: Tensor) -> Tensor:
    """A product in which 0 times an overflowed magnitude is 0, and not NaN."""
    return where(factor == 0, factor, size * factor)


@formula("exp")
def exp(tensor: Tensor) -> Tensor:
    x, y = parts(tensor)
    size = x.exp()
    return from_parts(size * y.cos(), _scaled(size, y.sin()))


@formula("expm1")
def expm1(tensor: Tensor) -> Tensor:
    x, y = parts(tensor)
    return from_parts(x.expm1() * y.cos() - (y * 0.5).sin().square() * 2, _scaled(x.exp(), y.sin()))


@formula("exp2")
def exp2(tensor: Tensor) -> Tensor:
    return exp(tensor * math.log(2))


@formula("log")
def log(tensor: Tensor) -> Tensor:
    return from_parts(tensor.abs().log(), tensor.angle())


@formula("log2")
def log2(tensor: Tensor) -> Tensor:
    return log(tensor) / math.log(2)


@formula("log10")
def log10(tensor: Tensor) -> Tensor:
    return log(tensor) / math.log(10)


@formula("log1p")
def log1p(tensor: Tensor) -> Tensor:
    x, y = parts(tensor)
    near = (x * (x + 2) + y * y).log1p() * 0.5
    return from_parts(torch.where(tensor.abs() < 0.5, near, torch.hypot(x + 1, y).log()), torch.atan2(y, x + 1))


@formula("sqrt")
def sqrt(tensor: Tensor) -> Tensor:
    """Computes the larger part of the root from a sum and the smaller part from that, which avoids cancellation."""
    x, y = parts(tensor)
    longer = (tensor.abs() * 0.5 + x.abs() * 0.5).sqrt()
    shorter = where(longer == 0, 0, y.abs() / longer * 0.5)
    return from_parts(torch.where(x >= 0, longer, shorter), torch.where(x >= 0, shorter, longer).copysign(y))


@formula("rsqrt")
def rsqrt(tensor: Tensor) -> Tensor:
    return sqrt(tensor).reciprocal()


@formula("pow.Tensor_Tensor")
def power(base: Operand, exponent: Operand) -> Tensor:
    is_always_one = _ZERO_TO_THE_ZERO == 1 or not isinstance(exponent, Tensor)
    base, exponent = map(as_complex, promoted_pairs(base, exponent))
    is_zero, real = base == 0, parts(exponent)[0]
    result = exp(exponent * log(base)).masked_fill(is_zero & (real > 0), 0)
    result = result.masked_fill(is_zero & (real < 0), complex(math.inf, math.nan))
    return result.masked_fill(exponent == 0, 1) if is_always_one else result


@formula("pow.Tensor_Scalar")
def power_of_tensor(base: Tensor, exponent: complex) -> Tensor:
    if not base.is_complex() or exponent not in (0.5, *range(-_MAX_MULTIPLIED, _MAX_MULTIPLIED + 1)):
        return power(base, exponent)
    if exponent in (0, 0.5):
        return sqrt(base) if exponent else torch.ones_like(base)
    count = int(exponent.real)
    product = math.prod([base] * (abs(count) - 1), start=base)
    return product.reciprocal() if count < 0 else clone(base) if product is base else product


@formula("pow.Scalar")
def power_of_number(base: complex, exponent: Tensor) -> Tensor:
    if not base:
        raise Unservable("zero has no logarithm")
    return exp(exponent * cmath.log(base))


@formula("sin")
def sin(tensor: Tensor) -> Tensor:
    x, y = parts(tensor)
    return from_parts(_scaled(y.cosh(), x.sin()), x.cos() * y.sinh())


@formula("cos")
def cos(tensor: Tensor) -> Tensor:
    x, y = parts(tensor)
    return from_parts(x.cos() * y.cosh(), _scaled(y.sinh(), x.sin()).neg())


@formula("sinh")
def sinh(tensor: Tensor) -> Tensor:
    x, y = parts(tensor)
    return from_parts(x.sinh() * y.cos(), _scaled(x.cosh(), y.sin()))


@formula("cosh")
def cosh(tensor: Tensor) -> Tensor:
    x, y = parts(tensor)
    return from_parts(x.cosh() * y.cos(), _scaled(x.sinh(), y.sin()))


def _tanh(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The real and imaginary parts of `tanh(x + iy)`. Each fraction is reduced by `cosh(x) ** 2`, to avoid overflow."""
    slope, cosine, damping = x.tanh(), y.cos(), x.cosh().reciprocal().square()
    scale = slope.square() + cosine.square() * damping
    return slope / scale, y.sin() * cosine * damping / scale


@formula("tanh")
def tanh(tensor: Tensor) -> Tensor:
    return from_parts(*_tanh(*parts(tensor)))


@formula("tan")
def tan(tensor: Tensor) -> Tensor:
    imag, real = _tanh(*parts(tensor)[::-1])
    return from_parts(real, imag)


@formula("sigmoid")
def sigmoid(tensor: Tensor) -> Tensor:
    return tanh(tensor * 0.5) * 0.5 + 0.5
