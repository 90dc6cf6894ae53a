"""What many rewrites share: promotion, constants on the device, and a view of any tensor at rank 3."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from autoshim.errors import Unservable

#: A kernel receives a Python number or a 0-dim CPU tensor where the schema says Tensor.
Operand = Tensor | float

_NARROW = (torch.float16, torch.bfloat16)
_NEVER_STAND_INS = (torch.float32, torch.int64, torch.int32, torch.bool)

#: float32 holds every integer up to here, and some backends do integer arithmetic in it.
EXACT_IN_FLOAT32 = 2**24


def upcast(tensor: Tensor) -> Tensor:
    """In float32 if it is narrower, so that a formula rounds once, as a fused kernel does."""
    return tensor.float() if tensor.dtype in _NARROW else tensor


def promote(*operands: Operand, floating: bool = False) -> list[Tensor]:
    """The operands on one device, and in the dtype that their op computes in. None may be written to."""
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
        else scalar_tensor(item(operand), dtype, device)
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


def scalar_tensor(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A 0-dim tensor that calls share, since making one costs as much as an op. Never write to it or return it."""
    if dtype not in _NEVER_STAND_INS or (value == 0 and str(value).startswith("-")):  # As a key, -0.0 is 0.0.
        return torch.full((), value, dtype=dtype, device=device)
    return _cached_scalar(value, dtype, device)


@functools.lru_cache(maxsize=256)
def _cached_scalar(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((), value, dtype=dtype, device=device)


def constant(value: float, like: Tensor) -> Tensor:
    return scalar_tensor(value, like.dtype, like.device)


def where(condition: Tensor, chosen: Operand, otherwise: Operand) -> Tensor:
    """`torch.where`, which by itself would make a float64 tensor of a number."""
    if not isinstance(chosen, Tensor):
        chosen = constant(chosen, cast(Tensor, otherwise))
    return torch.where(condition, chosen, otherwise if isinstance(otherwise, Tensor) else constant(otherwise, chosen))


def clamp_min(tensor: Tensor, bound: Operand) -> Tensor:
    """By selection, which keeps NaN."""
    bound = bound if isinstance(bound, Tensor) else constant(bound, tensor)
    return torch.where(tensor < bound, bound, tensor)


def clamp_max(tensor: Tensor, bound: Operand) -> Tensor:
    bound = bound if isinstance(bound, Tensor) else constant(bound, tensor)
    return torch.where(tensor > bound, bound, tensor)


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
    return where(mask, scalar_tensor(1, dtype, mask.device), 0)
