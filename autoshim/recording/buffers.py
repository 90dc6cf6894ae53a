"""Memory for the temporaries of replays, which is allocated once and shared by liveness."""

from __future__ import annotations

import math
import threading
import weakref
from collections import defaultdict

import torch
from torch import Tensor

from autoshim.backends.base import Backend, span
from autoshim.recording.steps import Value

#: The first and the last step that use a temporary.
Lifetime = tuple[int, int]

_MOST_SLACK = 8  # A temporary takes no buffer that is more than this many times its size.
# A shorter buffer's length is rounded up to a power of two, or a growing cache would add buffers at each token.
_MOST_ROUNDED = 1 << 16


class Buffer:
    def __init__(self, vector: Tensor) -> None:
        self.vector = vector
        self.length = len(vector)
        self.kind = vector.dtype, vector.device, vector.is_inference()


class Pool:
    """Buffers that all recordings share, since no temporary outlives its replay.

    A buffer is freed with the last recording that uses it.
    """

    def __init__(self, backend: Backend, most_bytes: float = math.inf) -> None:
        self._most_bytes = most_bytes  # A larger temporary is allocated at each replay.
        self.lock = threading.Lock()  #: Held during a replay that uses the buffers.
        self._backend = backend
        self._buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()

    def assign(self, lifetimes: dict[Value, Lifetime]) -> dict[Value, Buffer]:
        """Give each temporary, largest first, the smallest buffer that is free during its lifetime."""
        lengths = {value: span(value.layout.shape, value.layout.stride) for value in lifetimes}
        buffers = sorted(self._buffers, key=lambda buffer: buffer.length)
        taken: defaultdict[Buffer, int] = defaultdict(int)  # One bit for each step.
        assigned = {}
        pooled = (value for value in lifetimes if lengths[value] * value.layout.dtype.itemsize <= self._most_bytes)
        for value in sorted(pooled, key=lengths.__getitem__, reverse=True):
            (first, last), length, dtype = lifetimes[value], lengths[value], value.layout.dtype
            steps, kind = (2 << last) - (1 << first), (dtype, value.device, torch.is_inference_mode_enabled())
            fitting = (each for each in buffers if each.kind == kind and length <= each.length <= length * _MOST_SLACK)
            buffer = next((each for each in fitting if not taken[each] & steps), None)
            if buffer is None:
                length = 1 << (length - 1).bit_length() if length < _MOST_ROUNDED else length
                buffer = Buffer(self._backend.allocator((length,), (1,), dtype, value.device)())
                self._buffers.add(buffer)
                buffers.insert(sum(each.length < length for each in buffers), buffer)
            taken[buffer] |= steps
            assigned[value] = buffer
        return assigned
