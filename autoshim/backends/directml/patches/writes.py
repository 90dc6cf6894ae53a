"""Making every write land in its destination, exactly, and reach the destination's aliases."""

from __future__ import annotations

import functools
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from autoshim._torch.dispatch import Kernel
from autoshim.backends.directml import aliasing, copying, native, outputs, oversized
from autoshim.backends.directml.records import is_window
from autoshim.ops.call import Call
from autoshim.routing.installation import Installation


def install(installation: Installation) -> None:
    for name, kernel in _KERNELS.items():
        installation.take_over(name, kernel)
    for name in ("clone", "_to_copy"):
        installation.hook(name, _copy_on_the_device)
    for name in ("empty.memory_format", "empty_strided"):
        installation.hook(name, _allocate)
    installation.hook("empty.memory_format", oversized.defer_the_error)
    native.installations.append(installation)
    installation.undo.callback(native.installations.remove, installation)


def _allocate(call: Call, inner: Kernel) -> Kernel:
    """Plan an allocation. The plan's key has every argument, so the kernel ignores them."""
    arguments, device = call.arguments, call.device
    size, dtype = arguments["size"], arguments["dtype"] or torch.get_default_dtype()
    if arguments.get("stride") == [native.HANDOVER_STRIDE] and size == [1]:
        return lambda *args, **options: native.take_handed_over()
    is_plain = arguments.get("memory_format") in (None, torch.contiguous_format) and not arguments["pin_memory"]
    if (
        not is_plain
        or device.index is None
        or min(size, default=0) < 0
        or arguments["layout"] not in (None, torch.strided)
    ):
        return inner
    stride = arguments.get("stride", native.packed_strides(size))
    allocator = functools.cache(functools.partial(native.allocator, size, stride, dtype, device))
    return lambda *args, **options: allocator()()


def _copy_on_the_device(call: Call, inner: Kernel) -> Kernel:
    """Plan `clone` or `_to_copy` as one direct copy. PyTorch's kernel would run the hooks on `empty` and `copy_`."""
    source, layout = call.arguments["self"], call.arguments["memory_format"]
    dtype = call.arguments.get("dtype") or source.dtype
    if type(source) not in (Tensor, torch.nn.Parameter) or source.is_cpu or call.device != source.device:
        return inner
    is_packed = layout == torch.contiguous_format or (
        layout in (None, torch.preserve_format) and source.is_contiguous()
    )
    is_dense = call.arguments.get("layout") in (None, torch.strided) and not call.arguments.get("pin_memory")
    if not (is_packed and is_dense and source.numel()) or torch.float64 in (dtype, source.dtype):
        return inner
    # The packer is made lazily, since a stand-in's layer takes the call if the device cannot hold the dtype.
    pack = functools.cache(functools.partial(copying.packer, source.shape, source.dtype, dtype, source.device))
    return lambda tensor, **options: inner(tensor, **options) if tensor.is_neg() else pack()(tensor)


def fill_(tensor: Tensor, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        value = torch.full((), value, dtype=tensor.dtype, device="cpu")
    elif value.dim():
        raise RuntimeError(
            f"fill_ only supports 0-dimension value tensor but got tensor with {value.dim()} dimensions."
        )
    copying.copy(tensor, value)
    return tensor


def zero_(tensor: Tensor) -> Tensor:
    is_plain = tensor.numel() and tensor.is_contiguous() and tensor.dim() <= native.MAX_RANK
    if not is_plain or is_window(tensor) or not copying.is_movable(tensor):
        return fill_(tensor, 0)
    native.clear(tensor)
    aliasing.announce_write(tensor)
    return tensor


def _copy_from_and_resize(source: Tensor, destination: Tensor) -> Tensor:
    if id(destination) not in native.receivers:
        return outputs.store(destination, source)
    native.handed_over[get_ident()] = source
    return destination


_KERNELS: dict[str, Kernel] = {
    "aten::copy_": copying.copy_,
    "aten::_copy_from_and_resize": _copy_from_and_resize,
    "aten::fill_.Scalar": fill_,
    "aten::fill_.Tensor": fill_,
    "aten::zero_": zero_,
}
