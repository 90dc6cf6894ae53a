"""Views that share memory.

The plugin cannot bind a buffer at an offset. A view that starts at 0 is a true alias. Any other is a *window*: a copy
that is written back to its parent after each write, and read again once that very parent has been written. So windows
miss the writes made through every other alias, and an alias of a window is cut off altogether.

Here all the windows on a buffer get one parent, its *anchor*. A view of a window is another window on the anchor, and
a write through an alias is followed by one through the anchor.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from autoshim._torch import dispatch, memory
from autoshim.backend import span
from autoshim.backends.directml import native
from autoshim.backends.directml.records import locate


class Follower(Protocol):
    def buffer_was_written(self, buffer: int) -> None: ...


class Anchor:
    """One element of a buffer, which lives as long as any window on that buffer.

    The windows hold it through shallow copies. A weak reference to one of those would not be safe, as the plugin
    releases them on a thread of its own.
    """

    def __init__(self, element: Tensor) -> None:
        self.element = element
        self.followers: tuple[weakref.ref[Follower], ...] = ()
        self.keeps: object = None

    def new_parent(self) -> Tensor:
        parent = native.shallow_copy(self.element)
        parent.anchor = self
        return parent

    def add(self, follower: Follower) -> None:
        self.followers = (*(other for other in self.followers if other()), weakref.ref(follower))


#: By buffer. This is not the session's, since windows may outlive the session in which they were made.
anchors: weakref.WeakValueDictionary[int, Anchor] = weakref.WeakValueDictionary()
_anchoring = threading.RLock()
#: Views need no hook until there is a window. These are called before one is made.
on_window: list[Callable[[], None]] = []


def has_windows() -> bool:
    return bool(anchors.data)  # type: ignore[attr-defined]  # The mapping's own `__len__` is slow.


def before_a_window() -> None:
    for action in on_window:
        action()


def view(tensor: Tensor, size: Sequence[int], stride: Sequence[int], shift: int = 0) -> Tensor:
    """A view that starts `shift` elements after the tensor does."""
    # The plugin goes by the thread's mode, but a view is an inference tensor only if its base is.
    if tensor.is_inference() != torch.is_inference_mode_enabled():
        with memory.inference_mode(tensor.is_inference()):
            return view(tensor, size, stride, shift)
    _, offset, parent = locate(tensor)
    offset += shift
    if offset < 0:
        raise RuntimeError(f"Tensor: invalid storage offset {offset}")
    root = memory.tensor_at(parent) if parent else tensor
    if not offset or 0 in size:
        return native.alias(root, size, stride)
    before_a_window()
    return native.window(root if parent else anchor_of(root).new_parent(), size, stride, offset)


def whole(tensor: Tensor) -> Tensor:
    """A vector over all of a tensor's buffer."""
    _, offset, parent = locate(tensor)
    return view(tensor, (native.capacity(memory.tensor_at(parent) if parent else tensor),), (1,), -offset)


def anchor_of(tensor: Tensor) -> Anchor:
    buffer, offset, _ = locate(tensor)
    with _anchoring:
        return anchors.get(buffer) or anchors.setdefault(buffer, Anchor(view(tensor, (1,), (1,), -offset)))


def announce_write(tensor: Tensor) -> None:
    """Make the windows on a tensor's buffer read it again before their next use."""
    buffer, _, parent = locate(tensor)
    anchor = anchors.get(buffer)
    if anchor is None:
        return
    if not parent:  # A write to a window has gone through the anchor already.
        native.copy_bits(anchor.element, anchor.element)
    for reference in anchor.followers:
        if follower := reference():
            follower.buffer_was_written(buffer)


def rebind(tensor: Tensor, to: Tensor) -> None:
    """Make a tensor another view. Changing its record instead would reshape its `detach()` and `.data` too."""
    with dispatch.no_torch_function():
        tensor.data = to


def resize(tensor: Tensor, size: Sequence[int]) -> None:
    """`resize_`. If the buffer is too small the tensor moves to a new one, where its aliases cannot follow."""
    if tensor.shape == tuple(size):
        return
    if min(size, default=0) < 0:
        raise RuntimeError(f"Trying to create tensor with negative dimension {min(size)}: {list(size)}")
    # Asking the buffer's size is slow. Shrinking does not need it, and an empty tensor is a fresh `out=` as a rule.
    room = span(tensor.shape, tensor.stride())
    if 0 < room < math.prod(size):
        room = whole(tensor).numel() - locate(tensor).offset
    if math.prod(size) <= room:
        return rebind(tensor, view(tensor, size, native.packed_strides(size)))
    with memory.inference_mode(tensor.is_inference()):
        grown = native.empty(size, tensor.dtype, tensor.device)
    if room:
        native.copy_bits(native.alias(grown, (room,), (1,)), view(tensor, (room,), (1,)))
    rebind(tensor, grown)
