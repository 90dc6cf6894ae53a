"""Checks of values that are queued on the device, and read when the host next waits for it."""

from __future__ import annotations

import contextlib
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from autoshim._torch import dispatch, observing
from autoshim.backends.base import Backend
from autoshim.dispatch.reroute import Step, natively, this_thread, unreported
from autoshim.errors import AutoshimError, DeviceIndexError
from autoshim.patches.indices.bounds import Bounds, Kind
from autoshim.rewrites.basics import constant, where

# When the queued copies exceed either limit they are reduced to flags, since a program may never read anything back.
_MAX_COPIES = 64
_MAX_ELEMENTS = 1 << 20
# A tensor with more elements than this is not copied: only its extremes are queued.
_MAX_COPIED = 1 << 14
_MAX_FLAGS = 16
_MAX_MESSAGES = 8
_EXACT_IN_FLOAT32 = 2**22  # Indices up to here, and the midpoint of their bounds, are exact in float32.
# The value of a flag whose check failed. Unwritten memory, as in softdml's dry mode, is unlikely to hold it.
_FAILED = 0x5AFE5 * 2.0**-40
_CHECKING = Step("", "index check")


class _Suspect(NamedTuple):
    """Bounds that may have been broken, and the threads that asked for the check."""

    bounds: Bounds
    threads: tuple[threading.Thread, ...]


class _Queue:
    """One device's checks."""

    def __init__(self) -> None:
        #: Copies of the values, as float32 vectors.
        self.copies: defaultdict[_Suspect, list[Tensor]] = defaultdict(list)
        self.count = self.elements = 0
        #: Pairs of a one-element float32 flag and the suspects of which one is at fault if it is set.
        self.flags: list[tuple[Tensor, list[_Suspect]]] = []


class PendingChecks:
    """Queues checks on the device.

    Each check costs one kernel, which copies its tensor. All copies with the same bounds are later checked together.
    The first thread to read back gets the error, since it may be reading the wrong values. The thread at fault gets it
    too, at its own next read.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._queues: defaultdict[torch.device, _Queue] = defaultdict(_Queue)
        #: The faults that another thread's read has found.
        self._due: dict[tuple[torch.device, threading.Thread], list[_Suspect]] = {}
        self._lock = threading.RLock()

    def add(self, tensor: Tensor, bounds: Bounds) -> None:
        with self._unseen():
            queue, threads = self._queues[tensor.device], observing.calling_threads()
            if 0 in tensor.stride():  # `gather` and `scatter` are often given an expanded index.
                tensor = tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
            if tensor.numel() > _MAX_COPIED and bounds.ignored is None and bounds.high < _EXACT_IN_FLOAT32:
                copies = [(each.float(), bounds) for each in _extremes(tensor, bounds.kind)]
            else:
                copies = _in_float32(tensor, bounds)
            for values, limits in copies:
                queue.copies[_Suspect(limits, threads)].append(values.view(-1))
                queue.count, queue.elements = queue.count + 1, queue.elements + values.numel()
            if queue.count > _MAX_COPIES or queue.elements > _MAX_ELEMENTS:
                _reduce(queue)

    def raise_if_any_failed(self, device: torch.device) -> None:
        reroute = this_thread.reroute
        # A check's own op may read back.
        if not (self._queues or self._due) or (reroute is not None and _CHECKING in reroute.steps):
            return
        with self._unseen():
            try:
                faults = self._faults(self._queues.get(device))
                for suspects in faults:
                    for thread in _threads_of(suspects):
                        self._due.setdefault((device, thread), suspects)
            finally:
                # The queue goes last, so that a thread which reads meanwhile waits for the lock and finds its fault.
                self._queues.pop(device, None)
            if self._due:
                faults[:0] = filter(None, [self._due.pop((device, each), None) for each in observing.calling_threads()])
                self._due = {key: suspects for key, suspects in self._due.items() if key[1] in threading.enumerate()}
        if faults:
            raise _error([each.bounds for each in faults[0]])

    def discard(self, device: torch.device) -> None:
        """Drop this thread's error. Other threads keep theirs."""
        with contextlib.suppress(AutoshimError):
            self.raise_if_any_failed(device)

    def raise_for_any_device(self) -> None:
        for device in {*self._queues, *(device for device, _ in list(self._due))}:
            self.raise_if_any_failed(device)

    def _faults(self, queue: _Queue | None) -> list[list[_Suspect]]:
        """Read a queue's flags back, and return the suspects of each that is set."""
        if queue is not None:
            _reduce(queue)
        if queue is None or not queue.flags:
            return []
        flags, suspects = zip(*queue.flags, strict=True)
        found = self._backend.to_host(_joined(list(flags)))[0].tolist()
        return [each for flag, each in zip(found, suspects, strict=True) if flag == _FAILED]

    @contextlib.contextmanager
    def _unseen(self) -> Iterator[None]:
        """A context that hides the checks' own ops from autograd, `__torch_function__`, the report and the checks."""
        with self._lock, dispatch.no_torch_function(), dispatch.below_autograd(), unreported(self._backend) as reroute:
            reroute.steps.append(_CHECKING)
            yield


