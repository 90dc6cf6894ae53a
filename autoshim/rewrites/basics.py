"""What many rewrites share: promotion, constants on the device, and a view of any tensor at rank 3."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import cast

import torch
from torch import Tensor

from autoshim._torch import door
from autoshim.errors import Unservable
from autoshim.ops.call import Call, common_dtype

#: A kernel receives a Python number or a 0-dim CPU tensor where the schema says Tensor.
Operand = Tensor | float

_NARROW = (torch.float16, torch.bfloat16)
# Scalars of other dtypes are not cached: they may be stand-ins, which a change of policy makes invalid.
_SHARED_DTYPES = (torch.float32, torch.float16, torch.int64, torch.int32, torch.bool)

#: float32 holds every integer up to here, and some backends do integer arithmetic in it.
EXACT_IN_FLOAT32 = 2**24

# Temporaries of up to this many bytes cost less than the kernels that would avoid them.
_SMALL = 2**24


def upcast(tensor: Tensor) -> Tensor:
    """Convert float16 or bfloat16 to float32, so that a formula rounds only once, as a fused kernel does."""
    return tensor.float() if tensor.dtype in _NARROW else tensor


def promote(*operands: Operand, floating: bool = False) -> list[Tensor]:
    """The operands on one device, and in the dtype that their op computes in. Do not mutate the results."""
    dtype, device = dtype_and_device(operands)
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


def dtype_and_device(operands: Sequence[Tensor | complex]) -> tuple[torch.dtype, torch.device]:
    """The dtype to which PyTorch promotes the operands, and the device of their op."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    device = next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0]).device
    return common_dtype(tensors, [operand for operand in operands if not isinstance(operand, Tensor)]), device


def item(operand: Operand) -> float:
    """The value of a scalar that is on the host already."""
    return operand.item() if isinstance(operand, Tensor) else operand


def scalar_tensor(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A cached 0-dim tensor, since making one costs as much as an op. Never mutate it or return it from an op."""
    is_negative_zero = value == 0 and math.copysign(1, value.real) < 0  # The cache would confuse it with 0.0.
    return (_shared_scalar if dtype in _SHARED_DTYPES and not is_negative_zero else _new_scalar)(value, dtype, device)


def _new_scalar(value: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    try:
        torch.full((), value, dtype=dtype, device="cpu")
    except RuntimeError as error:
        raise Unservable(str(error)) from error
    with torch.inference_mode(False):
        return torch.full((), value, dtype=dtype, device=device)


_shared_scalar = functools.lru_cache(maxsize=256)(door.constant(_new_scalar))


def constant(value: float, like: Tensor) -> Tensor:
    return scalar_tensor(value, like.dtype, like.device)


def where(condition: Tensor, chosen: Operand, otherwise: Operand) -> Tensor:
    """`torch.where` with Python numbers converted to the other operand's dtype. torch would make them float64."""
    if not isinstance(chosen, Tensor):
        chosen = constant(chosen, cast(Tensor, otherwise))
    return torch.where(condition, chosen, otherwise if isinstance(otherwise, Tensor) else constant(otherwise, chosen))


def clamp_min(tensor: Tensor, bound: Operand) -> Tensor:
    """`clamp_min` by `where`, which propagates NaN. A GPU's `max` drops NaN."""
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
    """A contiguous copy, for a result that would otherwise alias an input."""
    return tensor.clone(memory_format=torch.contiguous_format)


def wrap_dim(dim: int, tensor: Tensor) -> int:
    """Convert a dim to a non-negative one. A 0-dim tensor is treated as having shape (1,)."""
    rank = max(tensor.dim(), 1)
    if not -rank <= dim < rank:
        raise Unservable("dim is out of range")
    return dim % rank


def flatten_around(tensor: Tensor, dim: int) -> Tensor:
    """Reshape to (before, dim, after), which is within every backend's limit on rank."""
    shape = tensor.shape or (1,)
    if len(shape) == 3 and dim == 1:
        return tensor
    return tensor.reshape(math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :]))


def with_size(shape: Sequence[int], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim + 1 :])


def reduced_shape(tensor: Tensor, axes: Sequence[int], keepdim: bool) -> list[int]:
    return [1 if dim in axes else size for dim, size in enumerate(tensor.shape) if keepdim or dim not in axes]


def per_axis(values: Sequence[int], count: int) -> list[int]:
    """Expand a size, stride or padding that is given as one value for all axes."""
    return list(values) * (count // len(values))


def is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def is_floating(call: Call) -> bool:
    return call.common_dtype.is_floating_point


def require_floating(tensor: Tensor) -> None:
    if not tensor.is_floating_point():
        raise Unservable("the formula is for real floating-point numbers")


def require_real(tensor: Tensor) -> None:
    if tensor.is_complex():
        raise Unservable("the formula is for real numbers")


def one_minus(tensor: Tensor) -> Tensor:
    """`1 - tensor`. Several backends are wrong when a number is the first operand."""
    return tensor.neg().add_(1)


def polynomial(x: Tensor, terms: Sequence[float]) -> Tensor:
    """`terms[0] + terms[1] * x + ...`, by Horner's rule."""
    total = x * terms[-1]
    for term in reversed(terms[1:-1]):
        total.add_(term).mul_(x)
    return total.add_(terms[0])


def indicator(mask: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Convert a mask to ones and zeros with `where`, since a backend may cast bools through the CPU."""
    return where(mask, scalar_tensor(1, dtype, mask.device), 0)


def spare_bytes(held: int) -> int:
    """The most bytes for one temporary, in an op whose inputs and results take `held` bytes."""
    return max(held // 2, _SMALL)


def chunks(length: int, needed: int, held: int) -> list[slice]:
    """Split an axis so that a temporary of `needed` bytes, made a chunk at a time, stays within `spare_bytes`."""
    step = max(length * spare_bytes(held) // max(needed, 1), 1)
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def joined(parts: list[Tensor], dim: int) -> Tensor:
    return torch.cat(parts, dim) if parts[1:] else parts[0]


def by_rows(function: Callable[[Tensor], Tensor], rows: Tensor, needed: int) -> Tensor:
    """Apply a row-wise function, in chunks of rows if its temporaries (`needed` bytes in all) are too large."""
    parts = chunks(len(rows), needed, 2 * rows.nbytes)
    return joined([function(rows[part]) for part in parts], 0) if parts[1:] else function(rows)


def padded(tensor: Tensor, dim: int, before: int, after: int, value: float = 0) -> Tensor:
    """Constant padding along one axis. Returns the tensor itself if there is no padding."""

    def border(width: int) -> list[Tensor]:
        return [constant(value, tensor).expand(with_size(tensor.shape, dim, width))] if width > 0 else []

    return joined([*border(before), tensor, *border(after)], dim)
