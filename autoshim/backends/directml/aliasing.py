"""Views that share memory.

The plugin cannot bind a buffer at an offset. A view that starts at 0 is a true alias. A view at an offset is a
*window*: a copy of part of its parent tensor. The plugin copies a window back to its parent after each write to it, and
refreshes it after a write to that exact parent tensor. So a window misses writes made through any other alias, and a
view of a window is disconnected from the buffer.

This module gives all the windows on a buffer one parent, the buffer's *anchor*. A view of a window is another window on
the anchor. A write through any alias is followed by a no-op write to the anchor, which makes the windows refresh. The
anchor also lists the buffer's mirrors (see `mirrors.py`).
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from autoshim._torch import dispatch, door, memory
from autoshim.backends.base import span
from autoshim.backends.directml import mirrors, native, queue
from autoshim.backends.directml.records import locate
from autoshim.backends.directml.regions import Region
from autoshim.errors import AutoshimError

_FEW_MIRRORS = 8
_MOST_HOST_BOUND = 1 << 16  # A window of more elements costs the GPU more than the host.
_EVERYWHERE = Region(0, (native.MAX_BYTES,), (1,))


class Anchor:
    """A one-element view of a buffer, which lives as long as any window or mirror of that buffer.

    The windows keep it alive through shallow copies. A weak reference to such a copy would not be safe, since the
    plugin releases them on its own thread.
    """

    def __init__(self, element: Tensor, buffer: int) -> None:
        self.element = element
        self.has_had_a_window = False
        self._most_mirrors = _FEW_MIRRORS
        self.buffer = buffer
        self.mirrors: dict[int, mirrors.Mirror] = {}  #: The buffer's mirrors, by the id of each mirror's own buffer.
        self.lost_views = 0  #: How many of the plugin's copies should share memory with this buffer, and cannot.

    def new_parent(self) -> Tensor:
        parent = native.shallow_copy(self.element)
        parent.anchor, self.has_had_a_window = self, True
        return parent

    def mirrors_of(self, region: Region, but: mirrors.Mirror | None) -> list[mirrors.Mirror]:
        """The live mirrors that may overlap a written region, other than `but`."""
        found = [each for each in [*self.mirrors.values()] if each is not but and each.region.may_overlap(region)]
        # Wait for the queue if there are many mirrors. A deleted slice looks alive while queued work holds it, and
        # refreshing it would queue more such work.
        must_wait = len(found) > self._most_mirrors
        if must_wait:
            queue.wait(self.element.device)
        found = [each for each in found if not each.drop_if_unused()]
        if must_wait:
            self._most_mirrors = _FEW_MIRRORS + 2 * len(found)
        return found


#: The anchors by buffer id. They are global, since windows may outlive the session that made them.
anchors: weakref.WeakValueDictionary[int, Anchor] = weakref.WeakValueDictionary()
_anchoring = threading.RLock()
#: Callbacks that run before a window is made. They install the hooks on views, which are not needed until then.
on_window: list[Callable[[], None]] = []


def has_windows() -> bool:
    return bool(anchors.data)  # type: ignore[attr-defined]  # The mapping's own `__len__` is slow.


def is_anchored(buffer: int) -> bool:
    """Whether a buffer has a window or a mirror, which a write has to reach."""
    if buffer in anchors:
        queue.recent_parents.clear()
    return buffer in anchors


def before_a_window() -> None:
    for action in on_window:
        action()


def view(tensor: Tensor, size: Sequence[int], stride: Sequence[int], shift: int = 0) -> Tensor:
    """A view that starts `shift` elements after the tensor does."""
    # Match inference mode to the base. The plugin follows the thread's mode, but a view must be an inference tensor
    # exactly if its base is.
    if tensor.is_inference() != torch.is_inference_mode_enabled():
        with memory.inference_mode(tensor.is_inference()):
            return view(tensor, size, stride, shift)
    _, offset, parent = locate(tensor)
    offset += shift
    if offset < 0:
        raise RuntimeError(f"Tensor: invalid storage offset {offset}")
    if parent:
        door.keep_the_call("it views a window")
    root = memory.tensor_at(parent) if parent else tensor
    if not offset:
        return native.alias(root, size, stride)
    # An empty view past the end of the buffer gets a new buffer. `capacity` is slow, so it is tested last.
    if 0 in size and shift >= span(tensor.shape, native.strides(tensor)) and offset >= native.capacity(root):
        return native.empty_strided(size, stride, dtype=root.dtype, device=root.device)
    before_a_window()
    parent_tensor = root if parent else anchor_of(root).new_parent()
    if 0 in size:  # An empty view keeps its offset, for a `resize_` or an `out=`.
        return native.reshape_in_place(native.window(parent_tensor, (1,), (1,), offset), size, stride)
    if math.prod(size) <= _MOST_HOST_BOUND:
        queue.recent_parents.append(parent_tensor)
    return native.window(parent_tensor, size, stride, offset)


def whole(tensor: Tensor) -> Tensor:
    """A vector over all of a tensor's buffer."""
    _, offset, parent = locate(tensor)
    return view(tensor, (native.capacity(memory.tensor_at(parent) if parent else tensor),), (1,), -offset)


def anchor_of(tensor: Tensor) -> Anchor:
    door.keep_the_call("it makes a window or a mirror")
    buffer, offset, _ = locate(tensor)
    with _anchoring:
        if (anchor := anchors.get(buffer)) is None:
            anchor = anchors[buffer] = Anchor(view(tensor, (1,), (1,), -offset), buffer)
        return anchor


def announce_write(tensor: Tensor) -> None:
    """Propagate a write to the tensor's other views. Windows refresh at their next use, and mirrors at once."""
    buffer, offset, parent = locate(tensor)
    if (is_anchored(buffer) or buffer in mirrors.by_buffer) and tensor.numel():
        door.keep_the_call("its write has to reach other views")
        # A write to a window has gone through the anchor already.
        _announce(buffer, Region(offset, tensor.size(), native.strides(tensor)), None, bool(parent))


def _announce(buffer: int, written: Region, writer: mirrors.Mirror | None, windows_know: bool = False) -> None:
    if anchor := anchors.get(buffer):
        if anchor.lost_views:
            raise AutoshimError(
                "This write cannot reach all the tensor's views, since DirectML made copies for a `split` or `chunk` "
                "while autoshim was off. Call `autoshim.enable()` before the split, or `clone()` its pieces."
            )
        if not windows_know and anchor.has_had_a_window:
            native.copy_bits(anchor.element, anchor.element)
        for mirror in anchor.mirrors_of(written, but=writer):
            mirror.pull()
            _announce(mirror.buffer, _EVERYWHERE, mirror)
    own = mirrors.by_buffer.get(buffer)
    if own is not None and own is not writer:
        _announce(own.source.buffer, own.push(written), own)


def rebind(tensor: Tensor, to: Tensor) -> None:
    """Make `tensor` view the memory of `to`. Editing its record instead would also reshape its `detach()` aliases."""
    door.keep_the_call("it rebinds a tensor")
    with dispatch.no_torch_function():
        tensor.data = to
