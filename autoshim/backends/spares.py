"""Reusing the buffers of small results, since a backend's allocator can take as long as a launch."""

from __future__ import annotations

import contextlib
from collections import OrderedDict, deque
from collections.abc import Callable

from torch import Tensor

from autoshim._torch.memory import shallow_copy

MOST_BYTES = 1 << 16
_MOST_SPARES = 16  # For one allocator. Queued work may hold a buffer for some time after the program has dropped it.
_MOST_ALLOCATORS = 32
_FIRST_CALLS = 128  # An allocator that is called less often, as for one length of a growing cache, keeps no buffers.

IsFree = Callable[[], bool]
Spare = tuple[Tensor, IsFree]

_kept: OrderedDict[int, deque[Spare]] = OrderedDict()  # The spares of each allocator, by `id`, oldest first.


def recycling(allocate: Callable[[], Tensor], watch: Callable[[Tensor], IsFree]) -> Callable[[], Tensor]:
    """Wrap an allocator so that it returns shallow copies of spare tensors.

    `watch` takes a new spare, and returns a test of whether it is unchanged and nothing else uses its memory. A copy of
    an inference tensor is one too, so the result must not be called both inside and outside inference mode.
    """
    spares: deque[Spare] = deque(maxlen=_MOST_SPARES)
    calls = 0

    def new() -> Tensor:
        nonlocal calls
        try:
            spare = spares.popleft()  # No other thread can take it now.
        except IndexError:
            if (calls := calls + 1) < _FIRST_CALLS:
                return allocate()
            spare, calls = another(), 0
        else:
            if not spare[1]():
                spares.appendleft(spare)
                spare = another()
        result = shallow_copy(spare[0])
        spares.append(spare)
        return result

    def another() -> Spare:
        _kept[id(spares)] = spares
        _drop_all_but(_MOST_ALLOCATORS)
        return (tensor := allocate()), watch(tensor)

    return new


def release() -> None:
    _drop_all_but(0)


def _drop_all_but(count: int) -> None:
    with contextlib.suppress(KeyError):  # Another thread has dropped the last.
        while len(_kept) > count:
            _kept.popitem(last=False)[1].clear()
