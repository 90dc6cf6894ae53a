"""Reusing the buffers of small results, since a backend's allocator can take as long as a launch."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from torch import Tensor

from autoshim._torch.memory import shallow_copy

MOST_BYTES = 1 << 16
_MOST_SPARES = 16  # For one allocator. Queued work may hold a buffer for some time after the program has dropped it.
_MOST_ALLOCATORS = 32
_FIRST_CALLS = 128  # An allocator that is called less often, as for one length of a growing cache, keeps no buffers.

_kept: deque[deque[Tensor]] = deque()  # The spares of each allocator, with the oldest first.


def recycling(allocate: Callable[[], Tensor], is_free: Callable[[Tensor], bool]) -> Callable[[], Tensor]:
    """Wrap an allocator, all or none of whose calls are in inference mode.

    The caller gets a shallow copy of a spare tensor. `is_free` says whether nothing else still uses a spare's memory.
    """
    spares: deque[Tensor] = deque(maxlen=_MOST_SPARES)
    calls = 0

    def new() -> Tensor:
        nonlocal calls
        try:
            spare = spares.popleft()  # No other thread can take it now.
        except IndexError:
            if (calls := calls + 1) < _FIRST_CALLS:
                return allocate()
            spare, calls = allocate(), 0
            _kept.append(spares)
            if len(_kept) > _MOST_ALLOCATORS:
                _kept.popleft().clear()
        if not is_free(spare):
            spares.appendleft(spare)
            spare = allocate()
        result = shallow_copy(spare)
        spares.append(spare)
        return result

    return new


def release() -> None:
    while _kept:
        _kept.pop().clear()
