"""Exact remainders and whole quotients of float32, by long division of the significands in int64.

`a - b * floor(a / b)` is only as exact as the last bit of `a`. Also, a GPU may compute `a / b` as `a * (1 / b)`, which
can give slightly less than an exact integer quotient.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from autoshim.errors import Unservable
from autoshim.rewrites.basics import chunks, clamp_max, constant, indicator, where
from autoshim.rewrites.integers import LongDivision
from autoshim.rewrites.tables import table

SCALES = 129  # One for each power of 4 in float32's range.
BIAS = 76
_BYTES_FOR_AN_ELEMENT = 128  # The temporaries that are alive at once take this much.
_WHOLE_ABOVE = 15  # Past this gap between the operands' scales, a quotient is too large to have a fraction.


def _powers(first: int, step: int, count: int, dtype: torch.dtype) -> Tensor:
    return torch.tensor([2.0 ** (first + step * n) for n in range(count)], dtype=torch.float64, device="cpu").to(dtype)


def _two_to(index: Tensor, first: int, step: int, count: int, dtype: torch.dtype) -> Tensor:
    """`2 ** (first + step * index)`, from a table: a GPU's `exp2` need not be exact."""
    return table(index, _powers, first, step, count, dtype).index_select(0, index.int().reshape(-1)).view(index.shape)


def significand(size: Tensor) -> tuple[Tensor, Tensor]:
    """Split positive normal floats into `(integer, scale)`, such that `size == integer * 4 ** (scale - 76)`.

    `integer` is an int64 below 2**28, and `scale` is a float32 that holds a whole number from 0 to 128. `integer` has
    spare bits, so the split is exact even if the GPU's `log2` is slightly off.
    """
    scale = size.log2().mul_(0.5).add_(SCALES // 2).floor_()
    factor = _two_to(scale, BIAS, -1, SCALES, torch.float32)
    return (size * factor).mul_(factor).long(), scale


class _Operands:
    """The significands and scales of a dividend and a divisor.

    Both are replaced by 1 where no long division applies: a smaller or non-finite dividend, or a zero, subnormal or NaN
    divisor.
    """

    def __init__(self, dividend: Tensor, divisor: Tensor) -> None:
        if dividend.dtype != torch.float32:
            raise Unservable("its long division is for float32")
        a, b = dividend.abs(), divisor.abs()
        self.sign = dividend.sign() * divisor.sign()
        self.is_smaller = a < b
        self.is_divided = (a >= b) & (a < constant(math.inf, a)) & (b >= constant(torch.finfo(b.dtype).tiny, b))
        self.dividend, scale = significand(where(self.is_divided, a, 1))
        self.divisor, self.scale = significand(where(self.is_divided, b, 1))
        self.gap = scale.add_(self.scale.neg())
        self._division = LongDivision(self.divisor)

    def reduced(self, number: Tensor) -> Tensor:
        """Reduce `number` modulo the divisor, to a value below twice the divisor."""
        return self._division.step(self._division.step(number)[1])[1]

    def divided(self, number: Tensor) -> tuple[Tensor, Tensor]:
        """The quotient and the remainder of a number below 2**62."""
        first, rest = self._division.step(number)
        second, rest = self._division.step(rest)
        less = rest + self._division.minus_divisor
        fits = less.float() >= constant(0, self.gap)
        return first + second + indicator(fits, torch.int64), torch.where(fits, less, rest)

    def quotient(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return a mask of where the quotient is valid, the integer quotient of the magnitudes, and its remainder."""
        shift = _two_to(clamp_max(self.gap, _WHOLE_ABOVE), 0, 2, _WHOLE_ABOVE + 1, torch.int64)
        return self.is_divided & (self.gap <= constant(_WHOLE_ABOVE, self.gap)), *self.divided(self.dividend * shift)


def _in_chunks(divide: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """Decorate a division to run in chunks on large operands, since it holds many int64 temporaries."""

    @functools.wraps(divide)
    def chunked(dividend: Tensor, divisor: Tensor) -> Tensor:
        shape = torch.broadcast_shapes(dividend.shape, divisor.shape)
        count = shape.numel()
        parts = chunks(count, count * _BYTES_FOR_AN_ELEMENT, 10 * count * dividend.itemsize)
        if len(parts) < 2:
            return divide(dividend, divisor)
        operands = [each.expand(shape).reshape(-1) if each.dim() else each for each in (dividend, divisor)]
        results = [divide(*(each[part] if each.dim() else each for each in operands)) for part in parts]
        return torch.cat(results).view(shape)

    return chunked


@_in_chunks
def remainder(dividend: Tensor, divisor: Tensor) -> Tensor:
    """The remainder with the dividend's sign, as in `fmod`.

    `4 ** gap` is taken modulo the divisor, by squaring twice.
    """
    operands = _Operands(dividend, divisor)
    high = (operands.gap * 0.25).floor_()
    power = _two_to(high, 0, 2, 32, torch.int64)
    for _ in range(2):
        power = operands.reduced(power)
        power = power * power
    low = _two_to(high.mul_(-4).add_(operands.gap), 0, 2, 4, torch.int64)
    rest = operands.divided(operands.reduced(power).mul_(operands.dividend).mul_(low))[1]
    factor = _two_to(operands.scale, -BIAS, 1, SCALES, torch.float32)
    rest = rest.float().mul_(factor).mul_(factor).mul_(dividend.sign())
    return torch.where(operands.is_smaller, dividend, where(operands.is_divided, rest, math.nan))


@_in_chunks
def floored(dividend: Tensor, divisor: Tensor) -> Tensor:
    """The floor of the exact quotient."""
    operands, estimate = _Operands(dividend, divisor), dividend / divisor
    is_known, whole, rest = operands.quotient()
    is_negative = operands.sign < constant(0, estimate)
    whole = (whole + indicator(is_negative & (rest != constant(0, rest)), torch.int64)).float()
    small = where(is_negative, constant(-1, estimate), 0)
    return torch.where(is_known, whole.mul_(operands.sign), torch.where(operands.is_smaller, small, estimate))


@_in_chunks
def truncated(dividend: Tensor, divisor: Tensor) -> Tensor:
    """Round the quotient to float32, then truncate it. So 1 / 0.1 gives 10, although the float 0.1 is a little more."""
    operands, estimate = _Operands(dividend, divisor), dividend / divisor
    is_known, whole, rest = operands.quotient()
    whole, size = whole.float(), operands.divisor.float()
    above = whole + 1
    is_rounded_up = rest.float().add_(size.neg()).div_(size).add_(above) == above
    whole = torch.where(is_rounded_up, above, whole).mul_(operands.sign)
    return torch.where(is_known, whole, where(operands.is_smaller, 0, estimate))
