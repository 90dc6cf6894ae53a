"""Recording each thread's open kernel calls and its last few finished ones, in a file that survives a crash."""

from __future__ import annotations

import os
import struct
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from autoshim import ops
from autoshim._torch import dispatch
from autoshim._torch.dispatch import Kernel
from autoshim.backends.base import Backend
from autoshim.diagnosis.isolation import spec
from autoshim.diagnosis.isolation.spec import CallSpec
from autoshim.diagnosis.watching.origins import Origin, Origins
from autoshim.errors import AutoshimError, Unservable
from autoshim.files import StrPath
from autoshim.ops import Op
from autoshim.ops.call import Call
from autoshim.reporting import mapped
from autoshim.routing import advice
from autoshim.routing.installation import Installation
from autoshim.routing.plan import Level

# Ops that are not recorded. `as_subclass` calls them, and fails if a Python hook has wrapped their result as a plain
# tensor.
_UNHOOKABLE = ("alias", "detach")

_SUFFIX = ".buffer"
_MAX_DEPTH = 12
_HISTORY = 8
_LOSS_SLOT = _MAX_DEPTH + _HISTORY + 1  # The slot after the ring buffer. It holds the error message of a lost device.
_SLOT_BYTES = 1 << 13
_HEADER = struct.Struct("<QQQQd")  # Process, thread, open calls, finished calls, time of the last call.
# The head of a slot: whether the call reached the backend's own kernel, and the length of the call's JSON.
_SLOT_HEAD = struct.Struct("<?I")


@dataclass(frozen=True)
class Entry:
    call: CallSpec
    origin: Origin
    is_native: bool = False  #: Whether it reached the backend's own kernel, as opposed to a route or a composite.

    @property
    def op(self) -> Op:
        return ops.get(self.call.op)


@dataclass(frozen=True)
class Recording:
    """What one thread was doing when it last wrote."""

    pid: int
    thread: int
    time: float
    open: tuple[Entry, ...]  #: The calls that had not returned, outermost first.
    finished: tuple[Entry, ...]  #: The last outermost calls that had returned, oldest first.
    lost: str = ""  #: The backend's error, if the device was lost during the open calls. Nothing later is recorded.


def culprit(calls: Sequence[Entry]) -> Entry:
    """Choose which of a dying thread's open calls to blame for the crash."""
    # Views and copies are skipped in favour of their caller. Allocations are not: a dtype alone can be fatal.
    working = [i for i, entry in enumerate(calls) if not entry.op.is_memory_op or _allocates(entry.op)]
    blamed = working[-1] if working else len(calls) - 1
    if not calls[blamed].op.is_memory_op:
        # Blame the outermost native kernel: its inner calls may be invalid, and a rule for those would hide that.
        blamed = next((i for i in working if calls[i].is_native), blamed)
    entry, caller = calls[blamed], calls[max(blamed - 1, 0)]
    return caller if entry.op.outs and not caller.op.outs and caller.op.label == entry.op.label else entry


def _allocates(op: Op) -> bool:
    return op.family.startswith("empty")


class _Buffer:
    """One thread's file: a header, a slot for each open call, and a ring buffer of finished calls.

    The header is updated after a slot is written, so that it counts only complete slots.
    """

    def __init__(self, folder: StrPath) -> None:
        self._memory = mapped.create(folder, _SUFFIX, _start_of(_LOSS_SLOT + 1))
        self._owner = os.getpid(), threading.get_ident()
        self._depth = self._finished = 0
        self.is_paused = False

    def enter(self, text: bytes) -> None:
        self._write(min(self._depth, _MAX_DEPTH - 1), text)
        self._depth += 1
        self._publish()

    def mark_native(self) -> None:
        self._memory[_start_of(min(self._depth, _MAX_DEPTH) - 1)] = True

    def leave(self, text: bytes, is_notable: bool) -> None:
        if self.is_paused:
            return
        self._depth -= 1
        if is_notable and not self._depth:
            self._write(_ring_slot(self._finished), text)
            self._finished += 1
        self._publish()

    def stop_at_loss(self, error: str) -> None:
        """Keep the open calls as they are now, since every later call fails for the same reason."""
        self._write(_LOSS_SLOT, error.encode("utf-8", "replace"))
        self.is_paused = True

    def close(self) -> None:
        self._memory.close()

    def _write(self, slot: int, text: bytes) -> None:
        start = _start_of(slot)
        self._memory[start : start + _SLOT_HEAD.size + len(text)] = _SLOT_HEAD.pack(False, len(text)) + text

    def _publish(self) -> None:
        self._memory[: _HEADER.size] = _HEADER.pack(*self._owner, self._depth, self._finished, time.time())


def _start_of(slot: int) -> int:
    return _HEADER.size + slot * _SLOT_BYTES


def _ring_slot(count: int) -> int:
    return _MAX_DEPTH + count % (_HISTORY + 1)


