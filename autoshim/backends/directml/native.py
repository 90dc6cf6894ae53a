"""The plugin's own kernels that views, copies and allocation are built on.

No hook may replace them on the backend's key.
"""

from __future__ import annotations

import functools
import math
import re
import sys
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch, door, memory
from autoshim._torch.dispatch import Kernel
from autoshim.backends.base import require_fit, span
from autoshim.errors import AutoshimError

DEVICE_TYPE = "privateuseone"

#: Above this rank most kernels abort, or go through the host and lose bits.
MAX_RANK = 5
#: The plugin counts a tensor's bytes and elements in 32 bits. Past that its sizes wrap, or the device is removed.
MAX_BYTES = 2**32 - 4
# Past this rank, allocating can overrun an array on the plugin's stack.
_MAX_ALLOCATED_RANK = 8

#: The stride that marks a one-element `empty_strided` call as coming from `copy_bytes`. No real tensor has it.
HANDOVER_STRIDE = 2**32 - 1
_LARGE_BYTES = 1 << 20
_SPECIAL_OPTIONS = ("pin_memory", "memory_format", "layout")  # The plugin's `empty` checks these.

_ONE = torch.ones((), dtype=torch.float32, device="cpu")

#: The names of the kernels below.
reserved: list[str] = []
#: Every device on which a tensor has been allocated.
devices_in_use: set[torch.device] = set()


def _kernel(name: str) -> Kernel:
    op = ops.get(name)
    reserved.append(op.name)
    return dispatch.backend_kernel(op.overload, "PrivateUse1")


_restride = _kernel("as_strided_")
_copy = _kernel("_copy_from")
_or = _kernel("bitwise_or.Tensor_out")
_xor = _kernel("bitwise_xor.Tensor_out")
_and = _kernel("bitwise_and.Tensor_out")
_differs = _kernel("ne.Tensor_out")
_less = _kernel("lt.Tensor_out")
_where = _kernel("where.self_out")
_add = _kernel("add.out")
_arange = _kernel("arange.start_out")
_gather = _kernel("gather.out")
_scatter = _kernel("scatter.src_out")
_maximum = _kernel("maximum.out")
_relu = _kernel("relu.out")
_mse_backward = _kernel("mse_loss_backward.grad_input")

#: The strides that kernels see. For a slice that is a mirror, `Tensor.stride` is patched to give the CPU's.
strides = Tensor.stride
#: Makes a second tensor that shares the plugin's record (see `records.py`) with the first.
shallow_copy = _kernel("detach")
view = _kernel("_unsafe_view")
#: The plugin's `_copy_from(source, destination)`, for a caller that has seen that nothing is recording.
unrecorded_copy = door.behind(_copy)
concatenate = _kernel("cat.out")
#: `alias(tensor, size, stride)` is a new tensor over the start of the same buffer.
alias = _kernel("_reshape_alias")
# The plugin's `empty`, reached at the sparse key, where the plugin also registers it and no hook replaces it.
_allocate = dispatch.backend_kernel(ops.get("empty.memory_format").overload, "SparsePrivateUse1")
_empty_strided_out = door.behind(_kernel("empty_strided.out"))  # It is only called within an allocation.


@functools.cache
def has_float64(device: torch.device) -> bool:
    return sys.modules["torch_directml"].has_float64_support(device.index or 0)


@door.allocation
def allocate(size: Sequence[int], *, device: torch.device, **options: Any) -> Tensor:
    """The kernel of `empty.memory_format`. It fills in a missing device index, which the plugin would leave unset."""
    if device.index is None:  # As from `tensor.new(...)`. PyTorch's `to` fills in the current device.
        device = torch.empty(0, device="cpu", dtype=torch.float32).to(device).device
    devices_in_use.add(device)
    count, dtype = math.prod(size), options.get("dtype") or torch.get_default_dtype()
    if (nbytes := count * dtype.itemsize) < _LARGE_BYTES:
        return _new(size, count, dtype, device, options)
    require_fit(nbytes, MAX_BYTES, "bytes")
    return allocate_large(functools.partial(_new, size, count, dtype, device, options), nbytes, device)


def allocate_large(new: Callable[[], Tensor], size: int, device: torch.device) -> Tensor:
    """Run a function that allocates a megabyte or more. `queue.py` replaces this with a version that throttles."""
    return new()


def _new(size: Sequence[int], count: int, dtype: torch.dtype, device: torch.device, options: Any) -> Tensor:
    if len(size) > _MAX_ALLOCATED_RANK:
        return view(_allocate((count,), device=device, **options), size)
    if dtype == torch.float16 and count and min(size, default=1) > 0 and not any(map(options.get, _SPECIAL_OPTIONS)):
        return _allocate_unfilled(size, packed_strides(size), _receiver(device))
    return _allocate(size, device=device, **options)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    try:
        return allocate(shape, dtype=dtype, device=device)
    except RuntimeError as error:
        raise _typed(error) from None


