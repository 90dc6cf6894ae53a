"""Exact integer arithmetic from sums, products and comparisons of tensors.

Some backends compute only those ops at full integer width, and compute every other op, and every scalar, in float32.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.dispatch.reroute import upload
from autoshim.errors import Unservable
from autoshim.rewrites.basics import Operand, constant, is_integer, promote, where

# An estimate of a quotient in float32 is good for this many bits, even on a GPU.
_BITS_PER_ESTIMATE = 20


def scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor * constant(factor % 256 if tensor.dtype == torch.uint8 else factor, tensor)


class LongDivision:
    """Long division, with each digit estimated in float32.

    Estimates err towards zero, so a remainder keeps its sign.
    """

    def __init__(self, divisor: Tensor) -> None:
        self.minus_divisor = scaled(divisor, -1)
        self.inverse = divisor.float().reciprocal_().mul_(1 - 2.0**-_BITS_PER_ESTIMATE)

    def step(self, rest: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next partial quotient and the new remainder, which may still be as large as the divisor."""
        digit = (rest.float() * self.inverse).to(rest.dtype)
        return digit, (digit * self.minus_divisor).add_(rest)


def divide(dividend: Tensor, divisor: Tensor, floor: bool) -> tuple[Tensor, Tensor]:
    """The quotient and the remainder."""
    estimates = torch.iinfo(dividend.dtype).bits // _BITS_PER_ESTIMATE + 1
    if dividend.element_size() < 4:
        dividend, divisor = dividend.int(), divisor.int()
    division = LongDivision(divisor)
    zero, minus_divisor, inverse = constant(0, dividend), division.minus_divisor, division.inverse
    quotient, rest = division.step(dividend)
    for _ in range(estimates - 1):
        digit, rest = division.step(rest)
        quotient = quotient + digit
    # The divisor fits once more if subtracting it leaves the remainder's sign, or zero.
    negative = dividend.float() < 0
    opposite = negative ^ (inverse < 0)
    digit = where(opposite, constant(-1, rest), 1)
    less = rest + digit * minus_divisor
    fits = torch.where(negative, less.float() <= 0, less.float() >= 0)
    if floor:  # Rounding down is one more step away from zero.
        quotient, rest = torch.where(fits, quotient + digit, quotient), torch.where(fits, less, rest)
        fits, less = opposite & (rest != zero), rest + divisor
    return torch.where(fits, quotient + digit, quotient), torch.where(fits, less, rest)


def power(base: Tensor, exponent: Tensor | int) -> Tensor:
    """Integer `pow` by repeated squaring, which wraps around on overflow as PyTorch does."""
    result = torch.ones_like(base)
    if isinstance(exponent, int):
        if exponent < 0:
            raise Unservable("an integer is raised to a negative power")
        for digit in f"{exponent:b}":
            result = result * result * base if digit == "1" else result * result
        return result
    zero, square = constant(0, base), base
    for bit in range(torch.iinfo(base.dtype).max.bit_length()):
        result = torch.where(exponent & constant(1 << bit, base) != zero, result * square, result)
        square = square * square
    return where((exponent < zero) & (base != 1) & (base != -1), 0, result)


def _by_places(table: Callable[[Tensor], Tensor], places: Tensor) -> Tensor:
    """Look up each shift count in a table made on the CPU. A negative or too large count shifts every bit out."""
    if not is_integer(places):
        raise Unservable("only integers are shifted")
    bits = torch.iinfo(places.dtype).bits
    index = where((places >= 0) & (places < bits), places, bits).long()
    entries = upload(table(torch.arange(bits + 1, dtype=places.dtype, device="cpu")), places.device)
    return entries.index_select(0, index.reshape(-1)).view(index.shape)


@implements("bitwise_left_shift.Tensor", "__lshift__.Tensor", "__lshift__.Scalar")
def left_shift(tensor: Operand, places: Operand) -> Tensor:
    tensor, places = promote(tensor, places)
    return tensor * _by_places(lambda shifts: 1 << shifts, places)


@implements("bitwise_right_shift.Tensor", "__rshift__.Tensor", "__rshift__.Scalar")
def right_shift(tensor: Operand, places: Operand) -> Tensor:
    """Shift sixteen bits at a time, which float32 scales exactly. Quantized models unpack their weights this way."""
    tensor, places = promote(tensor, places)
    factor = _by_places(lambda shifts: 0.5 ** shifts.float(), places)
    top = max(torch.iinfo(tensor.dtype).bits - 16, 0)
    masks = [-1 << top, *(0xFFFF << start for start in range(0, top, 16))]
    fields = (tensor & constant(mask, tensor) if top else tensor for mask in masks)
    return functools.reduce(torch.add, ((field.float() * factor).floor().to(tensor.dtype) for field in fields))
