"""Index checks that are queued on the device, and read when the host next waits for it."""

from __future__ import annotations

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor

from autoshim._torch import dispatch
from autoshim.backends.base import Backend
from autoshim.dispatch.reroute import Step, natively, this_thread, unreported
from autoshim.errors import DeviceIndexError
from autoshim.patches.indices.bounds import Bounds
from autoshim.rewrites.basics import constant, where

# When the queued copies exceed either limit they are reduced to flags, since a program may never read anything back.
_MAX_COPIES = 64
_MAX_ELEMENTS = 1 << 20
# An index tensor with more elements than this is not copied: only its minimum and maximum are queued.
_MAX_COPIED = 1 << 14
_MAX_FLAGS = 16
_MAX_MESSAGES = 8
_EXACT_IN_FLOAT32 = 2**22  # Indices up to here, and the midpoint of their bounds, are exact in float32.
# The value of a flag whose check failed. Unwritten memory, as in softdml's dry mode, is unlikely to hold it.
_FAILED = 0x5AFE5 * 2.0**-40
_CHECKING = Step("", "index check")


class _Queue:
    """One device's checks."""

    def __init__(self) -> None:
        #: Copies of the indices, as float32 vectors.
        self.copies: defaultdict[Bounds, list[Tensor]] = defaultdict(list)
        self.count = self.elements = 0
        #: Pairs of a one-element float32 flag and the error messages to raise if it is set.
        self.flags: list[tuple[Tensor, list[str]]] = []


class PendingChecks:
    """Queues index checks on the device.

    Each call costs one kernel, which copies its indices. All copies with the same bounds are later checked together.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._queues: defaultdict[torch.device, _Queue] = defaultdict(_Queue)
        self._lock = threading.RLock()

    def add(self, index: Tensor, bounds: Bounds) -> None:
        with self._unseen():
            queue = self._queues[index.device]
            if 0 in index.stride():  # `gather` and `scatter` are often given an expanded index.
                index = index[tuple(slice(None if step else 1) for step in index.stride())]
            if index.numel() > _MAX_COPIED and bounds.ignored is None and bounds.high < _EXACT_IN_FLOAT32:
                index = _extremes(index)
            for values, limits in _in_float32(index, bounds):
                queue.copies[limits].append(values.view(-1))
                queue.count, queue.elements = queue.count + 1, queue.elements + values.numel()
            if queue.count > _MAX_COPIES or queue.elements > _MAX_ELEMENTS:
                _reduce(queue)

    def raise_if_any_failed(self, device: torch.device) -> None:
        reroute = this_thread.reroute
        if not self._queues or (reroute is not None and _CHECKING in reroute.steps):  # A check's own op may read back.
            return
        with self._unseen():
            _reduce(queue := self._queues.pop(device, _Queue()))
            if not queue.flags:
                return
            flags, messages = zip(*queue.flags, strict=True)
            found = self._backend.to_host(_joined(list(flags)))[0].tolist()
        for flag, message in zip(found, messages, strict=True):
            if flag == _FAILED:
                raise DeviceIndexError(
                    f"{' or '.join(message)}. As on CUDA, this is raised at the next copy to the host: "
                    "run with `autoshim run --verify` to stop at the op itself."
                )

    @contextlib.contextmanager
    def _unseen(self) -> Iterator[None]:
        """A context that hides the checks' own ops from autograd, `__torch_function__`, the report and the checks."""
        with self._lock, dispatch.no_torch_function(), dispatch.below_autograd(), unreported(self._backend) as reroute:
            reroute.steps.append(_CHECKING)
            yield


def _extremes(index: Tensor) -> Tensor:
    """An index tensor's minimum and maximum. Backends' own kernels are right for int32, and for floats without NaN."""
    values = (index if index.dtype == torch.int32 else index.float()).reshape(-1)
    return torch.stack([natively("min", values), natively("max", values)])


def _in_float32(index: Tensor, bounds: Bounds) -> list[tuple[Tensor, Bounds]]:
    """Return float32 tensors with bounds, which are all in range exactly if `index` is.

    Backends compare floats most reliably.
    """

    def copy(tensor: Tensor) -> Tensor:
        return tensor.to(torch.float32, memory_format=torch.contiguous_format)

    low, high, message, ignored = bounds
    if high < _EXACT_IN_FLOAT32 or ignored is not None:
        return [(copy(index), bounds)]
    # The sign of the distance from each bound survives rounding.
    distances = (index.long() + index.new_full((), -bound, dtype=torch.int64) for bound in (low, high))
    return [
        (copy(each).sign(), Bounds(*signs, message)) for each, signs in zip(distances, ((0, 1), (-1, 0)), strict=True)
    ]


def _reduce(queue: _Queue) -> None:
    """Replace the copies with a flag for each set of bounds."""
    for (low, high, message, ignored), copies in queue.copies.items():
        values = _joined(copies)
        distances = (values + -(low + high) / 2).abs_()
        if ignored is not None:
            distances = where(values == ignored, 0, distances)
        queue.flags.append((_flag(distances, (high - low) / 2), [message]))
    queue.copies.clear()
    queue.count = queue.elements = 0
    if len(queue.flags) > _MAX_FLAGS:
        flags, messages = zip(*queue.flags, strict=True)
        distinct = list(dict.fromkeys(message for each in messages for message in each))
        kept = distinct if len(distinct) <= _MAX_MESSAGES else ["an index is out of bounds"]
        queue.flags = [(_flag(_joined(list(flags)), 0), kept)]


def _joined(vectors: list[Tensor]) -> Tensor:
    return torch.cat(vectors) if vectors[1:] else vectors[0]


def _flag(values: Tensor, limit: float) -> Tensor:
    """A one-element tensor that is `_FAILED` if any value exceeds the limit, and otherwise 0."""
    greatest = natively("max", values).view(1) if len(values) > 1 else values
    return where(greatest > limit, constant(_FAILED, values), 0)
