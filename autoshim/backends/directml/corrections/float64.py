"""The reciprocal of a float64 scalar, which `GradScaler` takes at each step. The plugin computes it in float32."""

from __future__ import annotations

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.rewrites.basics import constant, indicator, where

_ONE = 2**52  # The implicit bit of a significand.


@implements("reciprocal", when=lambda call: call.arguments["self"].dtype == torch.float64, backend="directml")
def reciprocal(tensor: Tensor) -> Tensor:
    """A correctly rounded reciprocal, by long division of the significand in int64. Subnormals count as zero."""
    bits = tensor.reshape(-1).view(torch.int64)

    def integer(value: int) -> Tensor:
        return constant(value, bits)

    exponent, fraction = bits & integer(2047 * _ONE), bits & integer(_ONE - 1)
    divisor = fraction | integer(_ONE)
    # The quotient 2**105 / divisor, 13 bits at a time after the first. Products wrap around, but each remainder is
    # small and so stays exact.
    quotient, rest, inverse = integer(0), integer(2**53), divisor.float().reciprocal()
    for scale in (1, *[2**13] * 4):
        digit = (rest.float() * inverse * scale).round().long()
        quotient, rest = quotient * integer(scale) + digit, rest * integer(scale) + digit * divisor * integer(-1)
    # Correct the last digit if it was rounded the wrong way, using the signs of exact integer differences.
    twice = rest + rest
    quotient += indicator((twice + divisor * integer(-1)).float() > 0, torch.int64)
    quotient += indicator((twice + divisor).float() < 0, torch.int64) * integer(-1)
    size = quotient + integer(2044 * _ONE) + exponent * integer(-1)
    size = where(exponent == integer(0), 2047 * _ONE, where(size.float() < _ONE, 0, size))
    is_nan = (exponent == integer(2047 * _ONE)) & (fraction != integer(0))
    return torch.where(is_nan, bits, size | (bits & integer(-(2**63)))).view(torch.float64).view(tensor.shape)