def _threads_of(suspects: Iterable[_Suspect]) -> tuple[threading.Thread, ...]:
    """Those of the suspects' threads that are still running."""
    return tuple({thread for each in suspects for thread in each.threads}.intersection(threading.enumerate()))


def _error(suspects: list[Bounds]) -> AutoshimError:
    error = DeviceIndexError if any(each.kind == Kind.INDEX for each in suspects) else AutoshimError
    return error(
        f"{' or '.join(dict.fromkeys(each.message for each in suspects))}. This is raised at the next copy to the "
        "host, like CUDA's assertions: run with `autoshim run --verify` to stop at the op itself."
    )


def _extremes(tensor: Tensor, kind: Kind) -> list[Tensor]:
    """The few values that decide a check. Backends' `min` and `max` are right for int32, and for floats but NaN."""
    values = (tensor if tensor.dtype == torch.int32 and kind == Kind.INDEX else tensor.float()).reshape(-1)
    if kind == Kind.DIVISOR:
        return [natively("min", values.abs())]
    extremes = [natively("min", values), natively("max", values)]
    return [*extremes, values.sum() * 0] if kind == Kind.REAL else extremes  # The sum keeps a NaN.


def _in_float32(index: Tensor, bounds: Bounds) -> list[tuple[Tensor, Bounds]]:
    """Return float32 tensors with bounds, which are all in range exactly if `index` is.

    Backends compare floats most reliably.
    """

    def copy(tensor: Tensor) -> Tensor:
        return tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=tensor.is_floating_point())

    low, high, message, ignored, _ = bounds
    if high < _EXACT_IN_FLOAT32 or ignored is not None:
        return [(copy(index), bounds)]
    # The sign of the distance from each bound survives rounding.
    distances = (index.long() + index.new_full((), -bound, dtype=torch.int64) for bound in (low, high))
    return [
        (copy(each).sign(), Bounds(*signs, message)) for each, signs in zip(distances, ((0, 1), (-1, 0)), strict=True)
    ]


def _reduce(queue: _Queue) -> None:
    """Replace the copies with a flag for each suspect."""
    for suspect, copies in queue.copies.items():
        queue.flags.append((_flag(*_distances(_joined(copies), suspect.bounds)), [suspect]))
    queue.copies.clear()
    queue.count = queue.elements = 0
    if len(queue.flags) > _MAX_FLAGS:
        flags, suspects = [flag for flag, _ in queue.flags], [each for _, some in queue.flags for each in some]
        kept, threads = list(dict.fromkeys(each.bounds for each in suspects)), _threads_of(suspects)
        if len(kept) > _MAX_MESSAGES:
            kept = [Bounds(0, 0, "an index is out of bounds"), *(each for each in kept if each.kind != Kind.INDEX)]
        queue.flags = [(_flag(_joined(flags), 0), [_Suspect(bounds, threads) for bounds in kept])]


def _distances(values: Tensor, bounds: Bounds) -> tuple[Tensor, float]:
    """A measure of each value, and the limit that it exceeds if the value is not allowed."""
    low, high, _, ignored, kind = bounds
    if kind == Kind.DIVISOR:
        return values.abs_().neg_(), -1
    distances, limit = (values + -(low + high) / 2).abs_(), (high - low) / 2
    if kind == Kind.REAL:
        return where(distances <= limit, constant(0, values), 1), 0
    return distances if ignored is None else where(values == ignored, 0, distances), limit


def _joined(vectors: list[Tensor]) -> Tensor:
    return torch.cat(vectors) if vectors[1:] else vectors[0]


def _flag(values: Tensor, limit: float) -> Tensor:
    """A one-element tensor that is `_FAILED` if any value exceeds the limit, and otherwise 0."""
    greatest = natively("max", values).view(1) if len(values) > 1 else values
    return where(greatest > limit, constant(_FAILED, values), 0)
