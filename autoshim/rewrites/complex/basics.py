"""Taking complex tensors apart, and putting them together."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from autoshim.dispatch.implementations import Kind, implements
from autoshim.errors import Unservable
from autoshim.rewrites.basics import clone, constant, dtype_and_device, scalar_tensor

Operand = Tensor | complex
Parts = tuple[Tensor, Tensor]


formula = functools.partial(implements, kind=Kind.COMPLEX_FORMULA)


def is_real(operand: Operand) -> bool:
    return not (operand.is_complex() if isinstance(operand, Tensor) else isinstance(operand, complex))


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype in (torch.complex32, torch.float16):
        raise Unservable("half-precision complex numbers have no formulas")
    return torch.float64 if dtype in (torch.complex128, torch.float64) else torch.float32


def as_real(tensor: Tensor) -> Tensor:
    """`view_as_real`. For a stand-in it returns the plain inner tensor, on which ops are faster."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    pairs = getattr(tensor, "_pairs", None)
    return torch.view_as_real(tensor) if pairs is None else pairs


def as_complex(pairs: Tensor) -> Tensor:
    """`view_as_complex`, of a copy if the strides demand it."""
    *steps, last = pairs.stride()
    if last != 1 or any(step % 2 for step in steps):
        pairs = clone(pairs.reshape(-1)).view(pairs.shape)
    return torch.view_as_complex(pairs)


def from_parts(real: Tensor, imag: Tensor) -> Tensor:
    return as_complex(_stacked(real, imag))


def _stacked(real: Tensor, imag: Tensor) -> Tensor:
    return torch.stack((real, imag) if real.shape == imag.shape else torch.broadcast_tensors(real, imag), -1)


def parts(tensor: Tensor) -> Parts:
    """The real and the imaginary part of a complex tensor, as views."""
    pairs = as_real(tensor)
    return pairs.select(-1, 0), pairs.select(-1, 1)


def parts_of(operand: Operand, dtype: torch.dtype, device: torch.device) -> Parts:
    """The real and imaginary parts of a tensor or number, in a real dtype. They must not be written to."""
    if not isinstance(operand, Tensor) or operand.device != device:
        number = complex(operand)
        return scalar_tensor(number.real, dtype, device), scalar_tensor(number.imag, dtype, device)
    if not operand.is_complex():
        real = operand.to(dtype)
        return real, constant(0, real)
    real, imag = parts(operand)
    return real.to(dtype), imag.to(dtype)


def pairs_of(operand: Operand, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Any operand as `view_as_real` would show it, in a real dtype."""
    if isinstance(operand, Tensor) and operand.is_complex() and operand.device == device:
        return as_real(operand).to(dtype)
    return _stacked(*parts_of(operand, dtype, device))


def place_of(*operands: Operand) -> tuple[torch.dtype, torch.device]:
    """The real dtype that an op on these computes in, and its device."""
    dtype, device = dtype_and_device(operands)
    return real_dtype(dtype), device


def promoted_parts(*operands: Operand) -> list[Parts]:
    place = place_of(*operands)
    return [parts_of(operand, *place) for operand in operands]


def promoted_pairs(*operands: Operand) -> list[Tensor]:
    place = place_of(*operands)
    return [pairs_of(operand, *place) for operand in operands]


def times_i(pairs: Tensor) -> Tensor:
    return _stacked(pairs.select(-1, 1).neg(), pairs.select(-1, 0))
