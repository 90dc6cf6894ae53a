"""Pointwise kernels that are wrong for NaN, infinity or zero."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.dispatch.reroute import natively
from autoshim.ops.call import Call
from autoshim.rewrites import arithmetic
from autoshim.rewrites.basics import Operand, clamp_min, where


@implements("hardsigmoid", backend="directml")
def hardsigmoid(tensor: Tensor) -> Tensor:
    return where(tensor.isnan(), math.nan, natively("hardsigmoid", tensor))


@implements(
    "pow.Scalar", when=lambda call: call.arguments["self"] == 1, backend="directml", reason="Avoids NaN for `1 ** inf`."
)
def power_of_one(base: float, exponent: Tensor) -> Tensor:
    return torch.ones_like(exponent)


@implements("_log_softmax", backend="directml")
def log_softmax(tensor: Tensor, dim: int, half_to_float: bool) -> Tensor:
    """For a line with NaN or infinity, the kernel gives NaN in that place alone. Other results are at most 0."""
    result = natively("_log_softmax", tensor, dim, half_to_float)
    return result.add_(clamp_min(result.sum(dim, keepdim=True), 0))


def _may_add_to_a_float16_mask(call: Call) -> bool:
    """DirectML makes infinity of a sum that should round to 65,504, unless it takes four elements at a time.

    It matters where an operand is `finfo.min`: a fully masked row of attention's scores would give NaN. A bias or a
    tiny epsilon keeps the kernel, which is four times as cheap.
    """
    first, second = call.arguments["self"], call.arguments["other"]
    if call.common_dtype != torch.float16:
        return False
    if not (isinstance(first, Tensor) and isinstance(second, Tensor) and first.dim() and second.dim()):
        return True
    is_a_mask = first.shape != second.shape and first.shape[-2:] == second.shape[-2:] and 1 not in first.shape[-2:]
    return is_a_mask or max(first.numel(), second.numel()) % 4 != 0


_OVERFLOWS = "Avoids -inf for `finfo.min` plus a small negative number in float16."


@implements("add.Tensor", when=_may_add_to_a_float16_mask, backend="directml", reason=_OVERFLOWS)
def add_to_float16(first: Operand, second: Operand, alpha: float) -> Tensor:
    if not isinstance(second, Tensor) and abs(second * alpha) < 2**-9:  # In float32, 65,504 absorbs it.
        return natively("add.Tensor", first, second * alpha)
    return arithmetic.add(first, second, alpha)


@implements("sub.Tensor", when=_may_add_to_a_float16_mask, backend="directml", reason=_OVERFLOWS)
def subtract_from_float16(first: Operand, second: Operand, alpha: float) -> Tensor:
    return add_to_float16(first, second, -alpha)
