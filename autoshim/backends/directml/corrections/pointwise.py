"""Formulas for pointwise ops that need fewer kernels than the plugin's own versions, or are more exact."""

from __future__ import annotations

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.dispatch.reroute import natively
from autoshim.ops.call import Call
from autoshim.rewrites import powers


def _is_on_floats(call: Call) -> bool:
    """Device tensors of one float dtype."""
    operands = [call.arguments[name] for name in call.operand_names]
    are_tensors = all(isinstance(each, Tensor) and each.device == operands[0].device for each in operands)
    return are_tensors and {each.dtype for each in operands} in ({torch.float16}, {torch.float32})


def _has_no_factor(call: Call) -> bool:
    """Device tensors of one float dtype, with `alpha` or `value` equal to 1."""
    return call.arguments.get("alpha", call.arguments.get("value")) == 1 and _is_on_floats(call)


def _is_float16(call: Call) -> bool:
    return call.arguments["self"].dtype == torch.float16


_THIRD_KERNEL = "Avoids a third kernel."


@implements("sub.Tensor", when=_has_no_factor, backend="directml", reason=_THIRD_KERNEL)
def subtract(first: Tensor, second: Tensor, alpha: float) -> Tensor:
    return first + second.neg()


@implements("sub_.Tensor", when=_has_no_factor, backend="directml")
def subtract_(first: Tensor, second: Tensor, alpha: float) -> Tensor:
    return first.add_(second.neg())


def _adds_a_float32_product(call: Call) -> bool:
    """float32 tensors, with `value` equal to 1."""
    return _has_no_factor(call) and not _is_float16(call)


@implements("addcmul", when=_adds_a_float32_product, backend="directml", reason=_THIRD_KERNEL)
def add_product(tensor: Tensor, first: Tensor, second: Tensor, value: float) -> Tensor:
    return tensor + first * second


@implements("addcmul_", when=_adds_a_float32_product, backend="directml")
def add_product_(tensor: Tensor, first: Tensor, second: Tensor, value: float) -> Tensor:
    return tensor.add_(first * second)


@implements("silu", when=_is_float16, backend="directml", reason=_THIRD_KERNEL)
def silu(tensor: Tensor) -> Tensor:
    return tensor.sigmoid().mul_(tensor)


@implements("silu_", when=_is_float16, backend="directml")
def silu_(tensor: Tensor) -> Tensor:
    return tensor.mul_(tensor.sigmoid())


def _is_float32(call: Call) -> bool:
    return call.arguments["self"].dtype == torch.float32


@implements("log10", when=_is_float32, backend="directml", reason="Avoids 8.999999 for 1e9, whose floor is 8.")
def log10(tensor: Tensor) -> Tensor:
    return powers.exact_at_powers(10, tensor, natively("log10", tensor))


def _has_two_bounds(call: Call) -> bool:
    """A float tensor, with two scalar bounds and `min <= max`."""
    low, high = (call.arguments.get(name, call.arguments.get(f"{name}_val")) for name in ("min", "max"))
    is_ordered = low is not None and high is not None and low <= high
    return is_ordered and call.arguments["self"].dtype in (torch.float16, torch.float32)


@implements("hardtanh", when=_has_two_bounds, backend="directml", reason="Avoids three of its six kernels.")
@implements("clamp", when=_has_two_bounds, backend="directml")
def clamp(tensor: Tensor, low: float, high: float) -> Tensor:
    """Call the plugin's `clamp`, and restore the NaNs that it loses."""
    return torch.where(tensor.isnan(), tensor, natively("clamp", tensor, low, high))
