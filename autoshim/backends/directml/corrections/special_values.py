"""Pointwise kernels that are wrong for NaN, infinity, zero or an exact power."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.dispatch.reroute import natively
from autoshim.rewrites.basics import clamp_min, is_floating, upcast, where


@implements("hardsigmoid", backend="directml")
def hardsigmoid(tensor: Tensor) -> Tensor:
    return where(tensor.isnan(), math.nan, natively("hardsigmoid", tensor))


@implements(
    "pow.Scalar", when=lambda call: call.arguments["self"] == 1, backend="directml", reason="Avoids NaN for `1 ** inf`."
)
def power_of_one(base: float, exponent: Tensor) -> Tensor:
    return torch.ones_like(exponent)


@implements("log2", when=is_floating, backend="directml", reason="Avoids 13.000001 for 8192, whose ceiling is 14.")
def log2(tensor: Tensor) -> Tensor:
    x = upcast(tensor)
    result = natively("log2", x)
    whole = result.round()
    return torch.where(whole.exp2() == x, whole, result)


@implements("_log_softmax", backend="directml")
def log_softmax(tensor: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """Spread NaN over a whole row, where the plugin's kernel puts it in only one element.

    The row's sum is NaN in that case and at most 0 otherwise, so adding `clamp_min(sum, 0)` does it.
    """
    result = natively("_log_softmax", tensor, dim, half_to_float)
    return result.add_(clamp_min(result.sum(dim, keepdim=True), 0))
