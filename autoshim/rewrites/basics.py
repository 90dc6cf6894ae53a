"""What many rewrites share: promotion, constants on the device, and a view of any tensor at rank 3."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from autoshim.dispatch.reroute import natively
from autoshim.errors import Unservable

#: A kernel receives a Python number or a 0-dim CPU tensor where the schema says Tensor.
Operand = Tensor | float

_NARROW = (torch.float16, torch.bfloat16)

#: float32 holds every integer up to here, and some backends do integer arithmetic in it.
EXACT_IN_FLOAT32 = 2**24


def upcast(tensor: Tensor) -> Tensor:
    """In float32 if it is narrower, so that a formula rounds once, as a fused kernel does."""
    return tensor.float() if tensor.dtype in _NARROW else tensor


def promote(*operands: Operand, floating: bool = False) -> list[Tensor]:
    """The operands on one device, and in the dtype that their op computes in."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    device = next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0]).device
    dtype = _common_dtype(tensors, [operand for operand in operands if not isinstance(operand, Tensor)])
    if floating and not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    if dtype in _NARROW:
        dtype = torch.float32
    return [
        operand.to(dtype)
        if isinstance(operand, Tensor) and operand.device == device
        else torch.full((), item(operand), dtype=dtype, device=device)
        for operand in operands
    ]


def _common_dtype(tensors: list[Tensor], numbers: list[float]) -> torch.dtype:
    def step(first: Any, second: Any) -> Tensor:
        return torch.empty((0,) * min(first.dim(), 1), dtype=torch.result_type(first, second), device="cpu")

    first, *rest = sorted(tensors, key=lambda tensor: tensor.dim() == 0)
    others = [tensor for tensor in rest if tensor.dtype != first.dtype]
    return functools.reduce(step, [*others, *numbers], first).dtype


def item(operand: Operand) -> float:
    """The value of a scalar that is on the host already."""
    return operand.item() if isinstance(operand, Tensor) else operand


def constant(value: float, like: Tensor) -> Tensor:
    return torch.full((), value, dtype=like.dtype, device=like.device)


def where(condition: Tensor, chosen: Operand, otherwise: Operand) -> Tensor:
    """`torch.where`, which by itself would make a float64 tensor of a number."""
    if not isinstance(chosen, Tensor):
        assert isinstance(otherwise, Tensor)
        chosen = constant(chosen, otherwise)
    return torch.where(condition, chosen, otherwise if isinstance(otherwise, Tensor) else constant(otherwise, chosen))


def clamp_min(tensor: Tensor, bound: Operand) -> Tensor:
    """Keeps NaN, which a GPU's own maximum drops."""
    return where(tensor < bound, bound, tensor)


def clamp_max(tensor: Tensor, bound: Operand) -> Tensor:
    return where(tensor > bound, bound, tensor)


def arange(count: int, like: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    """0, 1, ... on the device."""
    if count > EXACT_IN_FLOAT32:
        raise Unservable("an axis is too long to count exactly")
    return torch.arange(count, dtype=dtype, device=like.device)


def clone(tensor: Tensor) -> Tensor:
    """A contiguous copy: a result may alias no input."""
    return tensor.clone(memory_format=torch.contiguous_format)


def wrap_dim(dim: int, tensor: Tensor) -> int:
    """A dim counted from the front. A 0-dim tensor passes for one of shape (1,)."""
    rank = max(tensor.dim(), 1)
    if not -rank <= dim < rank:
        raise Unservable("dim is out of range")
    return dim % rank


def flatten_around(tensor: Tensor, dim: int) -> Tensor:
    """As (before, dim, after), which is within every backend's limit on rank."""
    shape = tensor.shape or (1,)
    return tensor.reshape(math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :]))


def with_size(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def reduced_shape(tensor: Tensor, axes: Sequence[int], keepdim: bool) -> list[int]:
    return [1 if dim in axes else size for dim, size in enumerate(tensor.shape) if keepdim or dim not in axes]


def per_axis(values: Sequence[int], count: int) -> list[int]:
    """A size, stride or padding, of which one value may stand for all."""
    return list(values) * (count // len(values))


def is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def require_real(tensor: Tensor) -> None:
    if tensor.is_complex():
        raise Unservable("the formula is for real numbers")


def one_minus(tensor: Tensor) -> Tensor:
    """`1 - tensor`, without the number in front that backends stumble over."""
    return tensor.neg().add_(1)


def indicator(mask: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """1 where the mask holds and 0 elsewhere. A backend may cast bools by way of the host."""
    return where(mask, torch.full((), 1, dtype=dtype, device=mask.device), 0)


@functools.cache
def _misread_bit(device: torch.device) -> Tensor:
    """Bit 31 if the device takes it for a sign when it compares int64, and otherwise 0. The host never learns which."""
    bit, zero = (torch.full((), value, dtype=torch.int64, device=device) for value in (2**31, 0))
    return torch.where(natively("lt.Tensor", bit, zero), bit, zero)


def comparable(tensor: Tensor) -> Tensor:
    """Integers that the device orders as PyTorch orders these. Applied twice, it gives the tensor back."""
    return tensor ^ _misread_bit(tensor.device) if tensor.dtype == torch.int64 else tensor


def is_negative(index: Tensor) -> Tensor:
    """For an index, which is too small to need `comparable`."""
    return natively("lt.Scalar", index, 0)


def order_keys(tensor: Tensor) -> Tensor:
    """What the device's own sort or argmax orders as PyTorch orders the tensor."""
    return indicator(tensor) if tensor.dtype == torch.bool else comparable(nan_greatest(tensor))


def nan_greatest(tensor: Tensor) -> Tensor:
    """Keys that order as PyTorch orders the values, with NaN above infinity. A GPU's comparisons pass over NaN."""
    if not tensor.is_floating_point():
        return tensor
    return where(tensor.isnan(), math.inf, clamp_max(tensor, torch.finfo(tensor.dtype).max))
