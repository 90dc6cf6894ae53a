"""Exact integer arithmetic from sums, products and comparisons of tensors.

A backend that has only those in full width passes everything else, scalars included, through float32.
"""

from __future__ import annotations

import torch
from torch import Tensor

from autoshim.errors import Unservable
from autoshim.rewrites.basics import constant, either

# An estimate of a quotient in float32 is good for this many bits, even on a GPU.
_BITS_PER_ESTIMATE = 20


def scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor * constant(factor % 256 if tensor.dtype == torch.uint8 else factor, tensor)


def divide(dividend: Tensor, divisor: Tensor, floor: bool) -> tuple[Tensor, Tensor]:
    """The quotient and the remainder, by long division with estimates that err towards zero."""
    estimates = torch.iinfo(dividend.dtype).bits // _BITS_PER_ESTIMATE + 1
    if dividend.element_size() < 4:
        dividend, divisor = dividend.int(), divisor.int()
    zero, minus_divisor = constant(0, dividend), scaled(divisor, -1)
    inverse = divisor.float().reciprocal() * (1 - 2.0**-_BITS_PER_ESTIMATE)
    quotient, rest = zero, dividend
    for _ in range(estimates):
        digit = (rest.float() * inverse).to(rest.dtype)
        quotient, rest = quotient + digit, rest + digit * minus_divisor
    # One more divisor may still fit, and then the rest keeps its sign or vanishes.
    opposite = (dividend < zero) ^ (divisor < zero)
    digit = either(opposite, constant(-1, rest), 1)
    less = rest + digit * minus_divisor
    fits = torch.where(dividend < zero, less <= zero, less >= zero)
    if floor:  # Rounding down is one more step away from zero.
        quotient, rest = torch.where(fits, quotient + digit, quotient), torch.where(fits, less, rest)
        fits, less = opposite & (rest != zero), rest + divisor
    return torch.where(fits, quotient + digit, quotient), torch.where(fits, less, rest)


def power(base: Tensor, exponent: Tensor | int) -> Tensor:
    """By repeated squaring, which wraps around as PyTorch does."""
    result = torch.ones_like(base)
    if isinstance(exponent, int):
        if exponent < 0:
            raise Unservable("an integer is raised to a negative power")
        for bit in f"{exponent:b}":
            result = result * result * base if bit == "1" else result * result
        return result
    zero, square = constant(0, base), base
    for bit in range(torch.iinfo(base.dtype).max.bit_length()):
        result = torch.where(exponent & constant(1 << bit, base) != zero, result * square, result)
        square = square * square
    return either((exponent < zero) & (base != 1) & (base != -1), 0, result)
