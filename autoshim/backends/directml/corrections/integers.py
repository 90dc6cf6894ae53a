"""Kernels that treat integers and bools otherwise than PyTorch does."""

from __future__ import annotations

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.ops.call import Call
from autoshim.rewrites.basics import Operand, promote


def _is_bool(call: Call) -> bool:
    return bool(call.operands) and call.common_dtype == torch.bool


def _has_crossed_bounds(call: Call) -> bool:
    low, high = call.arguments["min"], call.arguments["max"]
    return low is not None and high is not None and low > high and not call.common_dtype.is_floating_point


@implements(
    "add.Tensor", when=_is_bool, backend="directml", reason="Avoids True + True being 2, which is false to `&`."
)
def add_bools(first: Operand, second: Operand, alpha: float) -> Tensor:
    first, second = promote(first, second)
    return first | (second if alpha else torch.zeros_like(second))


@implements("clamp", when=_has_crossed_bounds, backend="directml", reason="Avoids giving `min` when it is above `max`.")
def clamp_crossed(tensor: Tensor, low: float, high: float) -> Tensor:
    return torch.full_like(tensor, high)
