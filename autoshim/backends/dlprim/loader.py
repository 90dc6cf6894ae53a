"""The system's OpenCL loader, which is the one that the backend is linked to.

pyopencl is optional and ships a loader of its own, which may list the drivers in another order.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any, NamedTuple

_FILES = {"win32": "OpenCL.dll", "darwin": "/System/Library/Frameworks/OpenCL.framework/OpenCL"}
_TYPE, _GLOBAL_MEM_SIZE, _NAME = 0x1000, 0x101F, 0x102B
_TYPE_CPU, _TYPE_ALL = 2, ctypes.c_uint64(0xFFFFFFFF)


class Device(NamedTuple):
    name: str
    total_memory: int
    is_cpu: bool


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(_FILES.get(sys.platform, "libOpenCL.so.1"))


@functools.cache
def devices() -> list[Device]:
    """The devices, in the backend's order. No context is made, so a broken driver does not hide the others."""
    platforms = _handles(library().clGetPlatformIDs)
    return [
        _describe(each) for platform in platforms for each in _handles(library().clGetDeviceIDs, platform, _TYPE_ALL)
    ]


def _handles(function: Any, *arguments: Any) -> list[ctypes.c_void_p]:
    count = ctypes.c_uint32()
    if function(*arguments, 0, None, ctypes.byref(count)) or not count.value:
        return []
    found = (ctypes.c_void_p * count.value)()
    return [] if function(*arguments, count, found, None) else [ctypes.c_void_p(each) for each in found]


def _describe(device: ctypes.c_void_p) -> Device:
    def ask(parameter: int, answer: Any) -> Any:
        library().clGetDeviceInfo(device, parameter, ctypes.c_size_t(ctypes.sizeof(answer)), ctypes.byref(answer), None)
        return answer.value

    name = ask(_NAME, ctypes.create_string_buffer(1024)).decode(errors="replace").strip()
    return Device(name, ask(_GLOBAL_MEM_SIZE, ctypes.c_uint64()), bool(ask(_TYPE, ctypes.c_uint64()) & _TYPE_CPU))
