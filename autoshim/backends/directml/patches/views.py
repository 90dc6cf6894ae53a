"""Kernels that make views, reshape a tensor in place, or ask about its memory."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, is_inference_mode_enabled

from autoshim import ops
from autoshim._torch import dispatch, door, memory
from autoshim._torch.dispatch import Kernel
from autoshim.backends.directml import (
    aliasing,
    existing_views,
    mirrors,
    native,
    reinterpreting,
    resizing,
    slicing,
    view_gradients,
)
from autoshim.backends.directml.aliasing import has_windows
from autoshim.backends.directml.records import is_window, locate
from autoshim.dispatch import hooks
from autoshim.errors import AutoshimError
from autoshim.ops.call import Call
from autoshim.rewrites import layout
from autoshim.routing.installation import Installation

# View ops that are hooked only once there is a window or an inference tensor. Until then the plugin's own kernels are
# right, and a step calls them dozens of times.
_DEFERRED = ("as_strided", "view", "_reshape_alias")
# The ops whose PyTorch kernels call `as_strided` with an offset. Others, such as `narrow` and `unbind`, call `slice` or
# `select`.
_MAKING_WINDOWS = ("diagonal", "unsafe_split_with_sizes", "as_strided_copy")
# These skip the test for a recorder, which records a view op as a whole and never its inner calls.
_alias, _reshape = door.behind(native.alias), door.behind(native.view)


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
    # Pending actions run in reverse order, so this one finds the hooks of `view_gradients` in place.
    installation.when_registered(lambda: view_gradients.adopt(existing_views.adopt(installation.undo)))
    view_gradients.install(installation)


def _making_windows(call: Call, inner: Kernel) -> Kernel:
    aliasing.before_a_window()
    return inner


def _view(tensor: Tensor, size: Sequence[int], stride: Sequence[int], shift: int | None = None) -> Tensor:
    # The plugin's own view is right if it starts where an ordinary tensor does, in the mode that made that tensor.
    if shift or tensor.is_inference() != is_inference_mode_enabled() or (has_windows() and is_window(tensor)):
        return aliasing.view(tensor, size, stride, shift or 0)
    return _alias(tensor, size, stride)


def _slice(tensor: Tensor, size: Sequence[int], stride: Sequence[int], shift: int) -> Tensor:
    compact = slicing.compact(tensor, size, stride, shift) if shift else None
    return _view(tensor, size, stride, shift) if compact is None else compact


def as_strided(tensor: Tensor, size: Sequence[int], stride: Sequence[int], shift: int | None = None) -> Tensor:
    # C++ callers add to a `storage_offset()` that is always 0, so their offset counts from the tensor's start.
    if len(size) != len(stride):
        raise RuntimeError("mismatch in length of strides and shape")
    if size and min(*size, *stride) < 0:
        raise RuntimeError(f"as_strided: Negative strides and sizes are not supported, got {size} and {stride}")
    return _view(tensor, size, stride, shift)


def slice_(tensor: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Tensor:
    size, stride = [*tensor.size()], [*native.strides(tensor)]
    if step < 1 or not -len(size) <= dim < len(size):
        return _pytorchs("slice.Tensor")(tensor, dim, start, end, step)  # It raises.
    taken = range(size[dim])[start:end:step]
    shift, size[dim] = taken.start * stride[dim], len(taken)
    stride[dim] *= step
    return _slice(tensor, size, stride, shift)


def select(tensor: Tensor, dim: int, index: int) -> Tensor:
    size, stride = [*tensor.size()], [*native.strides(tensor)]
    if not (-len(size) <= dim < len(size) and -size[dim] <= index < size[dim]):
        return _pytorchs("select.int")(tensor, dim, index)  # It raises.
    return _slice(tensor, size, stride, index % size.pop(dim) * stride.pop(dim))


def _pytorchs(name: str) -> Kernel:
    return hooks.kernel_at(ops.get(name), dispatch.EXPLICIT)


def as_strided_(tensor: Tensor, size: Sequence[int], stride: Sequence[int], shift: int | None = None) -> Tensor:
    aliasing.rebind(tensor, as_strided(tensor, size, stride, shift))
    if is_inference_mode_enabled():  # Inference mode skips the autograd hook that `view_gradients.py` has for this op.
        memory.forbid_stale_replay(tensor, has_moved=bool(shift))
    return tensor


def view(tensor: Tensor, size: Sequence[int]) -> Tensor:
    shaped = _reshape(tensor, size)
    if tensor.is_inference() != is_inference_mode_enabled() or (has_windows() and is_window(tensor)):
        return aliasing.view(tensor, shaped.shape, shaped.stride())
    return shaped


def resize_(tensor: Tensor, size: Sequence[int], *, memory_format: torch.memory_format | None = None) -> Tensor:
    resizing.resize(tensor, size)
    if memory_format not in (None, torch.contiguous_format):
        as_strided_(tensor, size, torch.empty(size, device="meta", memory_format=memory_format).stride())
    return tensor


def set_(tensor: Tensor, source: Tensor | None = None) -> Tensor:
    if source is not None and (source.dtype, source.device) != (tensor.dtype, tensor.device):
        raise RuntimeError(
            f"Could not set a tensor of {tensor.dtype} on {tensor.device} to one of {source.dtype} on {source.device}"
        )
    if source is not None and memory.base_of(tensor) is not None:
        (first, place), (second, other_place) = mirrors.origin(tensor), mirrors.origin(source)
        if locate(first).buffer == locate(second).buffer and place != other_place:
            memory.forbid_replay(tensor)
    aliasing.rebind(tensor, tensor.new_empty(0) if source is None else source)
    return tensor


def is_set_to(tensor: Tensor, other: Tensor) -> bool:
    if (tensor.device, tensor.shape) != (other.device, other.shape):
        return False
    (first, place), (second, other_place) = mirrors.origin(tensor), mirrors.origin(other)
    return locate(first).buffer == locate(second).buffer and place == other_place


def split_with_sizes(tensor: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    """`split_with_sizes` as slices, since the plugin's own kernel returns copies and not views."""
    if not -tensor.dim() <= dim < tensor.dim() or sum(sizes) != tensor.size(dim) or min(sizes, default=0) < 0:
        return _pytorchs("split_with_sizes")(tensor, sizes, dim)  # It raises.
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [slice_(tensor, dim, start, end) for start, end in bounds]


def _neg_view(tensor: Tensor) -> Tensor:
    raise AutoshimError("DirectML ignores the sign of a view from `torch._neg_view`. Use `neg`.")


_KERNELS: dict[str, Kernel] = {
    "as_strided": as_strided,
    "as_strided_": as_strided_,
    "_reshape_alias": _view,
    "slice.Tensor": slice_,
    "select.int": select,
    "slice_inverse": layout.slice_inverse,
    "view": view,
    "view.dtype": reinterpreting.view_as_dtype,
    "split.Tensor": _pytorchs("split.Tensor"),
    "split_with_sizes": split_with_sizes,
    "resize_": resize_,
    "set_": set_,
    "set_.source_Tensor": set_,
    "is_set_to": is_set_to,
    "_neg_view": _neg_view,
}
