"""Waiting for the plugin to free the buffers of finished work.

Each queued command holds its buffers until the GPU has run it, and a thread of the plugin's then releases them in
order. Nothing in the plugin stops the host from getting far ahead of that thread, and the plugin's heaps never shrink.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Callable

import torch
from torch import Tensor

from autoshim.backends import spares
from autoshim.backends.directml import memory, mirrors, native, records

_POLL_SECONDS = 0 if sys.platform == "win32" else 0.0001  # Any longer sleep takes Windows up to 16 ms.
# Fractions of the device's memory: how much is allocated between two readings of the usage, how much may await freeing,
# and how much of the heaps stays spare. The margin is wide, since kernels also allocate internally.
_BETWEEN_LOOKS = 1 / 128
_MOST_UNFREED = 1 / 16
_MARGIN = 1 / 6
_ASSUMED_TOTAL = 4 << 30
_CACHED_BUFFERS = 512
_TILE_MEGABYTES = 16

#: The parents of the last few windows, kept until the plugin's thread has released them. That thread would need the GIL
#: to free one, which doubles the cost of a slice. They are dropped before a write, a large allocation or a drain.
recent_parents: deque[Tensor] = deque(maxlen=8)


def drain(device: torch.device) -> None:
    """Return once every buffer that no tensor needs has been freed."""
    recent_parents.clear()
    spares.release()
    wait(device)
    while mirrors.sweep():
        pass


def release(device: torch.device) -> None:
    """Drain the queue, and make the plugin free what it can. It never shrinks a heap.

    Without tiled resources the plugin has no heaps, but caches the most recently freed buffers. Allocating many tiny
    ones evicts those.
    """
    drain(device)
    if not memory.in_use(device.index)[1]:
        for length in range(1, _CACHED_BUFFERS + 1):
            native.empty((length,), torch.int32, device)


def wait(device: torch.device) -> None:
    """Wait until the plugin has released all that queued work holds. It takes one tiny kernel and no read-back."""
    marker = native.empty((2,), torch.int32, device)
    native.clear(native.alias(marker, (2,), (1,)))
    # Making a window copies within the device, which makes the plugin submit its recorded commands.
    native.window(marker, (1,), (1,), 1)
    while records.holders(marker) > 1:
        time.sleep(_POLL_SECONDS)  # The plugin's thread may need the GIL.


_allocating = threading.RLock()
#: The bytes that may be allocated before the plugin's usage, which is slow to read, is read again.
_until_next_look: Counter[torch.device] = Counter()
_least_since_wait: Counter[torch.device] = Counter()  #: The lowest usage in bytes seen since the last drain.


def _throttle(size: int, device: torch.device) -> None:
    """Wait for earlier work rather than let the heaps grow by buffers that are about to be freed."""
    recent_parents.clear()
    mirrors.sweep_now_and_then()
    _until_next_look[device] -= size
    if _until_next_look[device] > 0:
        return
    total = memory.total(device.index) or _ASSUMED_TOTAL
    allocated, reserved = memory.in_use(device.index, _TILE_MEGABYTES)
    least = _least_since_wait[device] = min(_least_since_wait[device], allocated)
    slack = max(least + total * _MOST_UNFREED, reserved - total * _MARGIN) - allocated - size
    if slack < 0:
        drain(device)
        _least_since_wait[device] = memory.in_use(device.index, _TILE_MEGABYTES)[0]
    _until_next_look[device] = int(max(slack / 2, total * _BETWEEN_LOOKS))


def _allocate_large(new: Callable[[], Tensor], size: int, device: torch.device) -> Tensor:
    """Allocate with throttling, and retry once after a drain.

    The lock is needed because the plugin may report running out of memory when two threads grow its heaps at once.
    """
    with _allocating:
        _throttle(size, device)
        with contextlib.suppress(RuntimeError):
            return new()
        with contextlib.suppress(RuntimeError):  # Waiting takes a few bytes, which a full device may not have.
            drain(device)
        return new()


native.allocate_large = _allocate_large


def _drain_at_exit(process: int) -> None:
    """Drain every device at exit. The plugin's thread aborts if it frees a Python object after Python shuts down."""
    if os.getpid() == process:  # A forked child does not have that thread.
        for device in native.devices_in_use:
            with contextlib.suppress(RuntimeError):  # A device that was removed takes no command.
                drain(device)


atexit.register(_drain_at_exit, os.getpid())
