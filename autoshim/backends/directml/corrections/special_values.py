"""Pointwise kernels that are wrong for NaN, infinity or zero."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.dispatch.reroute import natively
from autoshim.errors import Unservable
from autoshim.ops.call import Call, broadcast_shape, tensors_in
from autoshim.rewrites import arithmetic
from autoshim.rewrites.basics import Operand, clamp_min, clone, constant, promote, where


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
    """Spread NaN over a whole row, where the plugin's kernel puts it in only one element.

    The row's sum is NaN in that case and at most 0 otherwise, so adding `clamp_min(sum, 0)` does it.
    """
    result = natively("_log_softmax", tensor, dim, half_to_float)
    return result.add_(clamp_min(result.sum(dim, keepdim=True), 0))


def _is_packed(operand: Operand, shape: Sequence[int]) -> bool:
    return isinstance(operand, Tensor) and operand.shape == shape and operand.is_contiguous()


def _overflows_early(call: Call) -> bool:
    """float16, unless both operands are contiguous with one shape and a multiple of four elements.

    DirectML rounds a sum between 65,504 and 65,520 down only for such packed operands. For others, a mask of
    `finfo.min` plus a score gives -inf, and a fully masked row of attention gives NaN.
    """
    if call.common_dtype != torch.float16:
        return False
    shape, operands = broadcast_shape(call.inputs) or (), (call.arguments["self"], call.arguments["other"])
    return math.prod(shape) % 4 != 0 or not all(_is_packed(each, shape) for each in operands)


def _spread(operand: Operand, like: Tensor, shape: Sequence[int]) -> Tensor:
    """An operand as a contiguous tensor of the sum's shape. A number has to be whole, and exact in float16."""
    if not isinstance(operand, Tensor):
        if not (abs(operand) <= 2048 and operand % 1 == 0):
            raise Unservable("the number is not exact in float16")
        operand = constant(operand, like)
    if operand.dtype != like.dtype or operand.device != like.device:
        raise Unservable("an operand has to be converted")
    return operand if _is_packed(operand, shape) else clone(operand.expand(shape))


_OVERFLOWS = "Avoids -inf for `finfo.min` plus a small negative number in float16."


@implements("add.Tensor", when=_overflows_early, backend="directml", reason=_OVERFLOWS)
def add_to_float16(first: Operand, second: Operand, alpha: float) -> Tensor:
    # So small a number cannot change 65,504, even in float32.
    if not isinstance(second, Tensor) and abs(second * alpha) < 2**-9:
        return natively("add.Tensor", first, second * alpha)
    shape = broadcast_shape(tensors_in([first, second])) or ()
    if abs(alpha) == 1 and math.prod(shape) % 4 == 0 and isinstance(first, Tensor) and first.dtype == torch.float16:
        with contextlib.suppress(Unservable):
            term, total = _spread(second if alpha == 1 else -second, first, shape), _spread(first, first, shape)
            return total + term if total is first else total.add_(term)
    return arithmetic.add(first, second, alpha)


def _adds_a_packable_tensor(call: Call) -> bool:
    """A contiguous float16 tensor with a multiple of four elements, plus another float16 tensor."""
    first, second = call.arguments["self"], call.arguments["other"]
    is_alike = isinstance(second, Tensor) and (first.dtype, first.device) == (second.dtype, second.device)
    is_packed = first.is_contiguous() and first.numel() % 4 == 0
    return is_alike and is_packed and call.arguments["alpha"] == 1 and _overflows_early(call)


@implements("add_.Tensor", when=_adds_a_packable_tensor, backend="directml")
def add_to_float16_(first: Tensor, second: Tensor, alpha: float) -> Tensor:
    return first.add_(_spread(second, first, first.shape))


@implements("sub.Tensor", when=_overflows_early, backend="directml", reason=_OVERFLOWS)
def subtract_from_float16(first: Operand, second: Operand, alpha: float) -> Tensor:
    return add_to_float16(first, second, -alpha)


def _is_enlarged_by_a_number(call: Call) -> bool:
    """float16 times a number above 1 in size, or divided by one below 1.

    DirectML's shader for these turns any result past 65,504 into infinity before it rounds.
    """
    first, second = call.arguments["self"], call.arguments["other"]
    if call.common_dtype != torch.float16:
        return False
    if call.op.family == "div":
        return not isinstance(second, Tensor) and abs(second) < 1
    return any(not isinstance(each, Tensor) and abs(each) > 1 for each in (first, second))


_ROUNDS_UP = "Avoids infinity for a float16 result that rounds down to 65,504."


@implements("mul.Tensor", when=_is_enlarged_by_a_number, backend="directml", reason=_ROUNDS_UP)
def multiply_float16_by_a_number(first: Operand, second: Operand) -> Tensor:
    return torch.mul(*promote(first, second))


@implements("div.Tensor", when=_is_enlarged_by_a_number, backend="directml", reason=_ROUNDS_UP)
def divide_float16_by_a_number(first: Operand, second: float) -> Tensor:
    return torch.div(*promote(first, second))


@implements("pow.Scalar", when=lambda call: call.common_dtype == torch.float16, backend="directml", reason=_ROUNDS_UP)
def float16_power_of_a_number(base: float, exponent: Tensor) -> Tensor:
    return torch.pow(base, exponent.float())
