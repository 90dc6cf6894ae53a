"""The ops that other rewrites are made of, for a backend with only arithmetic, comparisons and bitwise ops."""

from __future__ import annotations

import torch
from torch import Tensor

from autoshim.dispatch.implementations import implements
from autoshim.rewrites.basics import Operand, clone, is_integer, item, promote, require_real, upcast, where

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@implements("where.self")
def where_by_bits(condition: Tensor, chosen: Operand, otherwise: Operand) -> Tensor:
    """Select by masking bits. Multiplying by 0 and 1 would let an infinity or a NaN of the other side through."""
    chosen, otherwise = (side.to(condition.device) for side in promote(chosen, otherwise))
    require_real(chosen)
    bits = _BITS[chosen.element_size()]
    first, second = chosen.view(bits), otherwise.view(bits)
    return (second ^ ((first ^ second) & -condition.bool().to(bits))).view(chosen.dtype)


@implements("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(tensor: Tensor, mask: Tensor, value: Operand) -> Tensor:
    is_on_the_device = isinstance(value, Tensor) and not value.is_cpu
    return where(mask, value.to(tensor.dtype) if is_on_the_device else item(value), tensor)  # type: ignore[union-attr]


@implements("logical_not")
def logical_not(tensor: Tensor) -> Tensor:
    return ~tensor if tensor.dtype == torch.bool else tensor == 0


@implements("logical_and")
def logical_and(first: Tensor, second: Tensor) -> Tensor:
    return first.bool() & second.bool()


@implements("logical_or")
def logical_or(first: Tensor, second: Tensor) -> Tensor:
    return first.bool() | second.bool()


@implements("logical_xor")
def logical_xor(first: Tensor, second: Tensor) -> Tensor:
    return first.bool() ^ second.bool()


@implements("sign", "sgn")
def sign(tensor: Tensor) -> Tensor:
    return clone(tensor) if tensor.dtype == torch.bool else (tensor > 0).int() - (tensor < 0).int()


@implements("floor")
def floor(tensor: Tensor) -> Tensor:
    return clone(tensor) if is_integer(tensor) else tensor.neg().ceil().neg()


@implements("round")
def round_to_even(tensor: Tensor) -> Tensor:
    """Round half to even, by adding and subtracting the smallest float that has no fraction bits."""
    if is_integer(tensor):
        return clone(tensor)
    tensor = upcast(tensor)
    size, whole = tensor.abs(), 1 / torch.finfo(tensor.dtype).eps
    return torch.where(size < whole, (size + whole - whole) * tensor.sgn(), tensor)


@implements("rsqrt")
def rsqrt(tensor: Tensor) -> Tensor:
    return promote(tensor, floating=True)[0].sqrt().reciprocal()


@implements("hardswish")
def hardswish(tensor: Tensor) -> Tensor:
    return upcast(tensor) * torch.nn.functional.hardsigmoid(upcast(tensor))


@implements("hardtanh_backward")
def hardtanh_backward(grad: Tensor, tensor: Tensor, low: float, high: float) -> Tensor:
    return where((tensor <= low) | (tensor >= high), 0, grad)
