"""Trigonometry to float32's precision. A GPU's own may give four or five digits, and none for a large angle."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.dispatch.reroute import download, natively, upload
from autoshim.rewrites import quotients
from autoshim.rewrites.basics import Operand, constant, one_minus, polynomial, promote, where
from autoshim.rewrites.tables import table
from autoshim.rewrites.transcendental import single

# The Taylor coefficients. They reach float32's precision up to tan(pi / 8) for atan, and up to pi / 2 for sin.
_ATAN_TERMS = [(-1) ** n / (2 * n + 1) for n in range(8)]
_SINE_TERMS = [(-1) ** n / math.factorial(2 * n + 1) for n in range(6)]

_TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E410  # 1 / (2 pi), times 2**192.


def _turns_per_unit() -> Tensor:
    """For each scale of `quotients.significand`, the angle of one unit, as an int64 that wraps at a full turn."""
    turns = (_TURNS_PER_RADIAN * 4**scale >> 192 + 2 * quotients.BIAS - 64 for scale in range(quotients.SCALES))
    return torch.tensor([(each + 2**63) % 2**64 - 2**63 for each in turns], device="cpu")


def _sine(x: Tensor, is_cosine: bool) -> Tensor:
    """`sin` or `cos`. The angle is reduced in int64, where full turns wrap around, and is exact to 2**-36 turns."""
    size = x.abs()
    is_large = (size > constant(2**-20 if is_cosine else 1, x)) & (size < constant(math.inf, x))
    units, scale = quotients.significand(where(is_large, size, 1))
    turns = table(units, _turns_per_unit).index_select(0, scale.int().reshape(-1)).view(x.shape) * units
    if is_cosine:
        turns += constant(2**62, turns)
    # Doubling drops half turns, which leaves the distance to the nearest zero of the sine.
    angle = (turns + turns).float().abs_().mul_(math.pi / 2**64)
    angle = torch.where(turns.float() < constant(0, x), -angle, angle)
    if is_cosine:
        return torch.where(is_large, polynomial(angle * angle, _SINE_TERMS).mul_(angle), (x * 0).add_(1))
    angle = torch.where(is_large, angle.mul_(x.sign()), where(x.isinf(), math.nan, x))
    return polynomial(angle * angle, _SINE_TERMS).mul_(angle)


_BY_SERIES: dict[str, Callable[[Tensor], Tensor]] = {
    "sin": lambda x: _sine(x, False),
    "cos": lambda x: _sine(x, True),
    "tan": lambda x: _sine(x, False).div_(_sine(x, True)),
    "sinc": lambda x: where(x == 0, 1, _sine(x * math.pi, False).div_(x * math.pi)),
}
# The value that marks an inaccurate `sin`. Unwritten memory, as in softdml's dry mode, is unlikely to hold it.
_COARSE = 0x5AFE5 * 2.0**-40


@functools.cache
def has_coarse_sine(device: torch.device) -> bool:
    """Test once whether the device's `sin` is inaccurate.

    Direct3D and Vulkan allow an error of 0.0005 or more, and any error for a large angle.
    """
    angles = torch.tensor([1e-6, 0.5, 3.14, 1e3, 1e5, 1e9, 1e20], dtype=torch.float32, device="cpu")
    angles, inverses = (upload(each, device) for each in (angles, 1 / angles.sin()))
    error = natively("sin", angles).mul_(inverses).add_(-1).abs_().sum()
    return download(where(error < 1e-5, 0, constant(_COARSE, error))).item() == _COARSE


def _circular(name: str, tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() and not tensor.is_cpu and not has_coarse_sine(tensor.device):
        return natively(name, tensor)
    return _BY_SERIES[name](single(tensor))


for _name in _BY_SERIES:
    implements(_name)(functools.partial(_circular, _name))


@implements("atan2")
def atan2(y: Operand, x: Operand) -> Tensor:
    y, x = map(single, promote(y, x, floating=True))
    height, width = y.abs(), x.abs()
    is_steep = height > width
    ratio = torch.where(is_steep, width / height, height / width)
    ratio = torch.where(height == width, height.sign(), ratio)  # Two zeros, or two infinities.
    is_large = ratio > math.tan(math.pi / 8)
    ratio = torch.where(is_large, (ratio - 1) / (ratio + 1), ratio)
    angle = polynomial(ratio * ratio, _ATAN_TERMS).mul_(ratio)
    angle = torch.where(is_large, angle + math.pi / 4, angle)
    angle = torch.where(is_steep, angle.neg() + math.pi / 2, angle)
    angle = torch.where(_has_sign(x), angle.neg() + math.pi, angle)
    return torch.where(_has_sign(y), -angle, angle)


def _has_sign(tensor: Tensor) -> Tensor:
    """Whether a value is negative or -0, whose reciprocal is -inf."""
    return tensor + tensor.reciprocal() < 0


@implements("atan")
def atan(tensor: Tensor) -> Tensor:
    return atan2(tensor, 1.0)


def _other_side(side: Tensor) -> Tensor:
    return (one_minus(side) * (side + 1)).sqrt()


@implements("asin")
def asin(tensor: Tensor) -> Tensor:
    (side,) = promote(tensor, floating=True)
    return atan2(side, _other_side(side))


@implements("acos")
def acos(tensor: Tensor) -> Tensor:
    (side,) = promote(tensor, floating=True)
    return atan2(_other_side(side), side)