class Recorder:
    """Records every call that reaches a backend, allocations and views included, as any of them can abort."""

    def __init__(self, folder: StrPath) -> None:
        self._folder = folder
        self._origins = Origins()
        self._buffers: dict[int, _Buffer] = {}  # By thread id. A new thread may reuse an id, and its buffer.
        mapped.after_fork(self._buffers.clear)

    def install(self, installation: Installation) -> None:
        table = installation.table
        kernels = table.own | installation.hooked
        # Also record structured ops. They allocate their result before they reach a kernel, and an unsupported dtype
        # can already abort there.
        allocating = {form for op in kernels for form in op.variants if table.composite(form) == dispatch.STRUCTURED}
        selecting = filter(None, map(ops.find, dispatch.names_with_kernel(dispatch.BACKEND_SELECT)))
        factories = {
            op for op in selecting if op.name.startswith("aten::") and table.composite(op) == dispatch.EXPLICIT
        }
        for op in kernels | allocating | factories:
            if op.family not in _UNHOOKABLE or op in installation.hooked:
                installation.hook(op, self._recorded, Level.PROGRAM)
            if op in table.own and not op.is_memory_op:
                installation.hook(op, self._native, Level.NATIVE)

    def close(self) -> None:
        """Unmap the files, which Windows cannot delete while they are mapped."""
        while self._buffers:
            self._buffers.popitem()[1].close()

    def _recorded(self, call: Call, inner: Kernel) -> Kernel:
        op, backend = call.op, call.backend
        is_notable = not (op.is_view or _allocates(op) or op.family == "_unsafe_view")

        def kernel(*args: Any, **kwargs: Any) -> Any:
            thread = threading.get_ident()
            buffer = self._buffers.get(thread) or self._buffers.setdefault(thread, _Buffer(self._folder))
            if buffer.is_paused:
                return inner(*args, **kwargs)
            self._origins.note_forward()
            text = _serialized(op, args, kwargs, self._origins.current())
            buffer.enter(text)
            try:
                return inner(*args, **kwargs)
            except Exception as error:
                _note_if_lost(buffer, backend, error)
                raise
            finally:
                buffer.leave(text, is_notable)

        return kernel

    def _native(self, call: Call, inner: Kernel) -> Kernel:
        """Mark the call as native, and synchronize after it, since a lost device shows only at a read-back."""
        backend, device = call.backend, call.device
        waits = backend.key == "PrivateUse1" and device.type == backend.device_type

        def kernel(*args: Any, **kwargs: Any) -> Any:
            buffer = self._buffers[threading.get_ident()]
            if buffer.is_paused:
                return inner(*args, **kwargs)
            buffer.mark_native()
            try:
                result = inner(*args, **kwargs)
                if waits:
                    _read_back(buffer, backend, device)
            except Exception as error:
                _note_if_lost(buffer, backend, error)  # Check here, before the router retries the call.
                raise
            return result

        return kernel


def _read_back(buffer: _Buffer, backend: Backend, device: torch.device) -> None:
    """Wait for the device's queued work by reading one element, which is not recorded."""
    buffer.is_paused = True
    try:
        with dispatch.no_torch_function():
            backend.to_host(torch.empty(1, dtype=torch.float32, device=device))
    finally:
        buffer.is_paused = False


def _note_if_lost(buffer: _Buffer, backend: Backend, error: Exception) -> None:
    """Stop recording if an error has left the device unusable.

    The error's text may be localized, so test the device with a read-back.
    """
    # Skip PyTorch's own devices, where a loss comes from the program's mistake, such as a bad index.
    if buffer.is_paused or backend.key != "PrivateUse1" or isinstance(error, AutoshimError | Unservable):
        return
    try:
        _read_back(buffer, backend, backend.device())
        # The lost device may be another adapter than the one just tested.
        is_lost = advice.is_device_lost(error, backend)
    except Exception as again:
        is_lost = not (isinstance(again, AutoshimError) or advice.is_out_of_memory(again, backend))
    if is_lost:
        buffer.stop_at_loss(advice.own_words(error).strip().partition("\n")[0][:200] or type(error).__name__)


def _serialized(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any], origin: Origin) -> bytes:
    """Serialize a call as JSON that fits a slot. Long lists, as in a `cat` of thousands of tensors, are truncated."""
    keep = 64
    with dispatch.no_torch_function():
        while len(text := spec.dumps([[op.name, args, kwargs], origin])) > _SLOT_BYTES - _SLOT_HEAD.size:
            args = tuple(value[:keep] if isinstance(value, list | str) else value for value in args)
            if not keep:
                args, kwargs, origin = (), {}, Origin(None)
            keep //= 2
    return text.encode("ascii")


def read(folder: StrPath) -> list[Recording]:
    """Each thread's recording, the most recently active last."""
    recordings = (_recording(path.read_bytes()) for path in Path(folder).glob(f"*{_SUFFIX}"))
    return sorted(filter(None, recordings), key=lambda recording: recording.time)


def _recording(buffer: bytes) -> Recording | None:
    if len(buffer) < _start_of(_LOSS_SLOT + 1):
        return None
    pid, thread, depth, finished, when = _HEADER.unpack_from(buffer)

    def content(slot: int) -> tuple[bool, bytes]:
        is_native, length = _SLOT_HEAD.unpack_from(buffer, _start_of(slot))
        start = _start_of(slot) + _SLOT_HEAD.size
        return is_native, buffer[start : start + length]

    def entries(slots: Iterable[int]) -> tuple[Entry, ...]:
        found = []
        for is_native, text in map(content, slots):
            try:
                call, origin = spec.loads(text.decode("ascii"))
            except ValueError:  # The thread is still running, and was writing this slot.
                continue
            if ops.find(call[0]):
                found.append(Entry(CallSpec.from_list(call), Origin.from_list(origin), is_native))
        return tuple(found)

    ring = map(_ring_slot, range(max(finished - _HISTORY, 0), finished))
    lost = content(_LOSS_SLOT)[1].decode("utf-8", "replace")
    return Recording(pid, thread, when, entries(range(min(depth, _MAX_DEPTH))), entries(ring), lost)
