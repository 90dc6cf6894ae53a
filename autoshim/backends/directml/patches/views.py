"""Kernels that make views, reshape a tensor in place, or ask about its memory."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from autoshim import ops
from autoshim._torch import dispatch, memory
from autoshim._torch.dispatch import Kernel
from autoshim.backend import span
from autoshim.backends.directml import aliasing, copying, native, reinterpreting
from autoshim.backends.directml.records import is_window, locate
from autoshim.dispatch import hooks
from autoshim.ops import Op

if TYPE_CHECKING:
    from autoshim.routing.installation import Installation

# Pieces that interleave each get a copy of nearly the whole tensor. Past both limits they are not made views.
MAX_SPLIT_GROWTH = 16
MAX_SPLIT_BYTES = 256 << 20

_DORMANT = ("as_strided", "view", "_reshape_alias")
# The kernels that give `as_strided` an offset. All others, such as `narrow` and `unbind`, call one of these.
_MAKING_WINDOWS = (
    *("slice.Tensor", "select.int", "diagonal", "split.Tensor", "split_with_sizes", "unsafe_split_with_sizes"),
    *("as_strided_", "as_strided_copy", "slice_inverse"),
)


class _Replay(threading.local):
    """Autograd takes every offset to be 0, so it must learn where a window lies by replaying the op that made it.

    It reads the thread's setting just after the kernel returns. Replay mishandles a view that is reshaped in place,
    so it is switched off again at the next view that can do without.
    """

    is_ours = False

    def require(self, needed: bool) -> None:
        if needed and not memory.replays_views():
            self.is_ours = True
            memory.set_replays_views(True)
        elif self.is_ours and not needed:
            self.is_ours = False
            memory.set_replays_views(False)


_replay = _Replay()


def install(installation: Installation) -> None:
    for name, kernel in _KERNELS.items():
        installation.take_over(name, kernel, dormant=name in _DORMANT)
    installation.undo.callback(_replay.require, False)
    _wake_in_time(installation)


def _wake_in_time(installation: Installation) -> None:
    """Until there is a window or an inference tensor, the plugin's own views are right, and a step makes dozens."""
    wake = installation.hooks.wake

    def waking(op: Op, inner: Kernel) -> Kernel:
        def kernel(*args: Any, **kwargs: Any) -> Any:
            wake()
            return inner(*args, **kwargs)

        return kernel

    def wake_first(wrapped: Kernel, _: Any, args: Any, kwargs: Any) -> Any:
        wake()
        return wrapped(*args, **kwargs)

    for name in _MAKING_WINDOWS:
        installation.hook(name, waking)
    # A program's own `as_strided` passes the autograd key. Those that make up `t` and `expand` start beneath it.
    op, library = ops.get("as_strided"), installation.undo.enter_context(dispatch.library("aten"))
    differentiable = hooks.raw(op, dispatch.kernel_at(op.overload, dispatch.AUTOGRAD))
    library.impl(op.name, waking(op, differentiable), f"Autograd{installation.backend.key}")
    installation.patch(torch.inference_mode, "__enter__", wake_first)
    if aliasing.anchors or torch.is_inference_mode_enabled():
        wake()


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether the plugin's own kernels make a right view of this tensor's start."""
    if _replay.is_ours:
        _replay.require(False)
    return not (torch.is_inference_mode_enabled() or tensor.is_inference() or is_window(tensor))


def as_strided(tensor: Tensor, size: Sequence[int], stride: Sequence[int], shift: int | None = None) -> Tensor:
    # C++ callers add to a `storage_offset()` that is always 0, so their offset counts from the tensor's start.
    if len(size) != len(stride):
        raise RuntimeError("mismatch in length of strides and shape")
    if size and min(*size, *stride) < 0:
        raise RuntimeError(f"as_strided: Negative strides and sizes are not supported, got {size} and {stride}")
    if not shift and _is_ordinary(tensor):
        return native.alias(tensor, size, stride)
    result = aliasing.view(tensor, size, stride, shift or 0)
    _replay.require(bool(shift) or is_window(tensor))
    return result


def as_strided_(tensor: Tensor, size: Sequence[int], stride: Sequence[int], shift: int | None = None) -> Tensor:
    aliasing.rebind(tensor, as_strided(tensor, size, stride, shift))
    return tensor


def view(tensor: Tensor, size: Sequence[int]) -> Tensor:
    shaped = native.view(tensor, size)
    return shaped if _is_ordinary(tensor) else as_strided(tensor, shaped.shape, shaped.stride())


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
    into_views = dispatch.kernel_at(ops.get(name).overload, dispatch.EXPLICIT)

    def split(tensor: Tensor, sizes: Any, dim: int = 0) -> list[Tensor]:
        if tensor.dim() and tensor.nbytes * tensor.size(dim) > MAX_SPLIT_BYTES:
            outlines = into_views(torch.empty_strided(tensor.shape, tensor.stride(), device="meta"), sizes, dim)
            total = sum(span(piece.shape, piece.stride()) for piece in outlines) * tensor.itemsize
            if total > max(MAX_SPLIT_BYTES, MAX_SPLIT_GROWTH * tensor.nbytes):
                warnings.warn(
                    f"autoshim: as views, the {len(outlines)} pieces of this split would take {total >> 20} MB on "
                    "DirectML. They are copies, so a write to one does not reach the tensor that was split.",
                    stacklevel=2,
                )
                views = (aliasing.view(tensor, p.shape, p.stride(), int(p.storage_offset())) for p in outlines)
                return [copying.packed(piece, piece.dtype) for piece in views]
        with dispatch.no_torch_function():
            return into_views(tensor, sizes, dim)

    return split


_KERNELS: dict[str, Kernel] = {
    "as_strided": as_strided,
    "as_strided_": as_strided_,
    "_reshape_alias": as_strided,
    "view": view,
    "view.dtype": reinterpreting.view_as_dtype,
    "split.Tensor": _splitter("split.Tensor"),
    "split_with_sizes": _splitter("split_with_sizes"),
    "resize_": resize_,
    "set_": set_,
    "set_.source_Tensor": set_,
    "is_set_to": is_set_to,
}
