"""Views that the plugin cannot make on their base's buffer, or only at a great cost.

Such a view gets a buffer of its own, a *mirror* of a region of its source. `aliasing.announce_write` keeps the two
equal. Nothing tells when the last tensor on a buffer goes, so unused mirrors are found by their reference counts.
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

_CHECKS_PER_SWEEP = 8  # On average, however many mirrors there are.


class Mirror(abc.ABC):
    def __init__(self, source: Anchor, region: Region, copy: Tensor) -> None:
        """The mirror lasts while any tensor is on `copy`'s buffer."""
        self.source, self.region = source, region
        self.copy = native.alias(copy, (1,), (1,))
        self.buffer = records.locate(copy).buffer
        sweep_now_and_then()
        source.mirrors[self.buffer] = by_buffer[self.buffer] = self

    @abc.abstractmethod
    def pull(self) -> None:
        """Read the source's region again."""

    @abc.abstractmethod
    def push(self, written: Region) -> Region:
        """Pass a write to the copy on to the source, and return the source's region that has changed."""

    def distance(self, in_copy: int) -> int:
        """The bytes between two elements in the source, from the bytes between them in the copy."""
        return in_copy

    def drop_if_unused(self) -> bool:
        with _dropping:
            if is_unused := records.holders(self.copy) == 1:
                by_buffer.pop(self.buffer, None)
                self.source.mirrors.pop(self.buffer, None)
        return is_unused


#: By the buffer of the copy. This is not the session's, since views may outlive the session in which they were made.
by_buffer: dict[int, Mirror] = {}
_dropping = threading.RLock()
_calls_since_sweep = 0


def sweep() -> bool:
    """Drop the mirrors that no tensor uses, and say whether there were any. A mirror's own mirrors come first."""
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
    """A tensor on the buffer that would be this one's storage on the CPU, and where this one would lie in it.

    The region counts this tensor's elements, which the first result may not have.
    """
    buffer, offset, _ = records.locate(tensor)
    root, unit = tensor, tensor.itemsize
    offset, stride = offset * unit, [step * unit for step in native.strides(tensor)]
    while mirror := by_buffer.get(buffer):
        root, buffer = mirror.source.element, mirror.source.buffer
        offset = mirror.region.offset * root.itemsize + mirror.distance(offset)
        stride = [*map(mirror.distance, stride)]
    return root, Region(offset // unit, tensor.size(), tuple(step // unit for step in stride))
