"""Kernels that make views, reshape a tensor in place, or ask about its memory."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_inference_mode_enabled

from autoshim import ops
from autoshim._torch import dispatch
from autoshim._torch.dispatch import Kernel
from autoshim.backend import span
from autoshim.backends.directml import aliasing, copying, native, reinterpreting, view_gradients
from autoshim.backends.directml.aliasing import has_windows
from autoshim.backends.directml.records import is_window, locate
from autoshim.dispatch import hooks
from autoshim.ops.call import Call
from autoshim.routing.installation import Installation

# Pieces that interleave each get a copy of nearly the whole tensor. Past both limits they are not made views.
MAX_SPLIT_GROWTH = 16
MAX_SPLIT_BYTES = 256 << 20

# Until there is a window or an inference tensor, the plugin's own kernels for these are right, and a step calls dozens.
_DEFERRED = ("as_strided", "view", "_reshape_alias")
# PyTorch's kernels that give `as_strided` an offset. Others, such as `narrow` and `unbind`, call `slice` or `select`.
_MAKING_WINDOWS = ("diagonal", "unsafe_split_with_sizes", "as_strided_copy", "slice_inverse")


def install(installation: Installation) -> None:
    for name, kernel in _KERNELS.items():
        installation.take_over(name, kernel)
    for name in _MAKING_WINDOWS:
        installation.hook(name, _making_windows)
    hook_views = installation.defer(_DEFERRED)
    aliasing.on_window.append(hook_views)
    installation.undo.callback(aliasing.on_window.remove, hook_views)
    installation.before_inference_mode(hook_views)
    if aliasing.anchors:
        hook_views()
    view_gradients.install(installation)


def _making_windows(call: Call, inner: Kernel) -> Kernel:
    aliasing.before_a_window()
    return inner


def _view(tensor: Tensor, size: Sequence[int], stride: Sequence[int], shift: int | None = None) -> Tensor:
    # The plugin's own view is right if it starts where an ordinary tensor does, in the mode that made that tensor.
    if shift or tensor.is_inference() != is_inference_mode_enabled() or (has_windows() and is_window(tensor)):
        return aliasing.view(tensor, size, stride, shift or 0)
    return native.alias(tensor, size, stride)


def as_strided(tensor: Tensor, size: Sequence[int], stride: Sequence[int], shift: int | None = None) -> Tensor:
    # C++ callers add to a `storage_offset()` that is always 0, so their offset counts from the tensor's start.
    if len(size) != len(stride):
        raise RuntimeError("mismatch in length of strides and shape")
    if size and min(*size, *stride) < 0:
        raise RuntimeError(f"as_strided: Negative strides and sizes are not supported, got {size} and {stride}")
    return _view(tensor, size, stride, shift)


def slice_(tensor: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    size, stride = [*tensor.size()], [*tensor.stride()]
    if step < 1 or not -len(size) <= dim < len(size):
        return _pytorchs("slice.Tensor")(tensor, dim, start, end, step)  # It raises.
    taken = range(size[dim])[start:end:step]
    shift, size[dim] = taken.start * stride[dim], len(taken)
    stride[dim] *= step
    return _view(tensor, size, stride, shift)


def select(tensor: Tensor, dim: int, index: int) -> Tensor:
    size, stride = [*tensor.size()], [*tensor.stride()]
    if not (-len(size) <= dim < len(size) and -size[dim] <= index < size[dim]):
        return _pytorchs("select.int")(tensor, dim, index)  # It raises.
    return _view(tensor, size, stride, index % size.pop(dim) * stride.pop(dim))


def _pytorchs(name: str) -> Kernel:
    return hooks.kernel_at(ops.get(name), dispatch.EXPLICIT)


def as_strided_(tensor: Tensor, size: Sequence[int], stride: Sequence[int], shift: int | None = None) -> Tensor:
    aliasing.rebind(tensor, as_strided(tensor, size, stride, shift))
    return tensor


def view(tensor: Tensor, size: Sequence[int]) -> Tensor:
    shaped = native.view(tensor, size)
    if tensor.is_inference() != is_inference_mode_enabled() or (has_windows() and is_window(tensor)):
        return aliasing.view(tensor, shaped.shape, shaped.stride())
    return shaped


def resize_(tensor: Tensor, size: Sequence[int], *, memory_format: torch.memory_format | None = None) -> Tensor:
    aliasing.resize(tensor, size)
    if memory_format not in (None, torch.contiguous_format):
        as_strided_(tensor, size, torch.empty(size, device="meta", memory_format=memory_format).stride())
    return tensor


def set_(tensor: Tensor, source: Tensor | None = None) -> Tensor:
    if source is not None and (source.dtype, source.device) != (tensor.dtype, tensor.device):
        raise RuntimeError(
            f"Could not set a tensor of {tensor.dtype} on {tensor.device} to one of {source.dtype} on {source.device}"
        )
    aliasing.rebind(tensor, tensor.new_empty(0) if source is None else source)
    return tensor


def is_set_to(tensor: Tensor, other: Tensor) -> bool:
    if (tensor.device, tensor.shape, tensor.stride()) != (other.device, other.shape, other.stride()):
        return False
    return locate(tensor)[:2] == locate(other)[:2]


def _splitter(name: str) -> Kernel:
    """PyTorch's own kernel, which makes views where the plugin's makes copies."""
    into_views = _pytorchs(name)

    def split(tensor: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
        aliasing.before_a_window()
        if tensor.dim() and tensor.nbytes * tensor.size(dim) > MAX_SPLIT_BYTES:
            pieces = into_views(torch.empty_strided(tensor.shape, tensor.stride(), device="meta"), sizes, dim)
            total = sum(span(piece.shape, piece.stride()) for piece in pieces) * tensor.itemsize
            if total > max(MAX_SPLIT_BYTES, MAX_SPLIT_GROWTH * tensor.nbytes):
                warnings.warn(
                    f"autoshim: as views, the {len(pieces)} pieces of this split would take {total >> 20} MB on "
                    "DirectML. They are copies, so a write to one does not reach the tensor that was split.",
                    stacklevel=2,
                )
                views = (aliasing.view(tensor, p.shape, p.stride(), int(p.storage_offset())) for p in pieces)
                return [copying.packed(piece, piece.dtype) for piece in views]
        return into_views(tensor, sizes, dim)

    return split


_KERNELS: dict[str, Kernel] = {
    "as_strided": as_strided,
    "as_strided_": as_strided_,
    "_reshape_alias": _view,
    "slice.Tensor": slice_,
    "select.int": select,
    "view": view,
    "view.dtype": reinterpreting.view_as_dtype,
    "split.Tensor": _splitter("split.Tensor"),
    "split_with_sizes": _splitter("split_with_sizes"),
    "resize_": resize_,
    "set_": set_,
    "set_.source_Tensor": set_,
    "is_set_to": is_set_to,
}
