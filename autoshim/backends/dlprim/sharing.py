"""Finding the command queue that the backend works on.

A kernel on a second queue would have to wait for the first, and be waited for, at every op. The backend does not export
its queue, and no OpenCL call leads from a buffer to one. But the backend passes its queue to `clFinish` when it
synchronizes. Under the `cl_khr_icd` extension that call goes through a dispatch table, to which every object's first
word points. Version 2 of the extension adds the loader's own table, in the second word. So the `clFinish` entry of
these tables is replaced during one `synchronize`, to capture the queue.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import sys
import threading
from collections.abc import Callable
from typing import Any, cast

import pyopencl as cl

from autoshim.errors import Unservable

_FINISH = 47  # Its place in `cl_icd_dispatch`.
_ICD2_TAG = 0x4F50454E434C3331  # `CL_ICD2_TAG_KHR`, the first entry in the table of a version 2 driver.
_WORD = ctypes.sizeof(ctypes.c_size_t)
_word = ctypes.c_size_t.from_address
_Finish = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)
_replacements: list[Any] = []  # Never freed, since another thread may have read the entry and not yet called it.


def platforms() -> list[int]:
    """Start pyopencl's loader. A version 2 loader can use only the objects that are made after that."""
    try:
        return [platform.int_ptr for platform in cl.get_platforms()]
    except cl.Error:  # There is no driver.
        return []


def command_queue(buffer: int, synchronize: Callable[[], None]) -> cl.CommandQueue:
    """The queue that `synchronize` waits for, given the `cl_mem` of any buffer in its context."""
    own, loaders = _tables(buffer)
    if not loaders and any(table == own and theirs for table, theirs in map(_tables, platforms())):
        raise Unservable("this driver needs `autoshim.enable()` to come before the first tensor on the device")
    context = cast(cl.Buffer, cl.Buffer.from_int_ptr(buffer)).context
    if "cl_khr_icd" not in context.devices[0].platform.extensions:
        raise Unservable("the OpenCL driver is not an installable client driver")
    queues = finished_queues(buffer, synchronize)
    if len(queues) != 1:
        raise Unservable("the backend's command queue was not found")
    return cl.CommandQueue.from_int_ptr(queues.pop())


def finished_queues(handle: int, action: Callable[[], None]) -> set[int]:
    """The queues that an action passes to `clFinish`, in the driver that made the OpenCL object `handle`."""
    thread, queues = threading.get_ident(), set()

    def finish(original: int, queue: int) -> int:
        if threading.get_ident() == thread:
            queues.add(queue)
        return _Finish(original)(queue)

    with contextlib.ExitStack() as undo:
        for table in filter(None, _tables(handle)):
            _allow_writes(address := table + _FINISH * _WORD)
            entry = _word(address)
            _replacements.append(replacement := _Finish(functools.partial(finish, entry.value)))
            undo.callback(setattr, entry, "value", entry.value)
            entry.value = ctypes.cast(replacement, ctypes.c_void_p).value or entry.value
        action()
    return queues


def _tables(handle: int) -> tuple[int, int]:
    """The addresses of an object's two tables. The loader's is 0 unless the driver and a loader are of version 2."""
    own = _word(handle).value
    return own, _word(handle + _WORD).value if _word(own).value == _ICD2_TAG else 0


def _allow_writes(address: int) -> None:
    """Make the page at an address writable, since a driver may keep its dispatch table in read-only memory."""
    page, size = ctypes.c_void_p(address - address % mmap.PAGESIZE), ctypes.c_size_t(mmap.PAGESIZE)
    if sys.platform == "win32":
        read_and_write = 4
        failed = not ctypes.windll.kernel32.VirtualProtect(page, size, read_and_write, ctypes.byref(ctypes.c_ulong()))
    else:
        failed = ctypes.CDLL(None).mprotect(page, size, mmap.PROT_READ | mmap.PROT_WRITE)
    if failed:
        raise Unservable("the OpenCL driver's table of functions cannot be written")
