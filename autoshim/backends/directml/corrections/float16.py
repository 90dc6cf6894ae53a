"""float16 arithmetic whose result lies between 65,504 and 65,520, and so rounds down to the largest float16.

DirectML's pointwise shaders turn such a result into infinity, except the one for packed operands: two contiguous
tensors of one size, which is a multiple of four. So the operands are packed, or else widened to float32.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.dispatch.reroute import natively
from autoshim.errors import Unservable
from autoshim.ops.call import Call, broadcast_shape, tensors_in
from autoshim.rewrites import arithmetic
from autoshim.rewrites.basics import Operand, clone, constant, promote

_OVERFLOWS = "Avoids -inf for `finfo.min` plus a small negative number in float16."
_ROUNDS_UP = "Avoids infinity for a float16 result that rounds down to 65,504."


def _is_packed(operand: Operand, shape: Sequence[int]) -> bool:
    return isinstance(operand, Tensor) and operand.numel() == math.prod(shape) and operand.is_contiguous()


def _is_unpacked(call: Call) -> bool:
    """float16, unless both operands are contiguous with one size, which is a multiple of four."""
    if call.common_dtype != torch.float16:
        return False
    shape, operands = broadcast_shape(call.inputs) or (), (call.arguments["self"], call.arguments["other"])
    return math.prod(shape) % 4 != 0 or not all(_is_packed(each, shape) for each in operands)


def _packed(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return tensor if _is_packed(tensor, shape) else clone(tensor.expand(shape))


def _on_packed(write: Callable[[Tensor, Tensor], Tensor], first: Operand, second: Operand) -> Tensor:
    """A commutative op by its in-place form `write`, which overwrites the copy that packing makes."""
    shape = broadcast_shape(tensors_in([first, second])) or ()
    if math.prod(shape) % 4 != 0 or not isinstance(first, Tensor) or first.dtype != torch.float16:
        raise Unservable("the operands cannot be packed")
    if not isinstance(second, Tensor):
        if not (abs(second) <= 2048 and second % 1 == 0):
            raise Unservable("the number is not exact in float16")
        second = constant(second, first)
    if (second.dtype, second.device) != (first.dtype, first.device):
        raise Unservable("an operand has to be converted")
    copied, other = (second, first) if _is_packed(first, shape) else (first, second)
    return write(clone(copied.expand(shape)), _packed(other, shape))


def _writes_to_a_packed_tensor(call: Call) -> bool:
    """A contiguous float16 tensor with a multiple of four elements, and another float16 tensor."""
    first, second = call.arguments["self"], call.arguments["other"]
    is_alike = isinstance(second, Tensor) and (first.dtype, first.device) == (second.dtype, second.device)
    is_packed = first.is_contiguous() and first.numel() % 4 == 0
    return is_alike and is_packed and call.arguments.get("alpha", 1) == 1 and _is_unpacked(call)


@implements("add.Tensor", when=_is_unpacked, backend="directml", reason=_OVERFLOWS)
def add(first: Operand, second: Operand, alpha: float) -> Tensor:
    # So small a number cannot change 65,504, even in float32.
    if not isinstance(second, Tensor) and abs(second * alpha) < 2**-9:
        return natively("add.Tensor", first, second * alpha)
    if abs(alpha) == 1:
        with contextlib.suppress(Unservable):
            return _on_packed(Tensor.add_, first, second if alpha == 1 else -second)
    return arithmetic.add(first, second, alpha)


@implements("add_.Tensor", when=_writes_to_a_packed_tensor, backend="directml")
def add_(first: Tensor, second: Tensor, alpha: float) -> Tensor:
    return first.add_(_packed(second, first.shape))


@implements("sub.Tensor", when=_is_unpacked, backend="directml", reason=_OVERFLOWS)
def subtract(first: Operand, second: Operand, alpha: float) -> Tensor:
    return add(first, second, -alpha)


def _may_be_enlarged(call: Call) -> bool:
    """float16 times a number above 1 in size, or times a tensor unless both are contiguous with one size."""
    numbers = [each for each in (call.arguments["self"], call.arguments["other"]) if not isinstance(each, Tensor)]
    return _is_unpacked(call) and all(abs(each) > 1 for each in numbers)


@implements("mul.Tensor", when=_may_be_enlarged, backend="directml", reason=_ROUNDS_UP)
def multiply(first: Operand, second: Operand) -> Tensor:
    with contextlib.suppress(Unservable):
        return _on_packed(Tensor.mul_, first, second)
    return torch.mul(*promote(first, second))


@implements("mul_.Tensor", when=_writes_to_a_packed_tensor, backend="directml")
def multiply_(first: Tensor, second: Tensor) -> Tensor:
    return first.mul_(_packed(second, first.shape))


def _is_divided_by_a_small_number(call: Call) -> bool:
    """float16 divided by a number below 1 in size. No quotient of two float16 values lies so close to 65,504."""
    divisor = call.arguments["other"]
    return call.common_dtype == torch.float16 and not isinstance(divisor, Tensor) and abs(divisor) < 1


@implements("div.Tensor", when=_is_divided_by_a_small_number, backend="directml", reason=_ROUNDS_UP)
def divide(first: Operand, second: float) -> Tensor:
    return torch.div(*promote(first, second))


@implements("pow.Scalar", when=lambda call: call.common_dtype == torch.float16, backend="directml", reason=_ROUNDS_UP)
def power_of_a_number(base: float, exponent: Tensor) -> Tensor:
    return torch.pow(base, exponent.float())
