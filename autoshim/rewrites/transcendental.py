"""Logarithms, exponentials, hyperbolic and error functions, in forms that neither overflow nor cancel.

A GPU computes many of these with an absolute error of about 1e-7, which swamps a small result. So near a zero of the
function, a few terms of its Taylor series are used instead.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.dispatch.reroute import natively
from autoshim.errors import Unservable
from autoshim.rewrites import powers
from autoshim.rewrites.basics import Operand, clamp_max, constant, one_minus, polynomial, promote, require_real, where


@implements("hypot")
def hypot(first: Operand, second: Operand) -> Tensor:
    """`hypot` from the ratio of the sides, since their squares could overflow."""
    a, b = (side.abs() for side in promote(first, second))
    longer, shorter = torch.where(a > b, a, b), torch.where(a > b, b, a)
    ratio = where(shorter == 0, 0, shorter / longer)
    return where(a.isinf() | b.isinf(), math.inf, longer * (ratio * ratio + 1).sqrt())


@implements("xlogy.Tensor")
def xlogy(x: Operand, y: Operand) -> Tensor:
    x, y = promote(x, y, floating=True)
    return where((x == 0) & (y == y), 0, x * y.log())


@implements("special_xlog1py")
def xlog1py(x: Operand, y: Operand) -> Tensor:
    x, y = promote(x, y, floating=True)
    return where((x == 0) & (y == y), 0, x * y.log1p())


@implements("logaddexp")
def logaddexp(first: Operand, second: Operand, unit: float = 1) -> Tensor:
    a, b = promote(first, second)
    require_real(a)
    # The difference of equal infinities would be NaN.
    return where(a == b, 0, (a - b).abs_()).mul_(-unit).exp_().log1p().mul_(1 / unit).add_(torch.where(a > b, a, b))


@implements("logaddexp2")
def logaddexp2(first: Operand, second: Operand) -> Tensor:
    return logaddexp(first, second, math.log(2))


@implements("logit")
def logit(tensor: Tensor, eps: float | None) -> Tensor:
    (p,) = promote(tensor, floating=True)
    if eps is not None and eps >= 0:
        p = where(p < eps, eps, clamp_max(p, 1 - eps))
    return (p / one_minus(p)).log()


@implements("logit_backward")
def logit_backward(grad: Tensor, tensor: Tensor, eps: float | None) -> Tensor:
    grad, p = promote(grad, tensor)
    low, outside = (0, math.nan) if eps is None or eps < 0 else (eps, 0)
    return where((p < low) | (p > 1 - low), outside, grad / (p * one_minus(p)))


@implements("exp2")
def exp2(tensor: Tensor) -> Tensor:
    return (promote(tensor, floating=True)[0] * math.log(2)).exp()


def single(tensor: Operand) -> Tensor:
    """The operand in float32. Declines float64, since the series here are accurate only to float32."""
    (x,) = promote(tensor, floating=True)
    if x.dtype != torch.float32:
        raise Unservable("its series is as exact as float32 only")
    return x


def _with_odd_series(x: Tensor, reach: float, terms: Sequence[float], elsewhere: Tensor) -> Tensor:
    """`terms[0] * x + terms[1] * x ** 3 + ...` where `abs(x) < reach`."""
    square = x * x
    return torch.where(square < constant(reach**2, x), polynomial(square, terms).mul_(x), elsewhere)


@implements("expm1")
def expm1(tensor: Tensor) -> Tensor:
    x = single(tensor)
    return torch.where(x.abs() < constant(0.03, x), polynomial(x, (1, 1 / 2, 1 / 6)).mul_(x), x.exp().add_(-1))


def _log1p_series(x: Tensor, unit: float = 1) -> tuple[Tensor, Tensor]:
    """Return a mask of where `x` is near 0, and `log1p(x) / unit` there by the series of 2 atanh(x / (2 + x))."""
    is_near, ratio = x.abs() < constant(0.06, x), x / (x + 2)
    return is_near, (ratio * ratio).mul_(2 / 3 / unit).add_(2 / unit).mul_(ratio)


@implements("log1p")
def log1p(tensor: Tensor) -> Tensor:
    x = single(tensor)
    return torch.where(*_log1p_series(x), (x + 1).log_())


def _logarithm(name: str, base: float, tensor: Tensor) -> Tensor:
    x = single(tensor)
    result = torch.where(*_log1p_series(x + -1, math.log(base)), natively(name, x))
    return powers.exact_at_powers(base, x, result) if base == 10 else result


for _name, _base in (("log", math.e), ("log2", 2), ("log10", 10)):
    implements(_name)(functools.partial(_logarithm, _name, _base))


@implements("special_entr")
def entr(tensor: Tensor) -> Tensor:
    (x,) = promote(tensor, floating=True)
    return where(x < 0, -math.inf, xlogy(x, x).neg_())


@implements("tanh")
def tanh(tensor: Tensor) -> Tensor:
    x = single(tensor)
    return _with_odd_series(x, 0.06, (1, -1 / 3), natively("tanh", x))


@implements("sinh")
def sinh(tensor: Tensor) -> Tensor:
    """`sinh` from `exp(x / 2)`, since `exp(x)` overflows before the result does."""
    x = single(tensor)
    up = (x * 0.5).exp_()
    down = up.reciprocal()
    return _with_odd_series(x, 0.1, (1, 1 / 6), down.neg().add_(up).mul_(0.5).mul_(down.add_(up)))


@implements("cosh")
def cosh(tensor: Tensor) -> Tensor:
    """`cosh` from `exp(abs(x) / 2)`, since `exp(x)` overflows before the result does."""
    root = single(tensor).abs().mul_(0.5).exp_()
    half = (root * 0.5).mul_(root)
    return half.reciprocal().mul_(0.25).add_(half)


def _with_asymptote(size: Tensor, nearer: Tensor) -> Tensor:
    """Use `log(2 * size)` for a large `size`, where the formulas of `asinh` and `acosh` overflow, else `nearer`."""
    return torch.where(size > constant(1e4, size), size.log().add_(math.log(2)), nearer)


@implements("asinh")
def asinh(tensor: Tensor) -> Tensor:
    x = single(tensor)
    result = _with_asymptote(x.abs(), (x * x).add_(1).sqrt_().add_(x.abs()).log_()).mul_(x.sign())
    return _with_odd_series(x, 0.15, (1, -1 / 6, 3 / 40), result)


@implements("acosh")
def acosh(tensor: Tensor) -> Tensor:
    x = single(tensor)
    excess = x + -1
    return _with_asymptote(x, (x + 1).sqrt_().mul_(excess.sqrt()).add_(excess).log1p())


@implements("atanh")
def atanh(tensor: Tensor) -> Tensor:
    x = single(tensor)
    return _with_odd_series(x, 0.1, (1, 1 / 3, 1 / 5), (x + 1).div_(one_minus(x)).log_().mul_(0.5))


@implements("erf")
def erf(tensor: Tensor) -> Tensor:
    x = single(tensor)
    return _with_odd_series(x, 0.2, [term * 2 / math.sqrt(math.pi) for term in (1, -1 / 3, 1 / 10)], natively("erf", x))


# A minimax fit of `erfc(x) * exp(x * x) / t` in `t = 1 / (1 + x / 2)`, to 1.4e-6 of its value for x from 0 to 10.1.
_ERFC_TERMS = (0.282328382, 0.277624106, 0.281278507, 0.0384936312, 0.388369937, -0.35612592, 0.0880299659)


@implements("erfc")
def erfc(tensor: Tensor) -> Tensor:
    x = single(tensor)
    t = x.abs().mul_(0.5).add_(1).reciprocal_()
    tail = polynomial(t, _ERFC_TERMS).mul_(t).mul_(x.neg().mul_(x).exp_())
    return torch.where(x < constant(0.5, x), one_minus(natively("erf", x)), tail)