def _typed(error: RuntimeError, note: str = "") -> RuntimeError:
    """Convert the plugin's allocation error to OutOfMemoryError. Views bypass the hooks that usually do so."""
    return torch.cuda.OutOfMemoryError(f"{error}{note}") if "Could not allocate" in str(error) else error


def allocator(
    size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], Tensor]:
    """Return a fast function that allocates an uninitialized tensor with this size, stride and dtype."""
    nbytes = span(size, stride) * dtype.itemsize
    require_fit(nbytes, MAX_BYTES, "bytes")
    size, stride = tuple(size), tuple(stride)
    if len(size) > _MAX_ALLOCATED_RANK:
        return functools.partial(empty_strided, size, stride, dtype=dtype, device=device)
    new: Callable[[], Tensor]
    if dtype == torch.float16 and nbytes and len(size) == len(stride) and min(stride, default=1) > 0:
        new = functools.partial(_allocate_unfilled, size, stride, _receiver(device))
    elif list(stride) != packed_strides(size):
        vector = allocator((span(size, stride),), (1,), dtype, device)
        return lambda: alias(vector(), size, stride)
    else:
        # `new_empty` parses its arguments twice as fast as the dispatcher's binding. The sparse layout only selects the
        # kernel `_allocate`, and the result is dense.
        new = functools.partial(_nothing(dtype, device).new_empty, size, layout=torch.sparse_coo)
    return door.allocation(functools.partial(allocate_large, new, nbytes, device) if nbytes >= _LARGE_BYTES else new)


@functools.cache
@door.constant
def _nothing(dtype: torch.dtype, device: torch.device) -> Tensor:
    with memory.inference_mode(False):
        return empty((0,), dtype, device)


#: The installations with the patch `directml.writes`, whose hooks pass tensors to and from the plugin's own code.
installations: list[Any] = []
#: The tensor that is being passed between a hook and the plugin's C++ code, by thread id.
handed_over: dict[int, Tensor] = {}
#: The `out=` tensors of `_allocate_unfilled`, by `id`. A copy into one of them puts its source in `handed_over`.
receivers: dict[int, Tensor] = {}


def has_hooks() -> bool:
    return bool(installations) and installations[-1].is_registered


@functools.cache
def _receiver(device: torch.device) -> Tensor:
    with memory.inference_mode(False):
        receiver = empty((0,), torch.float16, device)
    receivers[id(receiver)] = receiver
    return receiver


def _allocate_unfilled(size: Sequence[int], stride: Sequence[int], receiver: Tensor) -> Tensor:
    """Allocate float16 without the kernel by which the plugin's `empty` fills it with zeros.

    The plugin's `empty_strided` does not fill, but a hook hides that kernel. `empty_strided.out` calls it directly, and
    then dispatches `_copy_from_and_resize(new, out)`, whose hook captures the new tensor.
    """
    if not (installations and installations[-1].is_registered):
        return alias(_allocate((span(size, stride),), dtype=torch.float16, device=receiver.device), size, stride)
    _empty_strided_out(size, stride, out=receiver)
    return handed_over.pop(get_ident())


def take_handed_over() -> Tensor:
    return handed_over.pop(get_ident())


@door.launch
def copy_bytes(buffer: Tensor, offset: int, length: int, dtype: torch.dtype) -> Tensor:
    """Copy raw bytes, from `offset` elements into a buffer, to a new vector of any dtype. It needs the hooks.

    The plugin makes a window by calling `empty_strided` and copying bytes into the result. Given `HANDOVER_STRIDE`, the
    hook on that op returns the tensor in `handed_over`, so the bytes land in the new vector.
    """
    result = empty((length,), dtype, buffer.device)
    handed_over[get_ident()] = alias(result, (length,), (1,))
    window(alias(buffer, (1,), (1,)), (1,), (HANDOVER_STRIDE,), offset)
    return result


