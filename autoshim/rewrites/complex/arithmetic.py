"""Arithmetic and comparisons of complex numbers, and conversions between Cartesian and polar form."""

from __future__ import annotations

import torch
from torch import Tensor

from autoshim.errors import Unservable
from autoshim.rewrites.basics import promote, where
from autoshim.rewrites.complex.basics import (
    Operand,
    as_complex,
    as_real,
    formula,
    from_parts,
    is_real,
    pairs_of,
    parts,
    parts_of,
    place_of,
    promoted_pairs,
    promoted_parts,
)


@formula("complex")
def cartesian(real: Tensor, imag: Tensor) -> Tensor:
    return from_parts(*promote(real, imag))


@formula("polar")
def polar(size: Tensor, phase: Tensor) -> Tensor:
    return from_parts(size * phase.cos(), size * phase.sin())


@formula("abs")
def absolute(tensor: Tensor) -> Tensor:
    return torch.hypot(*parts(tensor))


@formula("angle")
def angle(tensor: Tensor) -> Tensor:
    real, imag = parts(tensor)
    return torch.atan2(imag, real)


@formula("sgn")
def sgn(tensor: Tensor) -> Tensor:
    size = absolute(tensor)
    return as_complex(as_real(tensor) / where(size == 0, 1, size).unsqueeze(-1))


@formula("_conj_physical", "conj_physical")
def conjugate(tensor: Tensor) -> Tensor:
    real, imag = parts(tensor)
    return from_parts(real, imag.neg())


@formula("neg")
def neg(tensor: Tensor) -> Tensor:
    return as_complex(as_real(tensor).neg())


@formula("add.Tensor")
def add(first: Operand, second: Operand, alpha: complex) -> Tensor:
    if isinstance(alpha, complex):
        second, alpha = second * alpha, 1
    first, second = promoted_pairs(first, second)
    return as_complex(first.add(second, alpha=alpha))


@formula("sub.Tensor")
def sub(first: Operand, second: Operand, alpha: complex) -> Tensor:
    return add(first, second, -alpha)


@formula("rsub.Tensor")
def rsub(first: Operand, second: Operand, alpha: complex) -> Tensor:
    return add(second, first, -alpha)


def _pairs_and_factor(operand: Operand, factor: Operand) -> tuple[Tensor, Tensor]:
    """Return the operand as (real, imag) pairs, and a real factor shaped to broadcast over both parts."""
    place = place_of(operand, factor)
    return pairs_of(operand, *place), parts_of(factor, *place)[0].unsqueeze(-1)


@formula("mul.Tensor")
def mul(first: Operand, second: Operand) -> Tensor:
    if is_real(first) or is_real(second):
        return as_complex(torch.mul(*_pairs_and_factor(*((second, first) if is_real(first) else (first, second)))))
    (a, b), (c, d) = promoted_parts(first, second)
    return from_parts((a * c).sub_(b * d), (a * d).add_(b * c))


@formula("div.Tensor")
def div(first: Operand, second: Operand) -> Tensor:
    """Divide by Smith's method, which avoids the squares that could overflow."""
    if is_real(second):
        return as_complex(torch.div(*_pairs_and_factor(first, second)))
    (a, b), (c, d) = promoted_parts(first, second)
    is_flat = c.abs() >= d.abs()
    longer = torch.where(is_flat, c, d)
    # Scale the divisor by its larger part. A zero divisor counts as real, so that the quotient is infinite.
    ratio = where(longer == 0, 0, torch.where(is_flat, d, c) / longer)
    x, y = where(is_flat, 1, ratio), where(is_flat, ratio, 1)
    scale = (c * x).add_(d * y)
    return from_parts((a * x).add_(b * y).div_(scale), (b * x).sub_(a * y).div_(scale))


@formula("div.Tensor_mode")
def div_with_mode(first: Operand, second: Operand, rounding_mode: str | None) -> Tensor:
    if rounding_mode:
        raise Unservable("complex numbers are not rounded")
    return div(first, second)


@formula("reciprocal")
def reciprocal(tensor: Tensor) -> Tensor:
    return div(1, tensor)


@formula("addcmul")
def addcmul(addend: Tensor, first: Tensor, second: Tensor, value: complex) -> Tensor:
    return addend.add(first * second, alpha=value)


@formula("addcdiv")
def addcdiv(addend: Tensor, first: Tensor, second: Tensor, value: complex) -> Tensor:
    return addend.add(first / second, alpha=value)


@formula("lerp.Scalar", "lerp.Tensor")
def lerp(start: Tensor, end: Tensor, weight: Operand) -> Tensor:
    return start + (end - start) * weight


@formula("eq.Tensor", "eq.Scalar")
def eq(first: Operand, second: Operand) -> Tensor:
    (a, b), (c, d) = promoted_parts(first, second)
    return (a == c) & (b == d)


@formula("ne.Tensor", "ne.Scalar")
def ne(first: Operand, second: Operand) -> Tensor:
    (a, b), (c, d) = promoted_parts(first, second)
    return (a != c) | (b != d)


@formula("isnan")
def isnan(tensor: Tensor) -> Tensor:
    return ne(tensor, tensor)


@formula("logical_not")
def logical_not(tensor: Tensor) -> Tensor:
    return eq(tensor, 0)


@formula("equal")
def equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.equal(*promoted_pairs(first, second))


@formula("where.self")
def select(condition: Tensor, chosen: Operand, otherwise: Operand) -> Tensor:
    chosen, otherwise = promoted_pairs(chosen, otherwise)
    return as_complex(torch.where(condition.unsqueeze(-1), chosen, otherwise))
