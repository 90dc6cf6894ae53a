"""Views that the plugin cannot make on their base's buffer, or only at a great cost.

Such a view gets a buffer of its own, a *mirror* of a region of its source. `aliasing.announce_write` copies writes in
both directions. There is no callback when a buffer's last tensor is freed, so unused mirrors are found by polling their
buffers' reference counts.
"""

from __future__ import annotations

import abc
import threading
from typing import TYPE_CHECKING

from torch import Tensor

from autoshim.backends.directml import native, records
from autoshim.backends.directml.regions import Region

if TYPE_CHECKING:
    from autoshim.backends.directml.aliasing import Anchor

# The average number of mirrors that each call of `sweep_now_and_then` checks, however many there are.
_CHECKS_PER_SWEEP = 8


class Mirror(abc.ABC):
    def __init__(self, source: Anchor, region: Region, copy: Tensor) -> None:
        """Register `copy` as a mirror of a region of `source`. It stays registered while any tensor uses its buffer."""
        self.source, self.region = source, region
        self.copy = native.alias(copy, (1,), (1,))
        self.buffer = records.locate(copy).buffer
        sweep_now_and_then()
        source.mirrors[self.buffer] = by_buffer[self.buffer] = self

    @abc.abstractmethod
    def pull(self) -> None:
        """Refresh the copy from the source's region."""

    @abc.abstractmethod
    def push(self, written: Region) -> Region:
        """Write a changed region of the copy back to the source, and return the source's region that changed."""

    def distance(self, in_copy: int) -> int:
        """Convert a distance in bytes within the copy to the matching distance in the source."""
        return in_copy

    def drop_if_unused(self) -> bool:
        with _dropping:
            if is_unused := records.holders(self.copy) == 1:
                by_buffer.pop(self.buffer, None)
                self.source.mirrors.pop(self.buffer, None)
        return is_unused


#: All mirrors, by the id of each one's own buffer. They are global, since views may outlive the session that made them.
by_buffer: dict[int, Mirror] = {}
_dropping = threading.RLock()
_calls_since_sweep = 0


def sweep() -> bool:
    """Drop unused mirrors, and return whether there were any. The newest go first, as they may mirror older ones."""
    global _calls_since_sweep
    _calls_since_sweep = 0
    return sum(mirror.drop_if_unused() for mirror in reversed([*by_buffer.values()])) > 0


def sweep_now_and_then() -> None:
    global _calls_since_sweep
    _calls_since_sweep += 1
    if _calls_since_sweep * _CHECKS_PER_SWEEP >= len(by_buffer) > 0:
        sweep()


def is_mirrored(tensor: Tensor) -> bool:
    return bool(by_buffer) and records.locate(tensor).buffer in by_buffer


def origin(tensor: Tensor) -> tuple[Tensor, Region]:
    """Follow a tensor's mirrors back to the original buffer. Returns a tensor on that buffer, and a region in it.

    The region is the view that this tensor would be on the CPU. It is counted in this tensor's elements, whose dtype
    may differ from the returned tensor's.
    """
    buffer, offset, _ = records.locate(tensor)
    root, unit = tensor, tensor.itemsize
    offset, stride = offset * unit, [step * unit for step in native.strides(tensor)]
    while mirror := by_buffer.get(buffer):
        root, buffer = mirror.source.element, mirror.source.buffer
        offset = mirror.region.offset * root.itemsize + mirror.distance(offset)
        stride = [*map(mirror.distance, stride)]
    return root, Region(offset // unit, tensor.size(), tuple(step // unit for step in stride))
