"""The plugin's own kernels on which its memory model is rebuilt. No hook may take their place on the backend's key."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import memory
from autoshim._torch.dispatch import Kernel

#: Above this rank most kernels abort, or go through the host and lose bits.
MAX_RANK = 5

#: The names of the kernels below.
reserved: list[str] = []


def _kernel(name: str) -> Kernel:
    op = ops.get(name)
    reserved.append(op.name)
    return memory.backend_kernel(op.overload, "PrivateUse1")


_restride = _kernel("as_strided_")
_empty = _kernel("empty.memory_format")
_copy = _kernel("_copy_from")
_or = _kernel("bitwise_or.Tensor_out")
_add = _kernel("add.out")
_arange = _kernel("arange.start_out")
_gather = _kernel("gather.out")
_scatter = _kernel("scatter.src_out")

#: A second tensor with the same record, as `detach` makes.
shallow_copy = _kernel("alias")
view = _kernel("_unsafe_view")


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return _empty(shape, dtype=dtype, device=device)


def alias(tensor: Tensor, size: Sequence[int], stride: Sequence[int]) -> Tensor:
    """A new tensor over the start of the same buffer."""
    return _restride(view(tensor, tensor.shape), size, stride)


def window(parent: Tensor, size: Sequence[int], stride: Sequence[int], offset: int) -> Tensor:
    """A copy of part of `parent`'s buffer, which the plugin keeps in step with `parent`."""
    # Given an offset, the kernel leaves its argument alone and returns a new tensor.
    return _restride(parent, size, stride, offset)


def copy(destination: Tensor, source: Tensor) -> Tensor:
    """The plugin's `copy_`. From the device to the host it returns a new tensor, and leaves `destination` alone."""
    return _copy(source, destination)


def copy_bits(destination: Tensor, source: Tensor) -> None:
    """Copy within a dtype and shape. Unlike `copy`, this does not pass 64-bit values through float32."""
    _or(source, source, out=destination)


def sequence(start: int, step: int, count: int, device: torch.device) -> Tensor:
    result = empty((count,), torch.int64, device)
    if count == 1 or not step:
        return copy(result, torch.tensor(start, device="cpu"))
    return _arange(start, start + step * count, step, out=result)


def outer_sum(rows: Tensor, columns: Tensor) -> Tensor:
    """Every sum of an element of one vector and one of the other, as a vector."""
    size = (len(rows), len(columns))
    result = empty(size, rows.dtype, rows.device)
    return view(_add(alias(rows, size, (1, 0)), alias(columns, size, (0, 1)), out=result), (-1,))


def gather(vector: Tensor, positions: Tensor) -> Tensor:
    return _gather(vector, 0, positions, out=empty(positions.shape, vector.dtype, vector.device))


def scatter(vector: Tensor, positions: Tensor, values: Tensor) -> Tensor:
    """A copy of `vector` with `values` at `positions`."""
    return _scatter(vector, 0, positions, values, out=empty(vector.shape, vector.dtype, vector.device))
