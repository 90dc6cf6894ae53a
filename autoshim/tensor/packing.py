"""Packed stand-ins: bfloat16 and float8 tensors whose inner tensor holds their own bits, as int16 or int8.

The inner tensor has the geometry that the program sees, so views and ties need no special care. An op that computes
is given a float32 copy, made by looking each bit pattern up in a table.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from autoshim._torch import door, memory
from autoshim.dispatch.reroute import upload
from autoshim.tensor import shim

_CONTAINERS = {1: torch.int8, 2: torch.int16}


def container(dtype: torch.dtype) -> torch.dtype:
    """The integer dtype that holds the bits of a narrow floating one."""
    return _CONTAINERS[dtype.itemsize]


def packed(tensor: Tensor) -> Tensor:
    """A packed copy of a wide stand-in, if the policy packs its dtype. Any other tensor is returned as it is."""
    storage = shim.content(tensor).storage if isinstance(tensor, shim.ShimTensor) else None
    if storage is None or not storage.format.stand_in.is_packed or shim.is_packed(tensor):
        return tensor
    return torch.empty_like(tensor).copy_(tensor)


def values_of(tensor: Tensor) -> Tensor:
    """A plain tensor with the values of one that may be a stand-in. For a packed one it is a float32 copy."""
    return converted(tensor, torch.float32) if shim.is_packed(tensor) else shim.unwrapped(tensor)


def converted(tensor: Any, dtype: torch.dtype, as_bits: bool = False) -> Tensor:
    """A packed tensor's values in another dtype, or their bits. The order of its strides and any expansion are kept."""
    codes, kernels = shim.unwrapped(tensor), shim.content(tensor).storage.format.stand_ins.bit_kernels  # type: ignore[union-attr]
    table = _table(tensor.dtype, dtype, as_bits, codes.device)
    if not codes.numel():
        return table.new_empty(codes.shape)
    if codes.is_contiguous():
        return kernels.look_up(table, codes)
    # Look the codes up in memory order, so that a transposed weight is read in one pass and a broadcast one only once.
    shape, steps = codes.shape, codes.stride()
    for axis in (axis for axis, step in enumerate(steps) if not step):
        codes = codes.narrow(axis, 0, 1)
    order = sorted(range(len(shape)), key=steps.__getitem__, reverse=True)
    values = kernels.look_up(table, codes.permute(order)).permute([order.index(axis) for axis in range(len(shape))])
    return values.expand(shape) if 0 in steps else values


def bits_of(values: Tensor, dtype: torch.dtype, kernels: Any) -> Tensor:
    """The bits of float32 values on the device, each of which the dtype must be able to hold."""
    if not values.numel():
        return values.new_empty(values.shape, dtype=container(dtype))
    codes = kernels.upper_halves(values.contiguous().view(-1))
    if dtype != torch.bfloat16:  # Every float8 value is a bfloat16 value.
        codes = kernels.look_up(_table(torch.bfloat16, dtype, True, values.device), codes)
    return codes.view(values.shape)


@functools.cache
@door.constant
def _table(source: torch.dtype, target: torch.dtype, as_bits: bool, device: torch.device) -> Tensor:
    """A device table that maps each bit pattern of `source` to its value in `target`, as the CPU converts it."""
    with memory.inference_mode(False):
        patterns = torch.arange(256**source.itemsize, device="cpu").to(container(source))
        values = patterns.view(source).float().to(target)
        return upload(values.view(container(target)) if as_bits else values, device)
