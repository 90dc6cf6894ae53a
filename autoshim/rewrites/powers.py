"""Whole powers of a number, from a table. A GPU's `pow` and `exp2` may be off in the last bits."""

from __future__ import annotations

import torch
from torch import Tensor

from autoshim.rewrites.basics import constant
from autoshim.rewrites.tables import table

_REACH = 126  # The largest exponent in a table. 2 to the power of its negative is the least normal float32.


def _powers(base: float) -> Tensor:
    return base ** torch.arange(-_REACH, _REACH + 1, dtype=torch.float64, device="cpu")


def _within(tensor: Tensor, bound: float) -> Tensor:
    """Clamp to `bound` in size. NaN becomes `-bound`."""
    low, high = constant(-bound, tensor), constant(bound, tensor)
    return torch.where(tensor > low, torch.where(tensor < high, tensor, high), low)


def looked_up(base: float, exponents: Tensor) -> Tensor:
    """`base ** exponents`, rounded once. The exponents are whole floats, and are clamped to the table's."""
    places = _within(exponents, _REACH).add_(_REACH).long()
    return table(exponents, _powers, base).index_select(0, places.flatten()).view(exponents.shape)


def exact_at_powers(base: float, tensor: Tensor, logarithms: Tensor) -> Tensor:
    """Make `logarithms` whole where `tensor` is a power of `base`, so that their floor counts its digits."""
    nearest = (logarithms + 0.5).floor_()
    return torch.where(looked_up(base, nearest) == tensor, nearest, logarithms)


def log4(tensor: Tensor) -> Tensor:
    """Roughly the logarithm to base 4 of each element's size. It is finite even for 0, infinity and NaN."""
    return _within(tensor.abs().log_().mul_(0.72134752), 64)


def whole(tensor: Tensor) -> Tensor:
    """The nearest whole numbers, in place."""
    return tensor.add_(0.5).floor_()


def times_four_to(tensor: Tensor, exponents: Tensor) -> Tensor:
    """`tensor * 4 ** exponents`, exactly. It takes two steps, since that power itself may not fit float32."""
    root = looked_up(2, exponents)
    return (tensor * root).mul_(root)