def packed_strides(size: Sequence[int]) -> list[int]:
    strides = [1] * len(size)
    for axis in range(len(size) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * (size[axis] or 1)
    return strides


def empty_strided(size: Sequence[int], stride: Sequence[int], **options: Any) -> Tensor:
    if list(stride) == packed_strides(size):
        return allocate(size, **options)
    return alias(allocate((span(size, stride),), **options), size, stride)


def ones_like(tensor: Tensor, **options: Any) -> Tensor:
    # A fast path for the scalar 1 from which every backward pass starts.
    if not tensor.dim() and tensor.dtype == torch.float32 and options.keys().isdisjoint(("dtype", "device")):
        return copy(empty((), torch.float32, tensor.device), _ONE)
    return ops.get("empty_like")(tensor, **options).fill_(1)


def mse_loss_backward(grad: Tensor, value: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _mse_backward(grad, value, target, reduction, grad_input=empty(value.shape, value.dtype, value.device))


def relu(tensor: Tensor) -> Tensor:
    """`relu` by `maximum` where possible, which takes one pass. The plugin's `relu.out` adds a copy."""
    shape, dtype, device = tensor.shape, tensor.dtype, tensor.device
    if dtype in (torch.float32, torch.float16) and len(shape) < MAX_RANK and 0 not in shape:
        return _maximum(tensor, zero(dtype, device), out=empty(shape, dtype, device))
    return _relu(tensor, out=empty(shape, dtype, device))


@functools.cache
@door.constant
def zero(dtype: torch.dtype, device: torch.device) -> Tensor:
    with memory.inference_mode(False):
        tensor = empty((), dtype, device)
    _xor(tensor, tensor, out=tensor)
    return tensor


def window(parent: Tensor, size: Sequence[int], stride: Sequence[int], offset: int) -> Tensor:
    """Make a window: a copy of part of `parent`'s buffer, which the plugin synchronizes with `parent`."""
    # Given an offset, the kernel leaves its argument alone and returns a new tensor.
    try:
        return _restride(parent, size, stride, offset)
    except RuntimeError as error:
        raise _typed(error, " On DirectML, a slice with an offset is a copy.") from None


def reshape_in_place(tensor: Tensor, size: Sequence[int], stride: Sequence[int]) -> Tensor:
    """Change a tensor's size and stride in the plugin's record. Its shallow copies change too."""
    return _restride(tensor, size, stride)


def capacity(tensor: Tensor) -> int:
    """The elements in a tensor's own buffer, whose size in bytes is rounded up to a multiple of 4."""
    try:
        alias(tensor, (2**40,), (1,))
    except RuntimeError as error:  # The error's text is the only source of the size.
        if found := re.search(r"for storage of size (\d+)", str(error)):
            return int(found[1]) // tensor.itemsize
    raise AutoshimError("this build of torch-directml does not tell the size of a buffer")


def copy(destination: Tensor, source: Tensor) -> Tensor:
    """The plugin's `copy_`. From the device to the host it returns a new tensor, and leaves `destination` alone."""
    return _copy(source, destination)


def copy_bits(destination: Tensor, source: Tensor) -> None:
    """Copy between tensors of one dtype and shape. Unlike `copy`, this keeps every bit of 64-bit values."""
    _or(source, source, out=destination)


def clear(tensor: Tensor) -> None:
    """Write zeros in one kernel. `xor` with itself would take four."""
    copy_bits(tensor, alias(zero(tensor.dtype, tensor.device), tensor.shape, (0,) * tensor.dim()))


def scalar(value: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A new 0-dim tensor. For a dtype of 4 or 8 bytes, the plugin fills it with no upload."""
    return copy(empty((), dtype, device), torch.tensor(value, dtype=dtype, device="cpu"))


@functools.lru_cache(maxsize=1024)
@door.constant
def constant(value: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A cached 0-dim tensor, which must not be mutated."""
    with memory.inference_mode(False):
        return scalar(value, dtype, device)


def sequence(start: int, step: int, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if count == 1 or not step:
        return alias(scalar(start, dtype, device), (count,), (0,))
    return _arange(start, start + step * count, step, out=empty((count,), dtype, device))


def add(first: Tensor, second: Tensor) -> Tensor:
    return _add(first, second, out=empty(first.shape, first.dtype, first.device))


def bitwise_and_(tensor: Tensor, mask: Tensor) -> Tensor:
    return _and(tensor, mask, out=tensor)


def is_nonzero(tensor: Tensor) -> Tensor:
    return _differs(tensor, zero(tensor.dtype, tensor.device), out=empty(tensor.shape, torch.bool, tensor.device))


def where(mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return _where(mask, chosen, other, out=empty(mask.shape, chosen.dtype, mask.device))


def gather_into(destination: Tensor, source: Tensor, index: Tensor) -> Tensor:
    return _gather(source, 0, index, out=destination)


def scatter_in_place(
    buffer: Tensor, size: Sequence[int], stride: Sequence[int], dim: int, index: Tensor, values: Tensor
) -> None:
    """`scatter_` on a view from the start of a buffer. Given another view for `out=`, the kernel makes no copy."""
    _scatter(alias(buffer, size, stride), dim, index, values, out=alias(buffer, size, stride))
